"""The released path of `ssd_tune.results.search_record`."""

from ssd_tune.results.search_record import *  # noqa: F403
