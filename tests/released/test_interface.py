"""Every name, argument, default, command key, route and metric of a release still works."""

import json
from pathlib import Path

import pytest

import ssd_runtime.policy
import ssd_tune.measure
from released import listing
from ssd_tune.cli.commands import COMMANDS

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["released-1"])
def released(request):
    """`released("route ")` is the recorded entries whose keys start so."""
    entries = json.loads((FIXTURES / request.param / "interface.json").read_text())

    def starting_with(prefix):
        chosen = {key: value for key, value in entries.items() if key.startswith(prefix)}
        assert chosen
        return chosen

    return starting_with


def python_breaks(entries):
    names = set()
    for key in entries:
        module, _, path = key.removeprefix("python ").partition(":")
        names.add(f"{module}:{path.partition('.')[0]}")
    return listing.breaks(entries, listing.python_entries(names))


def test_python_names_arguments_defaults_and_fields(released):
    assert python_breaks(released("python ")) == []


def test_commands_keys_and_defaults(released):
    assert listing.breaks(released("command "), listing.command_entries()) == []


def test_routes(released):
    assert listing.breaks(released("route "), listing.route_entries()) == []


def test_metrics(released, tiny_target, tiny_draft):
    assert listing.breaks(released("metric "), listing.metric_entries(tiny_target, tiny_draft)) == []


def test_a_removed_name_is_caught(released, monkeypatch):
    monkeypatch.delattr(ssd_tune.measure, "speedup")
    monkeypatch.delattr(ssd_runtime.policy.Policy, "always")
    assert python_breaks(released("python ")) == [
        "python ssd_runtime.policy:Policy.always is gone",
        "python ssd_tune.measure:speedup is gone",
    ]


def test_a_removed_command_is_caught(released, monkeypatch):
    monkeypatch.delitem(COMMANDS, "report")
    assert "command report dir is gone" in listing.breaks(released("command "), listing.command_entries())


@pytest.mark.parametrize(
    ("replacement", "problems"),
    [
        (lambda contenders, rounds, *, least=2, **_: None, []),
        (lambda contenders, rounds=6, least=2, added=None: None, []),
        (lambda contenders, count, *, least=2: None, ["rounds is gone", "count is new and has no default"]),
        (lambda rounds, contenders, *, least=2: None, ["contenders has moved", "rounds has moved"]),
        (lambda contenders, *, rounds, least=2: None, ["rounds has moved"]),
        (lambda contenders, rounds, *, least: None, ["least has lost its default"]),
        (lambda contenders, rounds, *, least=3: None, ["the default of least was 2, and is 3"]),
        (lambda contenders, rounds, *, least=2, added: None, ["added is new and has no default"]),
    ],
)
def test_a_changed_argument_is_caught_unless_old_calls_still_work(monkeypatch, replacement, problems):
    key = "python ssd_tune.measure:alternate"
    monkeypatch.setattr(ssd_tune.measure, "alternate", replacement)
    found = python_breaks({key: ["contenders", "rounds", "*", "least=2"]})
    assert found == [f"{key}: {problem}" for problem in problems]


def test_a_changed_command_default_or_metric_label_is_caught():
    released = {"command serve port": "8000", "metric ssd_http_responses_total": ["counter", "status"]}
    present = {"command serve port": "8080", "metric ssd_http_responses_total": ["counter", "code"]}
    assert len(listing.breaks(released, present)) == 2
