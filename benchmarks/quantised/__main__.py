"""A rounded target's quality against llama.cpp's, and its peak memory. A missed target is exit status 1."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.findings import Finding, print_findings
from benchmarks.peers.installation import ROUNDED_FORMS, Installation
from benchmarks.prompts import add_prompts, read_workload, smollm2, unseen_first
from benchmarks.quantised import memory
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.spec import ModelSource
from ssd_runtime.validation import check_number


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    quality = parts.add_parser("quality", help="KL divergence and top-1 agreement, ours and llama.cpp's")
    for part in (quality, parts.add_parser("memory", help="the peak of a fresh process, and loading time")):
        part.add_argument("--target", default=smollm2("1.7B"), help="a float checkpoint")
        part.add_argument("--quantize", nargs="+", choices=list(ROUNDED_FORMS), default=list(ROUNDED_FORMS))
    add = quality.add_argument
    add("folder", type=Path, help="as for benchmarks.peers; the text and the logits are kept there too")
    add_prompts(quality)
    for size, default in (("answers", 24), ("answer-tokens", 96), ("longest-prompt", 128)):
        add(f"--{size}", type=int, default=default, help="(default: %(default)s)")
    return parser.parse_args(words)


def _quality(target: ModelSource, arguments: argparse.Namespace) -> list[Finding]:
    from benchmarks.quantised import quality  # imports torch

    for name in ("answers", "answer_tokens", "longest_prompt"):
        check_number(name, getattr(arguments, name), 2, whole=True)
    workload = read_workload(arguments.prompts)
    short = unseen_first(workload, Tokenizer.load(target), arguments.longest_prompt, arguments.answers)
    installation = Installation(arguments.folder.expanduser().absolute())
    return quality.measure(target, arguments.quantize, short, arguments.answer_tokens, installation)


def main(words: Sequence[str] | None = None) -> int:
    arguments = _parse(words)
    target = ModelSource(arguments.target)
    if arguments.part == "quality":
        return print_findings(lambda scratch: _quality(target, arguments))
    return print_findings(lambda scratch: memory.measure(target, arguments.quantize))


if __name__ == "__main__":
    sys.exit(main())
