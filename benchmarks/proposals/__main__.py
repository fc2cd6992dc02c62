"""Measures trees, stopping when unsure, and lookup."""

import argparse
from pathlib import Path

from benchmarks.prompts import add_models, add_prompts
from benchmarks.proposals import assumptions, lookup, rounds

PARTS = {"rounds": rounds.run, "lookup": lookup.run, "assumptions": assumptions.run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    add_models(parser)
    add_prompts(parser)
    parser.add_argument("--count", type=int, default=18, help="prompts")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--checked", type=int, default=1, help="prompts that the whole engine runs too")
    parser.add_argument(
        "--store", type=Path, default=Path("build/proposals"), help="where answers and traces are kept"
    )
    arguments = parser.parse_args()
    PARTS[arguments.part](arguments)


if __name__ == "__main__":
    main()
