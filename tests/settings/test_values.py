"""Typed words become the values that the person meant."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_runtime import InputError
from ssd_tune.search.settings import SearchSettings
from ssd_tune.settings import Duration, Positional, load_settings
from ssd_tune.settings.schema import settings_of


@dataclass(frozen=True)
class Limits:
    gpus: int = 0
    cores: int = 0


@dataclass(frozen=True)
class Example:
    file: Annotated[Path | None, Positional()] = None
    prompt: str = ""
    from_: int = 0
    budget: Duration = 600.0
    count: int | None = 1
    share: float = 0.5
    quick: bool = False
    mode: Literal["ar", "sd"] = "ar"
    levels: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    fan_out: Literal["adaptive"] | tuple[int, ...] = "adaptive"
    expect: Limits = field(default=Limits(cores=2))
    extra: dict[str, Any] = field(default_factory=dict)


TEXTS = [
    "a, b",
    "0,1",
    "3.10",
    "x=y=z",
    "'q'",
    '"q"',
    "${oc.env:HOME}",
    "\\${x}",
    "???",
    "é",
    "a\nb\n",
    "~/x",
]


@pytest.mark.parametrize("text", [*TEXTS, "null", "true", "[1]", "{a: 1}", " ", "--help"])
def test_text_stays_text(text):
    prompt = load_settings(Example, [f"prompt={text}"]).prompt
    assert prompt == text and type(prompt) is str


@pytest.mark.parametrize(
    ("word", "value"),
    [
        *[(f"budget={text}", 90) for text in ("90", "90s", "1.5m", "1m30s", "1 min 30 sec", "90000ms")],
        ("budget=1H", 3600),
        ("count=3.0", 3),
        ("count=010", 10),
        ("count=0x10", 16),
        ("count=1e3", 1000),
        ("count=1e20", 10**20),
        ("count=４", 4),
        ("count=18446744073709551615", 2**64 - 1),
        ("count=null", None),
        ("share=1e-3", 0.001),
        ("quick=True", True),
        ("quick=no", False),
        ("mode=SD", "sd"),
        ("levels=4", (4,)),
        ("levels=1,4", (1, 4)),
        ("levels=[1, 4.0]", (1, 4)),
        ("names=a, b", ("a, b",)),
        ("names=[org/a-3.1, ~/my é, 'c,d']", ("org/a-3.1", "~/my é", "c,d")),
        ('names=["[END]"]', ("[END]",)),
        ("names=[]", ()),
        ("fan_out=[2,1]", (2, 1)),
        ("file=~/my files/a,b=c.json", Path.home() / "my files/a,b=c.json"),
        ("expect.gpus=8", Limits(8, 2)),
        ("expect={gpus: 010}", Limits(10)),
        ("extra={a: [010, 1.10, no, '010']}", {"a": [10, 1.1, False, "010"]}),
        ("extra.a.b=[1,x]", {"a": {"b": [1, "x"]}}),
    ],
)
def test_values(word, value):
    name = word.partition("=")[0].partition(".")[0]
    result = getattr(load_settings(Example, [word]), name)
    assert result == value
    assert name != "count" or type(result) is type(value)


def test_python_numbers_of_any_kind():
    given = {"count": 1e20, "share": np.float32(0.5), "levels": [np.int64(2), np.float64(4)]}
    given |= {"quick": np.True_, "budget": np.int32(90), "names": [np.int8(7), np.float32(1.5)]}
    wanted = Example(count=10**20, share=0.5, levels=(2, 4), quick=True, budget=90, names=("7", "1.5"))
    assert load_settings(Example, given) == wanted


@pytest.mark.parametrize(
    ("text", "fan_outs"),
    [
        ("[[2,1]]", ((2, 1),)),
        ("[adaptive, [3, 1, 4], [2,2]]", ("adaptive", (3, 1, 4), (2, 2))),
        ("[adaptive,uniform]", ("adaptive", "uniform")),
        ("adaptive,uniform", ("adaptive", "uniform")),
    ],
)
def test_a_list_may_hold_lists(text, fan_outs):
    assert load_settings(SearchSettings, [f"space.fan_out={text}"]).space.fan_out == fan_outs


@pytest.mark.parametrize("text", ["[3, 1, 4]", "3", "[[]]", str([[1] * 99])])
def test_a_fan_out_of_the_wrong_length_is_refused_under_its_own_key(text):
    with pytest.raises(InputError, match=r"^Each list in space\.fan_out .*\[\[3, 1, 4\]\]"):
        load_settings(SearchSettings, [f"space.fan_out={text}"])


def test_a_key_may_be_a_python_keyword():
    assert load_settings(Example, ["from=2"]) == load_settings(Example, {"from_": 2}) == Example(from_=2)


def test_hydra_habits():
    assert load_settings(Example, ["count=2", "+count=3", "++share=1"]) == Example(count=3, share=1)


def test_a_word_with_no_key_may_be_a_file_with_an_equals_sign(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k=3.json").touch()
    assert load_settings(Example, ["k=3.json"]).file == Path("k=3.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["budgte=5m"], "Did you mean 'budget'"),
        (["gpus=8"], "Did you mean 'expect.gpus'"),
        (["expect.gpu=8"], "Did you mean 'expect.gpus'"),
        (["Fan-Out=1"], "Did you mean 'fan_out'"),
        (["mode=ssd"], "Did you mean 'sd'"),
        (["--budget=5m"], "write budget=5m"),
        (["a.json", "prompt=Why", "blue?"], "quotes"),
        (["expect=8"], "expect.KEY"),
        *[([f"budget={text}"], "90s, 5m or 1h") for text in ("5 mins ago", "-5", "", "inf", "1,5m")],
        *[([f"count={text}"], "whole number") for text in ("1.5", "nan", "", "1e999", "true")],
        (["share=0,7"], "share must be a number"),
        (["quick=maybe"], "true or false"),
        (["file="], "must be a path"),
        (["file=~no-such-user/x"], "must be a path"),
        (["extra.a=[1"], "extra.a"),
        (["levels=[1,x]"], r"^levels must be a whole number, not 'x'\.$"),
        (["fan_out=adptive"], r"^Unknown fan_out 'adptive'\. Did you mean 'adaptive'"),
        (["expect={gpu: 8}"], r"^Unknown setting 'expect\.gpu'\. Did you mean 'gpus'"),
        (["expect={gpus: true}"], r"^expect\.gpus must be a whole number, not 'true'\.$"),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(InputError, match=message):
        load_settings(Example, words)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(list(settings_of(Example))), st.text("01.e-ms[]{},:'\"$~!&* é\n", max_size=8))
def test_any_value_is_converted_or_refused_under_its_key(key, text):
    try:
        assert load_settings(Example, [f"{key}={text}", f"prompt={text}"]).prompt == text
    except InputError as error:
        assert key in str(error)
