"""`ssd-tune generate` gives what the library gives."""

import io
import json
import sys

import pytest

from ssd_runtime import Engine, SamplingParams
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.cli.main import main
from support.processes import children

PROMPT = 'Is 1,5 = "${x}"?\nRépondez.'


def frozen(folder, target, draft, mode):
    spec = default_spec(ModelSource(target), ModelSource(draft), Policy.always(Strategy(mode, 2)))
    write_frozen(freeze(spec), folder / "my runs" / "tuned.json")
    return folder / "my runs" / "tuned.json"


@pytest.fixture(scope="module")
def config(tmp_path_factory, tiny_target, tiny_draft):
    return frozen(tmp_path_factory.mktemp("home"), tiny_target, tiny_draft, "sd")


@pytest.fixture(scope="module")
def engine(config):
    with Engine.from_config(config, mode="ar") as engine:
        yield engine


def test_the_answer_alone_goes_to_stdout(cli, config, engine, monkeypatch):
    monkeypatch.setenv("HOME", str(config.parents[1]))
    result = cli("generate", "config=~/my runs/tuned.json", f"prompt={PROMPT}", "max_tokens=24")
    (expected,) = engine.chat(
        [{"role": "user", "content": PROMPT}], SamplingParams(max_tokens=24, temperature=0)
    )
    assert (result.status, result.out) == (0, expected.text + "\n")
    assert "drafted tokens accepted" in result.err


def test_sampling_settings_a_system_message_and_stdin(cli, config, engine, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(PROMPT))
    params = {"max_tokens": 12, "temperature": 0.9, "top_k": 20, "seed": 5, "logprobs": 1, "ignore_eos": True}
    words = [f"{key}={value}" for key, value in params.items()]
    document = cli("generate", config, "prompt=-", "system=Be brief", "json=true", *words).json
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": PROMPT}]
    (expected,) = engine.chat(messages, SamplingParams(**params))
    for field in ("text", "token_ids", "prompt_token_ids", "finish_reason"):
        assert document[field] == getattr(expected, field)
    assert [entry["token_id"] for entry in document["logprobs"]] == expected.token_ids
    assert document["stats"]["drafted"] > 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_on_stdin_is_decoded_like_any_other(cli, config, engine, monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café".encode(encoding))))
    document = cli("generate", config, "prompt=-", "chat=false", "max_tokens=1", "json=true").json
    assert document["prompt_token_ids"] == engine.tokenizer.encode("café")


def test_no_template_and_no_speculation(cli, config, engine):
    document = cli(
        "generate", config, "prompt=3.10", "chat=false", "mode=ar", "max_tokens=8", "json=true"
    ).json
    assert document["prompt_token_ids"] == engine.tokenizer.encode("3.10")
    assert document["stats"]["drafted"] == 0


def test_an_edited_file_needs_a_waiver(cli, config, tmp_path):
    content = json.loads(config.read_text())
    content["capacity"]["max_batch"] = 2
    (tmp_path / "edited.json").write_text(json.dumps(content))
    words = "generate", tmp_path / "edited.json", "prompt=a", "max_tokens=2"
    assert cli(*words).status == 2
    result = cli(*words, "allow=digest")
    assert (result.status, result.err.count("warning: ")) == (0, 1)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("prompt=", "empty"),
        ("prompt=caf\udce9", "UTF-8"),
        ("top_p=2", "top_p"),
        ("mode=fast", "ar, sd, ssd"),
        ("config=nowhere.json", "nowhere.json"),
    ],
)
def test_bad_input(cli, config, word, message):
    result = cli("generate", f"config={config}", "prompt=a", word)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


def test_ctrl_c_in_the_middle_of_the_stream_leaves_no_worker(tmp_path, tiny_target, tiny_draft, monkeypatch):
    before, during = children(), set()

    class Interrupting(io.StringIO):
        def write(self, text):
            during.update(children())
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdout", Interrupting())
    assert main(["generate", str(frozen(tmp_path, tiny_target, tiny_draft, "ssd")), "prompt=a"]) == 130
    assert during > before
    assert children() == before


@pytest.mark.parametrize("setting", ["proposer=lookup", "tree_nodes=6"])
def test_another_kind_of_proposal_gives_the_same_answer_and_its_own_counts(cli, config, setting):
    words = "generate", config, "prompt=hi", "max_tokens=40", "ignore_eos=true", "json=true"
    tuned, other = cli(*words, "mode=ar").json, cli(*words, setting).json
    assert other["token_ids"] == tuned["token_ids"]
    stats = other["stats"]
    if setting == "proposer=lookup":
        assert stats["copied"] == stats["accepted"] > 0
    else:
        assert stats["copied"] == 0 and stats["drafted"] > 5 * stats["rounds"]
