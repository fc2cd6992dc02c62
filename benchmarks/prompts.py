"""The prompts and models that the benchmarks share."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ssd_runtime import InputError
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource
from ssd_tune.workloads import Prompt, Workload, load_workload


def smollm2(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def add_prompts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts", nargs="*", type=Path, default=[], help="workload files; by default, the built-in prompts"
    )


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default=smollm2("1.7B"))
    parser.add_argument("--draft", default=smollm2("135M"))


def read_workload(files: Sequence[Path]) -> Workload:
    return load_workload(path=files) if files else load_workload()


def short_prompts(prompts: Sequence[Prompt], tokenizer: Tokenizer, longest: int = 200) -> list[list[int]]:
    """Returns token ids. Longer prompts are left out: they only add prefill time."""
    return [ids for each in prompts if len(ids := each.token_ids(tokenizer)) <= longest]


def read_prompts(arguments: argparse.Namespace, longest: int = 200) -> list[list[int]]:
    """Takes the files in turn."""
    tokenizer = Tokenizer.load(ModelSource(arguments.target))
    return short_prompts(read_workload(arguments.prompts).prompts, tokenizer, longest)


def unseen_first(workload: Workload, tokenizer: Tokenizer, longest: int, needed: int) -> list[list[int]]:
    """Returns `needed` prompts of up to `longest` tokens, starting with those that a search holds out."""
    short = short_prompts(workload.held_out + workload.search, tokenizer, longest)
    if len(short) < needed:
        raise InputError(
            f"The workload has {len(short)} prompts of up to {longest} tokens, and {needed} are needed. "
            "Give more prompts, or allow longer ones."
        )
    return short[:needed]
