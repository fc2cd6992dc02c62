"""Checks the tuner's claims on real models and in simulation."""

import argparse
from pathlib import Path

from benchmarks.tuner import claims, proposals, simulated
from ssd_tune.search.study.studies import quiet_optuna


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    checking = parts.add_parser("claims", help=claims.__doc__, description=claims.__doc__)
    checking.set_defaults(run=claims.run)
    checking.add_argument("folders", type=Path, nargs="+", help="of searches of one built-in workload")
    checking.add_argument("--seconds", type=float, default=600)
    simulating = parts.add_parser("simulate", help=simulated.__doc__, description=simulated.__doc__)
    simulating.set_defaults(run=simulated.run)
    simulating.add_argument("--seeds", type=int, default=200, help="for each machine")
    simulating.add_argument("--machine", nargs="+", choices=simulated.MACHINES, default=[*simulated.MACHINES])
    simulating.add_argument("--budget", type=float, help="seconds; by default 300 on a CPU and 600 on GPUs")
    simulating.add_argument("--jobs", type=int, help="processes; by default one for each core")
    simulating.add_argument("--samplers", action="store_true", help="compare with random search and TPE")
    simulating.add_argument("--trial-prompts", type=int, default=4, help="in one of their trials")
    simulating.add_argument("--trial-tokens", type=int, default=64, help="for each of those prompts")
    proposing = parts.add_parser("proposals", help=proposals.__doc__, description=proposals.__doc__)
    proposing.set_defaults(run=proposals.run)
    proposing.add_argument("traces", type=Path, help="a JSON list of DraftTrace's fields, set after set")
    proposing.add_argument("--seeds", type=int, default=3, help="for each machine")
    proposing.add_argument("--machine", nargs="+", choices=simulated.MACHINES, default=[*simulated.MACHINES])
    arguments = parser.parse_args()
    with quiet_optuna():
        arguments.run(arguments)


if __name__ == "__main__":
    main()
