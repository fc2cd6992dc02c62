"""Runs a cold tile pass beside a loaded engine, as a search does, and prints its time and what it found."""

import argparse
import tempfile
import time
from pathlib import Path

from ssd_runtime import Engine
from ssd_runtime.spec import Options, Tiles
from ssd_tune.cache import default_folder
from ssd_tune.search.passes.tiles.tuning import tune_models
from ssd_tune.search.runner import TileJob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target-rows", type=int, nargs="+", default=[5, 4, 6, 1])
    parser.add_argument("--draft-rows", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=20)
    given = parser.parse_args()
    job = TileJob(given.seconds, given.target_rows, given.draft_rows, {"target": "", "draft": ""}, None)
    with (
        Engine.from_models(given.target, given.draft, mode="sd", int8_draft=True) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        Path(folder, "kernels").symlink_to(default_folder().with_name("kernels"))  # the engine compiled them
        start = time.monotonic()
        tuned = tune_models(engine.spec, engine.binding, Options(cache_dir=folder), job, None)
        seconds = time.monotonic() - start
    print("| Model | Shape | Rows | Default, µs | Speed-up |\n|---|---|--:|--:|--:|")
    for each in tuned.gains:
        speedup = each.speedup.text(2, "×") if each.speedup else "none"
        print(f"| {each.model} | {each.shape} | {each.rows} | {1e6 * each.default_seconds:.0f} | {speedup} |")
    outcome = "kept the default tiles" if tuned.named("tuned") == Tiles() else "found faster tiles"
    print(f"\nThe pass took {seconds:.1f} s of {given.seconds:g} and {outcome}.")


if __name__ == "__main__":
    main()
