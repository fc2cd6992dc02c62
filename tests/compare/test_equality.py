"""The rule for equal output."""

import pytest

from ssd_tune.measure import RequestTiming, Sample
from ssd_tune.measure.equality import Difference, compare_outputs, worst


def sample(sum_order, *answers):
    requests = tuple(RequestTiming(len(each), 0, 0, token_ids=each) for each in answers)
    return Sample(1, requests, 1, 1, 1, sum_order=sum_order)


@pytest.mark.parametrize(
    ("ours", "theirs", "gap", "expected"),
    [
        ("a", "a", 0.0, "diverged"),
        ("a", "b", 0.1, "near_tie"),
        ("a", "b", 0.11, "beyond_near_tie"),
        (None, None, 0.0, "near_tie"),
    ],
)
def test_only_another_order_of_sums_excuses_another_token(ours, theirs, gap, expected):
    found = compare_outputs(sample(ours, (1, 2), (3, 4, 5)), sample(theirs, (1, 2), (3, 6, 7)), lambda _: gap)
    assert found == {Difference(1, (3,), (4, 6)): expected}


def test_no_order_of_sums_excuses_an_answer_that_only_ends_early():
    found = compare_outputs(sample(None, (1, 2)), sample(None, (1, 2, 3)), lambda _: 0.0)
    assert found == {Difference(0, (1, 2), (None, 3)): "diverged"}


def test_the_worst_agreement_stands_for_all():
    assert worst([]) == "equal"
    assert worst(["equal", "beyond_near_tie", "not_compared", "near_tie"]) == "beyond_near_tie"
    assert worst(["not_compared", "diverged", "beyond_near_tie"]) == "diverged"
