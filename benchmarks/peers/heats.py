"""A heat is one peer's contenders and ours in turn. All the peers at once would not fit in memory."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from benchmarks.peers.course import Course, Stage
from benchmarks.peers.engines import TUNED, Contender, Setting
from benchmarks.peers.runners import Run, Runner
from benchmarks.peers.sweep import Sweep, describe
from ssd_runtime import EngineError
from ssd_tune.cache import PassCache
from ssd_tune.measure.alternate import alternate


@dataclass(frozen=True)
class Entry:
    """One contender's part in a heat. `runs` gains a stage once all its rounds are done."""

    version: str = ""
    setting: str = ""
    sweep: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    runs: dict[str, list[Run]] = field(default_factory=dict)


@dataclass(frozen=True)
class Heat:
    date: str
    entries: dict[str, Entry]


@dataclass(frozen=True)
class Track:
    course: Course
    tuned: Runner
    sweeps: PassCache
    sweep_key: object
    settings: dict[str | None, Setting] = field(default_factory=lambda: {None: {}})
    """Each contender's best so far, which one in a later heat may inherit."""

    def run_heat(self, contenders: Sequence[Contender], keep: Callable[[Heat], None]) -> None:
        """`keep` gets the heat after each stage, so that an interruption loses one stage at most."""
        heat = Heat(datetime.now(UTC).date().isoformat(), {TUNED: Entry(self.tuned.version)})
        with ExitStack() as running:
            runners = self._line_up(contenders, heat, running)
            for name, stage in self.course.stages.items():
                racing = {TUNED: self.tuned} | {
                    each.name: runners[each.name]
                    for each in contenders
                    if name in each.measures and each.name in runners
                }
                if len(racing) > 1:
                    print(f"Timing {name}: {'; '.join(racing)}", file=sys.stderr)
                    turns = {who: partial(_turn, runner, stage) for who, runner in racing.items()}
                    for who, runs in alternate(turns, len(stage.batches)).items():
                        heat.entries[who].runs[name] = runs
                keep(heat)

    def _line_up(self, contenders: Sequence[Contender], heat: Heat, running: ExitStack) -> dict[str, Runner]:
        """Each at its best setting, paused. One that cannot start is reported, and the others go on."""
        prompts = [prompt for (prompt,) in self.course.stages["decode"].batches]
        runners: dict[str, Runner] = {}
        for each in contenders:
            sweep = running.enter_context(closing(Sweep(each, prompts, self.sweeps, self.sweep_key)))
            try:
                if each.inherits not in self.settings:
                    raise EngineError(f"It needs the setting of {each.inherits}.")
                best = self.settings[each.name] = sweep.best(self.settings[each.inherits])
                runners[each.name] = sweep.runner(best)
                heat.entries[each.name] = Entry(runners[each.name].version, describe(best), sweep.trials)
            except EngineError as error:
                sweep.close()
                print(f"{each.name} failed: {error}", file=sys.stderr)
                heat.entries[each.name] = Entry(failure=str(error))
        return runners


def _turn(runner: Runner, stage: Stage, number: int) -> Run:
    return runner.turn([stage.batches[number]], stage.max_tokens)[0]
