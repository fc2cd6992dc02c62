"""The prompts and models of the runtime's benchmarks."""

import argparse
from pathlib import Path

from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource
from ssd_tune.workloads import load_workload


def smollm2(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", default=smollm2("1.7B"))
    parser.add_argument("--draft", default=smollm2("135M"))
    parser.add_argument(
        "--prompts", nargs="*", type=Path, default=[], help="files; by default, built-in prompts"
    )


def read_prompts(arguments: argparse.Namespace, longest: int = 200) -> list[list[int]]:
    """Token ids, taking the files in turn. Longer prompts are left out: they only add prefill time."""
    workload = load_workload(path=arguments.prompts) if arguments.prompts else load_workload()
    tokenizer = Tokenizer.load(ModelSource(arguments.target))
    encoded = (prompt.token_ids(tokenizer) for prompt in workload.prompts)
    return [tokens for tokens in encoded if len(tokens) <= longest]
