"""Lists what a user of ssd-tune can depend on, and compares an old listing with the present code.

A listing is one JSON object. Its keys are entries of four kinds:

    "python ssd_runtime:Engine.generate"    its parameters, or null if it is no function or class
    "command serve port"                    the default that `--help` shows, or null
    "route GET /health"                     null
    "metric ssd_up"                         its type, then its labels

To record a release, put its code and its tests/ on the path and run this file:

    python tests/released/listing.py > tests/fixtures/released-N/interface.json
"""

import dataclasses
import inspect
import io
import json
import pkgutil
import re
import tempfile
from contextlib import redirect_stdout
from enum import Enum
from importlib import import_module
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from ssd_runtime import AsyncEngine, Engine
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource, Options
from ssd_tune.cli.commands import COMMANDS
from ssd_tune.cli.main import main
from ssd_tune.serve.limits import Limits
from ssd_tune.serve.server import Server
from support.checkpoints import make_checkpoint
from support.serving import serving, wait_until

PUBLIC_PACKAGES = """
    ssd_kernels.profiling ssd_runtime ssd_runtime.frozen ssd_tune.measure ssd_tune.plan ssd_tune.selftest
    ssd_tune.settings ssd_tune.tiles ssd_tune.workloads
"""
"""Everything in the `__all__` of these is public."""
OTHER_PUBLIC_NAMES = """
    ssd_kernels.numerics Numerics
    ssd_runtime.async_engine AsyncEngine Generation
    ssd_runtime.engine Engine Ticket
    ssd_runtime.errors EngineError InputError Overloaded
    ssd_runtime.outputs Delta Output Round Stats Status TokenLogprobs
    ssd_runtime.placement Binding Device Placement
    ssd_runtime.policy Policy PolicyEntry Strategy
    ssd_runtime.sampling_params SamplingParams
    ssd_runtime.spec Capacity EngineSpec ModelSource Options Tiles
    ssd_runtime.timeline Span perfetto_json
    ssd_runtime.torchrun share_job
    ssd_tune.cli.commands.search Settings
    ssd_tune.search search
    ssd_tune.search.evidence Contender Evidence
    ssd_tune.search.record SearchRecord
"""
"""On each line, a module and those of its names that the docs mention or a public call needs."""

OPAQUE = "..."
"""Stands for a default that is no plain literal. Any default may replace it."""


def public_names():
    """Returns each public function, class and constant as "module:name"."""
    lines = [line.split() for line in OTHER_PUBLIC_NAMES.strip().splitlines()]
    lines += [[package, *import_module(package).__all__] for package in PUBLIC_PACKAGES.split()]
    return [f"{module}:{name}" for module, *names in lines for name in names]


def python_entries(names):
    """Returns an entry for each of `names` that exists, and one for each public member of a class."""
    entries = {}
    for name in names:
        try:
            value = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            continue
        entries[f"python {name}"] = _parameters(value)
        for member in _members(value):
            attribute = getattr(value, member, None)
            is_method = inspect.isroutine(attribute)
            entries[f"python {name}.{member}"] = _parameters(attribute) if is_method else None
    return entries


def _members(value):
    """Returns a class's public fields and attributes, without those that a library's base class adds."""
    if not inspect.isclass(value):
        return []
    names = set()
    if dataclasses.is_dataclass(value):
        names.update(field.name for field in dataclasses.fields(value))
    for owner in value.__mro__:
        if owner.__module__.startswith("ssd_"):
            names.update(vars(owner))
    return [name for name in names if not name.startswith("_")]


def _parameters(function):
    """Returns the parameters as a `def` spells them, such as ["a", "b=1", "*", "c=None"]."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # a constant, or an exception with no __init__ of its own
        return None
    by_position, by_keyword = [], []
    for parameter in signature.parameters.values():
        text = parameter.name
        if parameter.default is not parameter.empty:
            text += "=" + (repr(parameter.default) if _is_literal(parameter.default) else OPAQUE)
        if parameter.kind is parameter.KEYWORD_ONLY:
            by_keyword.append(text)
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            by_position.append(text)
    return [*by_position, "*", *by_keyword] if by_keyword else by_position


def _is_literal(value):
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return all(map(_is_literal, value))
    return value is None or (isinstance(value, int | float | str) and not isinstance(value, Enum))


def command_entries():
    """Returns an entry for each key that a command's `--help` lists."""
    entries = {}
    for command in COMMANDS:
        with redirect_stdout(io.StringIO()) as text:
            main([command, "--help"])
        _, *keys_and_notes = re.split(r"\n  ([\w.]+)=", text.getvalue())
        for key, notes in zip(keys_and_notes[::2], keys_and_notes[1::2], strict=True):
            default = re.search(r"\(default: (.*)\)$", " ".join(notes.split()))
            entries[f"command {command} {key}"] = default[1] if default else None
    return entries


def route_entries():
    """Returns an entry for each method of each HTTP route. No engine is loaded."""
    app = Server(AsyncEngine(lambda: None), Limits()).config.app
    return {f"route {method} {route.path}": None for route in app.routes for method in route.methods}


def metric_entries(target, draft):
    """Returns an entry for each `ssd_*` series of a server that has answered one request under SSD."""
    policy = Policy.always(Strategy("ssd"))
    spec = default_spec(ModelSource(target), ModelSource(draft), policy, max_batch=1, max_context=64)
    with serving(lambda: Engine(spec, options=Options(draft_timeout=60))) as server:
        wait_until(lambda: server.ask("/ready")[0] == 200)
        server.ask("/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 24, "ignore_eos": True})
        wait_until(lambda: "ssd_http_responses_total 200" in server.metrics())
        _, text = server.ask("/metrics")
    return {
        f"metric {sample.name}": [family.type, *sorted(sample.labels)]
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("ssd_")
    }


def breaks(released, present):
    """Returns a sentence for each way in which `present` would fail a user of the `released` entries."""
    found = []
    for key, old in released.items():
        if key not in present:
            found.append(f"{key} is gone")
        elif key.startswith("python "):
            found += [f"{key}: {problem}" for problem in _broken_calls(old or [], present[key] or [])]
        elif old is not None and present[key] != old:
            found.append(f"{key} was {old}, and is {present[key]}")
    return found


def _broken_calls(old, new):
    old_positions, old_defaults = _parse(old)
    new_positions, new_defaults = _parse(new)
    for name, default in old_defaults.items():
        if name not in new_defaults:
            yield f"{name} is gone"
        elif name in old_positions and new_positions.get(name) != old_positions[name]:
            yield f"{name} has moved"
        elif default and not new_defaults[name]:
            yield f"{name} has lost its default"
        elif default not in ("", OPAQUE, new_defaults[name]):
            yield f"the default of {name} was {default}, and is {new_defaults[name]}"
    for name, default in new_defaults.items():
        if name not in old_defaults and not default:
            yield f"{name} is new and has no default"


def _parse(parameters):
    """Returns the index of each positional parameter, and the default of every parameter ("" for none)."""
    positions, defaults, positional = {}, {}, True
    for index, text in enumerate(parameters):
        if text == "*":
            positional = False
            continue
        name, _, default = text.partition("=")
        defaults[name] = default
        if positional:
            positions[name] = index
    return positions, defaults


def _record():
    entries = python_entries(public_names()) | command_entries() | route_entries()
    with tempfile.TemporaryDirectory() as folder:
        model = make_checkpoint(Path(folder))
        entries |= metric_entries(model, model)
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    print("{", ",\n".join(lines), "}", sep="\n")


if __name__ == "__main__":
    _record()
