"""Lets `allow=` waive the checks that a frozen file gets at load, each by its name."""

import logging
from collections.abc import Collection

from ssd_runtime.errors import InputError
from ssd_runtime.validation import check_choice

logger = logging.getLogger(__name__)
WAIVERS = ("hardware", "models", "digest", "tiles", "random_weights")


def parse_waivers(allow: Collection[str]) -> frozenset[str]:
    names = [allow] if isinstance(allow, str) else list(allow)
    for name in names:
        check_choice("allow", name, WAIVERS)
    return frozenset(names)


def refuse_unless_allowed(check: str, allow: Collection[str], problem: str, remedy: str) -> None:
    if check not in parse_waivers(allow):
        raise InputError(f'{problem} {remedy} To load it as it is, pass allow=["{check}"].', "config")
    logger.warning("%s Going on, since %r is allowed.", problem, check)
