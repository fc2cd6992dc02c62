"""One module for each stage, with `run(scope) -> Iterator[StageResult]`."""

TIMED_STAGES = ("speed", "search")
STAGES = ("kernels", "bits", "replay", "modes", *TIMED_STAGES)
