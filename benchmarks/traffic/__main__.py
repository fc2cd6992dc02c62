"""Checks what a search says about traffic. Each part prints a table, and exits 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

import platformdirs

from benchmarks.findings import print_findings
from benchmarks.traffic import checks
from benchmarks.traffic.scaling import scaling
from benchmarks.traffic.setup import Setup
from ssd_runtime.spec import ModelSource

_CHECKS = {each.__name__: each for each in (checks.agreement, checks.policy, checks.capacity, checks.stall)}
_BUDGETS = {"agreement": "5m", "policy": "5m", "capacity": "6m", "stall": "4m"}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parts, cache = parser.add_subparsers(dest="part", required=True), platformdirs.user_cache_path("ssd-tune")
    for name in (*_CHECKS, "scaling"):
        add = parts.add_parser(
            name, help=_CHECKS[name].__doc__ if name in _CHECKS else "A longer trace."
        ).add_argument
        add("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
        if name == "scaling":
            add("--rows", type=int, default=2000, help="of the shorter trace")
            continue
        add("requests", type=Path, help="chat requests, one JSON body a line")
        add("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
        add("--budget", default=_BUDGETS[name], help="of the search")
        add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings of the search")
        add("--concurrency", default="[1,4,16]", help="for agreement and policy, which share one search")
        add("--ttft-ms", type=float, default=3000)
        add("--tpot-ms", type=float, default=150)
        add("--percentile", type=float, default=90)
        add("--laps", type=int, default=4, help="how often the log is served under a heavy load or at a rate")
        add("--out", type=Path, default=Path("run-traffic"), help="where searches are kept for reuse")
        add("--folder", type=Path, default=cache / "clients", help="where vLLM is installed")
    return parser.parse_args()


def main() -> int:
    arguments = _parse()
    if arguments.part == "scaling":
        return print_findings(lambda scratch: scaling(ModelSource(arguments.target), arguments.rows, scratch))
    return print_findings(lambda scratch: _CHECKS[arguments.part](Setup(arguments, scratch)))


if __name__ == "__main__":
    sys.exit(main())
