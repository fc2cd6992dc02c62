"""Measures the SSD paper's findings. Only `fallback` is timed, and needs a quiet machine."""

import argparse
import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.paper.findings import PLOTS
from benchmarks.paper.runs import Runs
from benchmarks.prompts import add_models, add_prompts

_COLUMNS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models(parser)
    add_prompts(parser)
    parser.add_argument("--only", nargs="+", choices=PLOTS, default=list(PLOTS))
    parser.add_argument("--count", type=int, default=18, help="prompts")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument(
        "--store", type=Path, default=Path("build/paper"), help="where finished runs are kept"
    )
    parser.add_argument("--images", type=Path, default=Path("docs/images"), help="where the plots go")
    arguments = parser.parse_args()
    runs = Runs(arguments)
    arguments.images.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        findings = PLOTS[name]
        rows, columns = math.ceil(len(findings) / _COLUMNS), min(len(findings), _COLUMNS)
        figure = Figure(figsize=(4.33 * columns, 3.75 * rows), layout="constrained")
        for place, finding in enumerate(findings, 1):
            finding(runs, figure.add_subplot(rows, columns, place))
        figure.savefig(arguments.images / f"{name}.png", dpi=100)


if __name__ == "__main__":
    main()
