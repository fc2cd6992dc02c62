"""Reads a workload's files, samples them and splits them."""

import hashlib
import heapq
import random
from itertools import chain, islice, zip_longest
from operator import attrgetter
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_tune.settings import load_group
from ssd_tune.workloads.layouts import TIME_KEYS
from ssd_tune.workloads.reading import read_rows
from ssd_tune.workloads.rows import plain_name
from ssd_tune.workloads.settings import WorkloadSettings
from ssd_tune.workloads.workload import Prompt, Request, Workload

_BUILT_IN = Path(__file__).parent / "built_in"


def load_workload(workload: WorkloadSettings | str = "mixed", **overrides: object) -> Workload:
    """Reads, samples and splits the prompts that settings or a preset's name give.

    For example, `load_workload("code", max_tokens=64)` or `load_workload(path=FILE)`.
    """
    if isinstance(workload, str):
        settings = load_group(WorkloadSettings, "workload", workload, overrides)
    else:
        settings = load_group(WorkloadSettings, "workload", None, vars(workload) | overrides)
    own = [_FileSample(path, settings, None) for path in settings.path]
    traces, files = [each for each in own if each.trace], [each for each in own if not each.trace]
    files = files or [
        _FileSample(_BUILT_IN / f"{name}.json", settings, settings.set_size)
        for name in settings.built_in or WorkloadSettings.built_in
    ]
    prompts = _interleaved(files, settings.max_prompts)
    search, held_out = _split(prompts, settings.held_out)
    digests = " / ".join(" ".join(prompt.digest for prompt in part) for part in (search, held_out))
    digest = hashlib.sha256(digests.encode())
    requests = [request for file in traces for request in file.trace]
    for request in requests:
        digest.update(f" {request.prompt} {request.blocks}".encode())
    timed = _by_time(traces or files, settings)
    if not traces:
        requests = [each for prompt in prompts for file in files for each in file.requests.get(prompt, ())]
        random.Random(settings.seed).shuffle(requests)
    ignored = {name for file in own for name in file.ignored - file.paths}
    if "trace" in settings.rate:
        ignored = {name for name in ignored if plain_name(name.rpartition(".")[2]) not in TIME_KEYS}
        if timed[0].time == timed[-1].time:
            raise InputError(
                "All of the log's rows have one time. Give workload.rate=NUMBER.", "workload.rate"
            )
    return Workload(
        name=", ".join(path.name for path in settings.path) or settings.name or ", ".join(settings.built_in),
        search=search,
        held_out=held_out,
        longest=max((file.longest for file in files), key=lambda prompt: prompt.characters),
        rows=sum(file.rows for file in traces or files),
        digest=digest.hexdigest(),
        max_tokens=int(settings.max_tokens),
        temperature=float(settings.temperature),
        concurrency=tuple(settings.concurrency),
        rate=settings.rate,
        fields=tuple(sorted({name for file in own for name in file.paths})),
        files={prompt: number for number, file in enumerate(files) for prompt in file.prompts},
        skip_bad_rows=settings.skip_bad_rows,
        requests=requests,
        timed=timed,
        from_rows=tuple(sorted({name for request in chain(requests, timed) for name in request.decoding})),
        ignored=tuple(sorted(ignored)),
    )


class _FileSample:
    """Keeps the prompts with the lowest hashes of their content, so that format and row order do not matter.

    A repeated prompt counts once, since it would leak from one part to the other. Its requests are all kept.
    """

    def __init__(self, path: Path, settings: WorkloadSettings, most_rows: int | None) -> None:
        self.path, self.rows, self.longest = path, 0, Prompt(())
        self.paths: set[str] = set()
        self.ignored: set[str] = set()
        self.trace: list[Request] = []
        self.first: list[Request] = []  # as long as they have times
        self.untimed_line: int | None = None
        kept: dict[int, tuple[Prompt, list[Request]]] = {}  # by negated hash: the heap's top drops first
        heap: list[int] = []
        most_characters = 0
        for request, paths, ignored, line in islice(read_rows(path, settings), most_rows):
            self.rows += 1
            self.paths.update(paths)
            self.ignored.update(ignored)
            if request.time is None:
                self.untimed_line = self.untimed_line or line
            if isinstance(prompt := request.prompt, int):
                self.trace.append(request)
                continue
            if self.rows <= settings.max_prompts and not self.untimed_line:
                self.first.append(request)
            if (characters := prompt.characters) > most_characters:
                self.longest, most_characters = prompt, characters
            rank = -int.from_bytes(hashlib.sha256(f"{settings.seed} {prompt.digest}".encode()).digest())
            if rank in kept:
                kept[rank][1].append(request._replace(prompt=kept[rank][0]))
                continue
            kept[rank] = prompt, [request]
            if len(heap) < settings.max_prompts:
                heapq.heappush(heap, rank)
            else:
                del kept[heapq.heappushpop(heap, rank)]
        self.requests = dict(kept[rank] for rank in sorted(kept, reverse=True))
        self.prompts = list(self.requests)


def _by_time(files: list[_FileSample], settings: WorkloadSettings) -> list[Request]:
    """Returns the requests that keep their times: all of a trace's, and the first of a log's."""
    for file in files:
        if file.untimed_line and "trace" in settings.rate:
            raise InputError(
                f"{file.path}, line {file.untimed_line}: workload.rate=trace needs each row's time, such as "
                "a 'timestamp' in seconds or as 2025-01-31 23:59:59.5. Add it, or give workload.rate=NUMBER.",
                "workload.rate",
            )
    if any(file.untimed_line for file in files):
        return []
    requests = sorted((each for file in files for each in file.trace or file.first), key=attrgetter("time"))
    return requests if files[0].trace else requests[: settings.max_prompts]


def _interleaved(files: list[_FileSample], count: int) -> list[Prompt]:
    in_turn = (prompt for row in zip_longest(*(file.prompts for file in files)) for prompt in row if prompt)
    return list(dict.fromkeys(in_turn))[:count]


def _split(prompts: list[Prompt], share: float) -> tuple[tuple[Prompt, ...], tuple[Prompt, ...]]:
    if len(prompts) < 2:
        raise InputError(
            "The workload has only one distinct prompt. Give at least two: one to search with, and one "
            "held out to confirm the result.",
            "workload.path",
        )
    held = min(max(round(len(prompts) * share), 1), len(prompts) - 1)
    return tuple(prompts[held:]), tuple(prompts[:held])
