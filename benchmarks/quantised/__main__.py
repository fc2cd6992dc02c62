"""A rounded target's quality against llama.cpp's, and its peak memory. A missed target is exit status 1."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.findings import Finding
from benchmarks.peers.installation import ROUNDED_FORMS, Installation
from benchmarks.peers.prompts import unseen_first
from benchmarks.peers.report import verdicts
from benchmarks.prompts import smollm2
from benchmarks.quantised import memory
from ssd_runtime import EngineError, InputError
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource
from ssd_runtime.validation import check_number
from ssd_tune.workloads import load_workload


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    quality = parts.add_parser("quality", help="KL divergence and top-1 agreement, ours and llama.cpp's")
    for part in (quality, parts.add_parser("memory", help="the peak of a fresh process, and loading time")):
        part.add_argument("--target", default=smollm2("1.7B"), help="a float checkpoint")
        part.add_argument("--quantize", nargs="+", choices=list(ROUNDED_FORMS), default=list(ROUNDED_FORMS))
    add = quality.add_argument
    add("folder", type=Path, help="as for benchmarks.peers; the text and the logits are kept there too")
    add("--prompts", type=Path, nargs="+", default=[], help="workload files (default: the built-in prompts)")
    for size, default in (("answers", 24), ("answer-tokens", 96), ("longest-prompt", 128)):
        add(f"--{size}", type=int, default=default, help="(default: %(default)s)")
    return parser.parse_args(words)


def _quality(target: ModelSource, arguments: argparse.Namespace) -> tuple[str, list[Finding]]:
    from benchmarks.quantised import quality  # imports torch

    for name in ("answers", "answer_tokens", "longest_prompt"):
        check_number(name, getattr(arguments, name), 2, whole=True)
    workload = load_workload(path=arguments.prompts) if arguments.prompts else load_workload()
    _, short = unseen_first(workload, Tokenizer.load(target), arguments.longest_prompt, arguments.answers)
    installation = Installation(arguments.folder.expanduser().absolute())
    return quality.measure(target, arguments.quantize, short, arguments.answer_tokens, installation)


def main(words: Sequence[str] | None = None) -> int:
    arguments, started = _parse(words), time.monotonic()
    target = ModelSource(arguments.target)
    try:
        if arguments.part == "quality":
            figures, found = _quality(target, arguments)
        else:
            figures, found = memory.measure(target, arguments.quantize)
    except (InputError, EngineError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    print(figures, verdicts(found), f"The run took {time.monotonic() - started:.0f} s.", sep="\n\n")
    return 0 if all(each.met for each in found) else 1


if __name__ == "__main__":
    sys.exit(main())
