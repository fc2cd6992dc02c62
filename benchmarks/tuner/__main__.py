"""Checks the tuner's claims on real models and in simulation. `grid` and `policy` need a quiet machine."""

import argparse
from pathlib import Path

from benchmarks.tuner import grid, policy, simulated
from benchmarks.tuner.lab import open_lab
from ssd_tune.search.study.studies import quiet_optuna


def trace(arguments: argparse.Namespace) -> None:
    with open_lab(arguments.settings, arguments.store) as lab:
        for draft, replayer in lab.yardstick(lab.problem.deployments).predictor.traces.items():
            print(f"Traced {replayer.tokens} held-out tokens for {draft}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)

    def part(name: str, run: object, text: str, rounds: int = 0) -> argparse.ArgumentParser:
        found = parts.add_parser(name, help=text, description=text)
        found.set_defaults(run=run)
        found.add_argument("--store", type=Path, default=Path("build/tuner"), help="keeps the held-out trace")
        if rounds:
            found.add_argument("--rounds", type=int, default=rounds, help="of measuring side by side")
        return found

    tracing = part("trace", trace, "makes the held-out trace now, which the other parts would otherwise do")
    on_grid = part("grid", grid.run, "a finished search against a full grid", rounds=6)
    on_grid.add_argument("--leaders", type=int, default=3, help="of the grid, measured again")
    on_policy = part("policy", policy.run, "a tuned policy against each single mode", rounds=4)
    for each in (on_grid, on_policy):
        each.add_argument("folder", type=Path, help="what `ssd-tune search` wrote")
    tracing.add_argument("settings", nargs="*", default=["model=smollm2"], help="as for `ssd-tune search`")
    simulating = parts.add_parser("simulate", help=simulated.__doc__, description=simulated.__doc__)
    simulating.set_defaults(run=simulated.run)
    simulating.add_argument("--seeds", type=int, default=200, help="for each machine")
    simulating.add_argument("--machine", nargs="+", choices=simulated.MACHINES, default=[*simulated.MACHINES])
    simulating.add_argument("--budget", type=float, help="seconds; by default 300 on a CPU and 600 on GPUs")
    simulating.add_argument("--jobs", type=int, help="processes; by default one for each core")
    simulating.add_argument("--samplers", action="store_true", help="compare with random search and TPE")
    simulating.add_argument("--trial-prompts", type=int, default=4, help="in one of their trials")
    simulating.add_argument("--trial-tokens", type=int, default=64, help="for each of those prompts")
    arguments = parser.parse_args()
    with quiet_optuna():
        arguments.run(arguments)


if __name__ == "__main__":
    main()
