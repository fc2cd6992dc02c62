"""The requests of a simulation, and their arrival times."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ssd_runtime.errors import InputError
from ssd_runtime.requests.scheduled import page_key
from ssd_runtime.validation import check_number
from ssd_tune.measure.traffic import random_times


class Request(NamedTuple):
    prompt: int
    answer: int
    """Tokens, the first included."""
    arrival: float = 0.0
    prefix: Sequence[Hashable] = ()
    """A key for each of the prompt's first pages. Prompts with one key at one index are equal up to there."""


def page_keys(tokens: Sequence[int], page_size: int) -> list[bytes]:
    """Returns the `prefix` of a prompt with these tokens."""
    pages = (tokens[end - page_size : end] for end in range(page_size, len(tokens) + 1, page_size))
    return list(accumulate(pages, page_key, initial=b""))[1:]


def poisson(requests: Sequence[Request], rate: float, seed: int = 0) -> list[Request]:
    """Returns the requests arriving at random, in their order, at this many a second."""
    check_number("rate", rate, 0, above=True)
    times = random_times(len(requests), rate, seed)
    return [each._replace(arrival=time) for each, time in zip(requests, times, strict=True)]


def at_rate(requests: Sequence[Request], rate: float) -> list[Request]:
    """Returns the requests with their times stretched, so that this many arrive a second on average."""
    check_number("rate", rate, 0, above=True)
    times = [each.arrival for each in requests]
    if len(set(times)) < 2:
        raise InputError("A rate needs requests that arrive at different times.", "rate")
    first = min(times)
    stretch = (len(times) - 1) / rate / (max(times) - first)
    return [each._replace(arrival=(each.arrival - first) * stretch) for each in requests]
