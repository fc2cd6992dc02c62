import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_runtime.errors import InputError
from ssd_runtime.frozen import read_frozen, write_frozen
from ssd_runtime.frozen.digest import digest_of
from ssd_runtime.frozen.storage import MAX_BYTES, format_json
from ssd_runtime.policy import Strategy

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.json"
SEEDED = settings(max_examples=100, derandomize=True, deadline=None, database=None)
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


def document():
    return json.loads(FIXTURE.read_text())


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [each for key, item in items for each in [(*path, key), *places(item, (*path, key))]]


def edited(path, value):
    whole = part = document()
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = value
    return whole


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("frozen") / "tuned.json"

    def write(content):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return write


def test_writing_and_reading_keep_every_value(save):
    config, path = read_frozen(FIXTURE), save(b"")
    config = replace(config, models=replace(config.models, preset="café"), evidence={"rate": float("nan")})
    write_frozen(config, path)
    assert replace(read_frozen(path), digest="") == replace(config, digest="", evidence={"rate": None})


@SEEDED
@given(
    st.randoms(use_true_random=True),
    st.sampled_from(ENCODINGS),
    st.sampled_from([None, 0, 4, "\t"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_way_of_saving_gives_the_same_config(save, random, encoding, indent, newline):
    def respell(value):
        if isinstance(value, dict):
            return {key: respell(value[key]) for key in random.sample(list(value), len(value))}
        if isinstance(value, list):
            return [respell(item) for item in value]
        whole = type(value) in (int, float) and value == int(value)
        return random.choice([int, float])(value) if whole else value

    text = f"\n{json.dumps(respell(document()), indent=indent)}\n\n".replace("\n", newline)
    config = read_frozen(save(text.encode(encoding)))
    assert config == read_frozen(FIXTURE)
    assert {type(n) for n in (config.capacity.kv_pages, *config.policy[0].strategy.fan_out)} == {int}


def test_an_edit_of_any_value_is_refused_with_its_section(save):
    for path in places(document()):
        if path[0] not in ("kind", "format", "created", "section_digests"):
            with pytest.raises(InputError, match=rf'frozen, in: {path[0]}\. .*allow=\["digest"\]'):
                read_frozen(save(edited(path, 12345)))


def test_a_date_in_another_time_zone_is_no_edit(save):
    assert read_frozen(save(edited(["created"], "2026-12-25T10:27:45+01:00"))).digest == document()["digest"]


def test_a_waived_edit_takes_effect_under_a_new_digest(save, caplog):
    config = read_frozen(save(edited(("capacity", "max_batch"), 5)), allow=["digest"])
    assert config.capacity.max_batch == 5
    assert config.digest != document()["digest"]
    assert "in: capacity" in caplog.text


@SEEDED
@given(st.sampled_from(places(document())), VALUES)
def test_any_waived_edit_is_read_or_refused_clearly(save, path, value):
    file = save(edited(path, value))
    try:
        config = read_frozen(file, allow=["digest"])
    except InputError as error:
        assert str(file) in str(error)
    else:
        assert config.spec.policy.at(1).draft_length >= 1


@SEEDED
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(0, 40), st.binary(max_size=3))
def test_damage_never_gives_other_values(save, start, length, garbage):
    data = FIXTURE.read_bytes()
    file = save(data[:start] + garbage + data[start + length :])
    try:
        assert replace(read_frozen(file), created="") == replace(read_frozen(FIXTURE), created="")
    except InputError as error:
        assert str(file) in str(error)


@SEEDED
@given(VALUES)
def test_the_layout_is_the_same_json(value):
    assert json.loads(format_json({"wide": ["x" * 100, value]})) == {"wide": ["x" * 100, value]}


def test_a_file_from_before_an_optional_field_keeps_its_digest(save):
    older = document()
    del older["baselines"], older["policy"][0]["strategy"]["sharpness"]
    older["digest"] = digest_of(older)
    config = read_frozen(save(older))
    assert (config.digest, config.baselines) == (older["digest"], {})
    assert config.policy[0].strategy.sharpness == Strategy.sharpness


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{\n"kind": 1,\n}', "not valid JSON"),
        (FIXTURE.read_bytes()[:900], ", column "),
        (b"\x89PNG\xff\xfe", "cannot be read as text"),
        (b"[]", "not a tuned config"),
        (b'{"format": 1, "trials": []}', "not a tuned config"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b'{"a": NaN}', "not a finite number"),
        (b'{"a": 1e999}', "not a finite number"),
        (b"[" * 40 + b"]" * 40, "more than 32 levels"),
        (b"[" * 200_000, "more than 32 levels"),
        (b" " * (MAX_BYTES + 1), "limit of 8 MiB"),
        (edited(["format"], 2), "format 2, and this release reads up to 1"),
        (edited(["format"], "1"), 'no valid "format"'),
        (edited(["capacity", "max_bacth"], 2), "capacity.max_bacth is unknown"),
        (edited(["capacity", "max_batch"], 2.5), "capacity.max_batch is 2.5"),
        (edited(["policy", 1, "strategy", "draft_length"], 99), "policy.1.strategy: draft_length must be"),
        (edited(["placement", "draft"], "shared"), "needs a device for the draft alone"),
        (edited(["models"], {}), "models.target is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_names_its_cause(save, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_frozen(save(content), allow=["digest"])
