"""Measures the SSD paper's findings. Only `fallback` is timed, and needs a quiet machine."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.paper.findings import FINDINGS
from benchmarks.paper.runs import Runs
from benchmarks.prompts import add_arguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=FINDINGS, default=list(FINDINGS))
    parser.add_argument("--count", type=int, default=18, help="prompts")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument(
        "--store", type=Path, default=Path("build/paper"), help="where finished runs are kept"
    )
    parser.add_argument("--plot", type=Path, default=Path("docs/images/paper.png"))
    arguments = parser.parse_args()
    runs, figure = Runs(arguments), Figure(figsize=(13, 7.5), layout="constrained")
    for place, name in enumerate(arguments.only, 1):
        FINDINGS[name](runs, figure.add_subplot(2, 3, place))
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
