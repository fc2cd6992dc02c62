"""The released path of `ssd_tune.results.evidence`."""

from ssd_tune.results.evidence import *  # noqa: F403
