"""Compiles and counts the GPU path's launches. It needs no GPU, and runs nothing on one."""

import argparse
import sys

from benchmarks.gpu import compiling, step
from benchmarks.gpu.launches import SOURCES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    sweep = parts.add_parser("compile", help=compiling.__doc__, description=compiling.__doc__)
    sweep.set_defaults(run=compiling.run)
    sweep.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    sweep.add_argument("--targets", nargs="+", choices=compiling.TARGETS, default=[*compiling.TARGETS])
    sweep.add_argument("--jobs", type=int, help="processes; by default one for each core")
    table = parts.add_parser("step", help=step.__doc__, description=step.__doc__)
    table.set_defaults(run=step.run)
    arguments = parser.parse_args()
    return int(arguments.run(arguments))


if __name__ == "__main__":
    sys.exit(main())
