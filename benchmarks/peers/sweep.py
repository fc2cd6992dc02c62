"""Finds a peer's best setting, one key at a time, and remembers every trial."""

import sys
from collections.abc import Sequence

from benchmarks.peers.engines import Contender, Setting
from benchmarks.peers.runners import Runner
from ssd_runtime.policy import MAX_DRAFT_LENGTH
from ssd_tune.cache import PassCache

_PLAIN_TOKENS = 12  # without a draft the text does not matter, so a few tokens do
_DRAFTED_TOKENS = 24
_FEWER_THREADS_GAIN = 1.15


def describe(setting: Setting) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(setting.items()))


class Sweep:
    """Tries one contender's settings. The last engine started is kept, as it often wins and starts slowly."""

    def __init__(
        self, contender: Contender, prompts: Sequence[list[int]], memory: PassCache, key: object
    ) -> None:
        self._contender, self._prompts, self._memory, self._key = contender, prompts, memory, key
        self._running: tuple[Setting, Runner] | None = None
        self.trials: dict[str, float] = {}
        """Decode tok/s of each setting tried."""

    def best(self, inherited: Setting) -> Setting:
        choices = self._contender.choices
        best: Setting = {**inherited, **{key: values[-1] for key, values in choices.items()}}
        for key, values in choices.items():
            tried = list(values)
            while len(tried) > 1:
                fastest = max(({**best, key: value} for value in tried), key=self._speed)
                # Decoding is bound by memory and may tie on fewer threads, which would halve prefill.
                if key != "threads" or self._speed(fastest) > _FEWER_THREADS_GAIN * self._speed(best):
                    best = fastest
                if key != "draft_length":
                    break
                # A winner at the edge of what was tried may have a better neighbour.
                beside = {int(best[key]) - 1, int(best[key]) + 1} - {0, MAX_DRAFT_LENGTH + 1, *tried}
                if not beside:
                    break
                tried += beside
        return best

    def runner(self, setting: Setting) -> Runner:
        """Returns a paused engine with this setting. The sweep closes it."""
        if self._running is None or self._running[0] != setting:
            self.close()
            self._running = setting, self._contender.start(setting)
            self._running[1].pause()
        return self._running[1]

    def close(self) -> None:
        if self._running:
            self._running[1].close()
            self._running = None

    def _speed(self, setting: Setting) -> float:
        label = describe(setting)
        if label not in self.trials:
            key = [self._key, self._contender.name, label]
            speed = self._memory.get("sweep", key)
            if not isinstance(speed, float):
                speed = self._time(setting)
                self._memory.put("sweep", key, speed)
            self.trials[label] = speed
            print(f"{self._contender.name} ({label}): {speed:.1f} tok/s", file=sys.stderr)
        return self.trials[label]

    def _time(self, setting: Setting) -> float:
        drafted = "draft_length" in setting
        batches = [[prompt] for prompt in self._prompts[: 2 if drafted else 1]]
        runs = self.runner(setting).turn(batches, _DRAFTED_TOKENS if drafted else _PLAIN_TOKENS)
        seconds = sum(run.decode_seconds for run in runs)
        return sum(run.decode_tokens for run in runs) / seconds if seconds else 0.0
