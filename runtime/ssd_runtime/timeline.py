"""What the target and the draft did, and when."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

Track = Literal["target", "draft"]
WAIT = "wait for draft"


@dataclass(frozen=True)
class Span:
    """One piece of work, timed by `time.perf_counter()`, which all processes of a machine share.

    The target's spans are "prefill", "decode", "verify", "lookup" and "wait for draft"; the draft's are
    "prefill", "draft", "miss" and "branches". The target's "prefill" may hold a round too.

    A pass of the target notes the `requests` that decode, their `rows` and `proposals`, and the `entry`
    of the policy that it follows. A prefill notes its `tokens` and their mean `position`.
    """

    track: Track
    name: str
    start: float
    end: float
    args: Mapping[str, int] = field(default_factory=dict)


class TimelineRecorder:
    """Records spans, but only while `spans` is a list."""

    spans: list[Span] | None = None

    @contextmanager
    def span(self, track: Track, name: str, **args: int) -> Iterator[dict[str, int]]:
        start = time.perf_counter()
        yield args
        self.extend([Span(track, name, start, time.perf_counter(), args)])

    def extend(self, spans: Iterable[Span]) -> None:
        if (recording := self.spans) is not None:
            recording.extend(spans)


def perfetto_json(spans: Iterable[Span]) -> str:
    """Returns the spans in the Chrome trace event format, which ui.perfetto.dev opens."""
    ordered = sorted(spans, key=lambda span: span.start)
    threads = {"target": 1, "draft": 2}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": {"name": track}}
        for track, thread in threads.items()
    ]
    for span in ordered:
        start, end = (round((moment - ordered[0].start) * 1e6) for moment in (span.start, span.end))
        where = {"pid": 1, "tid": threads[span.track]}
        event = {"ph": "X", "name": span.name, "ts": start, "dur": end - start, "args": span.args}
        events.append(event | where)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
