"""Checks the tuner's claims on real models. Every part but `trace` needs a quiet machine."""

import argparse
from pathlib import Path

from benchmarks.tuner import grid, policy, samplers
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
    sampling = part("samplers", samplers.run, "our search against plain random search and TPE", rounds=16)
    sampling.add_argument("--budget", type=float, default=60, help="seconds for each of the runs")
    sampling.add_argument("--seeds", type=int, default=3)
    sampling.add_argument("--trial-tokens", type=int, default=24, help="in a plain method's trial")
    sampling.add_argument("--cached-trace", action="store_true", help="reuse an earlier search's, for free")
    sampling.add_argument("--plot", type=Path, default=Path("docs/images/tuner.png"))
    for each in (on_grid, on_policy):
        each.add_argument("folder", type=Path, help="what `ssd-tune search` wrote")
    for each in (tracing, sampling):
        each.add_argument("settings", nargs="*", default=["model=smollm2"], help="as for `ssd-tune search`")
    arguments = parser.parse_args()
    with quiet_optuna():
        arguments.run(arguments)


if __name__ == "__main__":
    main()
