"""Every command fits a workload to the model in the same way, and says what it read."""

import json

import pytest

from ssd_runtime import InputError
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import ModelSource
from ssd_tune.workloads import load_workload
from ssd_tune.workloads.fitting import tokenize_workload

CONTEXT = 2048  # of the tiny models


@pytest.fixture
def long_prompts(tmp_path):
    rows = [{"prompt": "Why is it so? " * 2000 + str(number)} for number in range(4)]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    return tmp_path / "long.json"


def test_a_long_prompt_keeps_its_end(tiny_target, long_prompts, caplog):
    workload, target = load_workload(path=long_prompts, max_tokens=48), ModelSource(tiny_target)
    prompts, tokenizer = tokenize_workload(workload, target), Tokenizer.find(target)
    assert [*prompts.search, *prompts.held_out] == [
        prompt.token_ids(tokenizer)[48 - CONTEXT :] for prompt in workload.prompts
    ]
    assert "4 of 4 prompts do not fit the model's context, and keep their last 2000 tokens" in caplog.text


def test_outputs_must_leave_room_for_a_prompt(tiny_target):
    target = ModelSource(tiny_target)
    assert len(tokenize_workload(load_workload(max_tokens=CONTEXT - 1), target).longest) == 1
    with pytest.raises(InputError, match="leaves no room for a prompt"):
        tokenize_workload(load_workload(max_tokens=CONTEXT), target)


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_commands_take_prompts_longer_than_the_context(cli, tmp_path, tiny_target, long_prompts, command):
    spec = default_spec(ModelSource(tiny_target), None, Policy.always(Strategy()), max_context=64)
    write_frozen(freeze(spec), tmp_path / "tuned.json")
    words = f"workload.path={long_prompts}", "workload.max_tokens=4", "rounds=2"
    result = cli(command, tmp_path / "tuned.json", *words)
    assert result.status == 0, result.err
    assert "Workload long.json: 4 rows, read from 'prompt'. Prompts of " in result.err
    assert "keep their last 2044 tokens" in result.err
