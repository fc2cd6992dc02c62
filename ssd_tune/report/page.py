"""Fills a template. Every value is escaped, and the page may load nothing and run nothing."""

import inspect

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ssd_runtime.wording import counted
from ssd_tune import wording

LONGEST_TEXT = 4000


def with_code(text: str) -> Markup:
    """Returns one of our own sentences as HTML, with the parts in `backticks` as code."""
    parts = wording.printable(text, LONGEST_TEXT).split("`")
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def _shown(value: object) -> object:
    plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value), LONGEST_TEXT) if plain_text else value


_ENVIRONMENT = Environment(
    loader=PackageLoader("ssd_tune.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
# Every function of `wording` is a filter.
_ENVIRONMENT.filters.update(inspect.getmembers(wording, inspect.isfunction))
_ENVIRONMENT.filters.update(counted=counted, with_code=with_code)


def render(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
