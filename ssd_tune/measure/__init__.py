"""Timing an engine and comparing contenders. Nothing here imports torch.

samples = alternate({"ar": run_ar, "tuned": run_tuned}, rounds=6)   # run_x(round) -> Sample
summarize(samples["tuned"]), speedup(samples["tuned"], samples["ar"])
"""

from ssd_tune.measure.alternate import alternate
from ssd_tune.measure.estimate import Interval
from ssd_tune.measure.load import Load, run_load
from ssd_tune.measure.sample import RequestTiming, Sample
from ssd_tune.measure.statistics import Percentiles, Speed, speedup, summarize

__all__ = [
    "Interval",
    "Load",
    "Percentiles",
    "RequestTiming",
    "Sample",
    "Speed",
    "alternate",
    "run_load",
    "speedup",
    "summarize",
]
