"""Packaged presets, and the user's own YAML."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import hydra
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ssd_runtime import InputError
from ssd_tune.settings import Group, ModelSettings, load_group, load_settings
from ssd_tune.settings.yaml_files import parse_yaml
from ssd_tune.workloads import WorkloadSettings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@dataclass(frozen=True)
class Example:
    model: Annotated[ModelSettings, Group()]
    workload: Annotated[WorkloadSettings, Group("mixed")]


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text, encoding="utf-8"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode(encoding))

    return write


def model(*words, config_dir=None):
    return load_settings(Example, words, config_dir).model


def test_a_preset_with_overrides():
    loaded = load_settings(
        Example, ["workload.concurrency=[4,1]", "model=smollm2", "model.draft=[a/b,~/c d]"]
    )
    assert (loaded.model.name, loaded.model.target) == ("smollm2", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    assert [source.name for source in loaded.model.draft_sources] == ["a/b", str(Path.home() / "c d")]
    assert (loaded.workload.name, loaded.workload.concurrency) == ("mixed", (1, 4))


@pytest.mark.parametrize("text", ["3.10", "0,1", "é = ${x}", "???", "a\\${", "null"])
def test_text_stays_text_over_a_preset(text):
    assert model("model=smollm2", f"model.target={text}").target == text


def test_a_pair_needs_no_preset():
    assert model("model.target=a", "model.draft=b") == ModelSettings(target="a", draft=("b",))
    assert model("model=smollm2", "model.draft=null").draft == ()


def test_random_weights_carry_the_presets_dimensions_but_only_for_its_own_models():
    source = model("model=llama3-70b", "model.weights=random").target_source
    assert (source.weights, json.loads(source.config_json)["hidden_size"]) == ("random", 8192)
    other = model("model=llama3-70b", "model.weights=random", "model.target=other")
    assert (other.name, other.target_source.config_json) == (None, None)


def test_python_values():
    own = WorkloadSettings(max_tokens=7)
    loaded = load_settings(Example, {"model.target": Path("a"), "model.draft": ["b"], "workload": own})
    assert loaded == Example(ModelSettings(target="a", draft=("b",)), own)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "model=NAME, one of: .*smollm2"),
        (["model=smolm2"], "Did you mean 'smollm2'"),
        (["model=org/name"], "model.target="),
        (["model=gone.yaml"], "does not exist"),
        (["model.draft=a"], "model.target is required"),
        (["model=smollm2", "workload=cod"], "Did you mean 'code'"),
        (["model=smollm2", "workload=a.jsonl"], "workload.path="),
    ],
)
def test_mistakes(words, message):
    with pytest.raises(InputError, match=message):
        model(*words)


@pytest.mark.parametrize(
    ("file", "word", "config_dir"),
    [
        ("conf/model/smollm2.yaml", "smollm2", None),
        ("model/smollm2.yml", "smollm2", None),
        ("my conf/model/smollm2.yaml", "smollm2", "my conf"),
        ("my conf/smollm2.yaml", "smollm2", "my conf"),
        ("else where/é 1.5.yaml", "else where/é 1.5.yaml", None),
        ("own.yaml", "own", None),
    ],
)
def test_the_users_file_wins(write, file, word, config_dir):
    write(file, "target: mine")
    assert model(f"model={word}", config_dir=config_dir) == ModelSettings(target="mine", name=Path(file).stem)


def test_the_users_space_wins(write):
    write("search_spaces/default.yaml", "draft_length: [2]")
    assert load_group(dict[str, Any], "space", "default") == {"draft_length": [2]}


def test_a_file_extends_the_preset_that_it_hides_and_interpolates_overrides(write):
    write("conf/model/smollm2.yaml", "defaults: [smollm2]\ndraft: ${.target}-small")
    assert model("model=smollm2").draft == ("HuggingFaceTB/SmolLM2-1.7B-Instruct-small",)
    assert model("model=smollm2", "model.target=x").draft == ("x-small",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_yaml_as_people_save_it(write, encoding):
    write("w.yaml", "---\r\n# é\r\nmax_tokens: 3.0\r\n\r\nname: café\r\nconcurrency:\xa04\r\n", encoding)
    expected = WorkloadSettings(max_tokens=3, name="café", concurrency=(4,))
    assert load_group(WorkloadSettings, "workload", "w.yaml") == expected


def test_numbers_pasted_from_a_config_json_stay_numbers(write):
    write("own.yaml", 'target: a\ndimensions: {a: {"eps": 1e-05, "theta": 1e6, "big": 1.5e3, "text": "1e6"}}')
    assert model("model=own").dimensions == {"a": {"eps": 1e-5, "theta": 1e6, "big": 1500, "text": "1e6"}}


@pytest.mark.parametrize(
    "text", ["0123456", "010", "2024_10", "1e5", "1.10", "0x1F", "+5", "no", "12", ".inf"]
)
def test_text_that_looks_like_a_number_is_taken_as_typed(write, text):
    write("own.yaml", f"target: {text}\ndraft: [{text}]\nname: v${{.target}}\nrevisions:\n  {text}: {text}")
    assert model("model=own") == ModelSettings(
        target=text, draft=(text,), name=f"v{text}", revisions={text: text}
    )
    for word in (f"model.revisions={{a: {text}}}", f"model.revisions.a={text}"):
        assert model("model.target=a", word).target_source.revision == text


def test_numbers_in_a_file_are_read_as_on_the_command_line(write):
    write("w.yaml", "max_tokens: 010\nseed: 1_000\ntemperature: 1e-1\nchat: no\nconcurrency: [01, 4.0]")
    expected = WorkloadSettings(
        name="w", max_tokens=10, seed=1000, temperature=0.1, chat=False, concurrency=(1, 4)
    )
    assert load_group(WorkloadSettings, "workload", "w.yaml") == expected


def test_a_revision_must_name_a_model(write):
    write("own.yaml", "target: a/b\ndraft: c/d\nrevisions:\n  c/d: v1\n  a/B: v2")
    with pytest.raises(InputError, match=r"line 5: model.revisions pins 'a/B'.*Did you mean 'a/b'"):
        model("model=own")
    assert model("model=own", "model.revisions={}").revisions == {}
    with pytest.raises(InputError, match="revision of a/b is empty"):
        model("model=own", "model.revisions={a/b: ''}")


def test_a_presets_revision_goes_with_the_model_that_is_replaced(write):
    write("own.yaml", "target: a/b\ndraft: c/d\nrevisions: {a/b: v1, c/d: v2}")
    write("child.yaml", "defaults: [own]\ntarget: e/f")
    assert model("model=own", "model.draft=null").revisions == {"a/b": "v1"}
    assert model("model=own", "model.target=c/d", "model.draft=[x,y]").revisions == {"c/d": "v2"}
    assert model("model=child").revisions == {"c/d": "v2"}
    with pytest.raises(InputError, match="pins 'c/d'"):
        model("model=own", "model.draft=null", "model.revisions={c/d: v3}")


ALIASES = "a0: &a0 [1,1,1,1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("chat: true\nmax_token: 3", "line 2: .*Did you mean 'max_tokens'"),
        ("\nmax_tokens: many", "line 2: .*whole number"),
        ("\n\ntemperature: -1", "line 3: .*at least 0"),
        ("name: [3.10]", "line 1: .*must be text"),
        ("chat: true\nname: !!binary aGk=", "line 2: no setting takes a !!binary"),
        ("name: !!set {a}", "line 1: no setting takes a !!set"),
        pytest.param("name: " + "${oc.decode:" * 200 + "1" + "}" * 200, "too deeply", id="interpolations"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
        ("path:\n\t- a", "line 2: .*not tabs"),
        ("- a", "line 1: .*key: value"),
        ("chat: true\nname: ${nothing}", "line 2: .*nothing"),
        ("chat: true\nname: a${", "line 2: "),
        ("chat: true\nname: ???", "line 2: .*[Mm]issing"),
        ("name: !!python/object/apply:os.getcwd []", "line 1: .*constructor"),
        ("defaults: [mixd]", "Did you mean 'mixed'"),
        ("defaults: [w]", "leads back"),
        ("a: &a [*a]", "limit of 32 levels"),
        pytest.param("a: " + "[" * 2000, "limit of 32 levels", id="deep"),
        pytest.param(ALIASES, "limit of 20,000 values", id="aliases"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="large"),
        ("", "is empty"),
    ],
)
def test_bad_yaml_is_named(write, text, message):
    write("w.yaml", text)
    with pytest.raises(InputError, match=message) as refusal:
        load_group(WorkloadSettings, "workload", "w.yaml")
    assert "w.yaml" in str(refusal.value)


def test_a_caller_keeps_its_own_hydra(write):
    write("theirs/app.yaml", "answer: 42")
    with hydra.initialize_config_dir(str(Path("theirs").resolve()), version_base="1.3"):
        assert model("model=smollm2").name == "smollm2"
        assert hydra.compose("app").answer == 42


@seeded
@given(st.dictionaries(st.text("ab", min_size=1), st.lists(st.integers() | st.text("1:-é \n#", max_size=5))))
def test_yaml_is_read_back(content):
    assert parse_yaml(yaml.safe_dump(content), "w.yaml").content == content


@seeded
@given(st.lists(st.sampled_from([*"a1:-[]{},&*?|'\n\t\x07 ", ": ", "!!int ", "!!bool ", "<<"]), max_size=9))
def test_any_yaml_is_read_as_pyyaml_would_or_refused(pieces):
    with suppress(InputError):
        text = "k: " + "".join(pieces)
        assert parse_yaml(text, "w.yaml").content.keys() == yaml.safe_load(text).keys()
