"""Reads a workload's files, samples them and splits them."""

import hashlib
import heapq
from itertools import zip_longest
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_tune.settings import load_group
from ssd_tune.workloads.reading import read_conversations
from ssd_tune.workloads.settings import WorkloadSettings
from ssd_tune.workloads.workload import Prompt, Workload

_BUILT_IN = Path(__file__).parent / "built_in"


def load_workload(workload: WorkloadSettings | str = "mixed", **overrides: object) -> Workload:
    """Reads, samples and splits the prompts that settings or a preset's name give.

    For example, `load_workload("code", max_tokens=64)` or `load_workload(path=FILE)`.
    """
    if isinstance(workload, str):
        settings = load_group(WorkloadSettings, "workload", workload, overrides)
    else:
        settings = load_group(WorkloadSettings, "workload", None, vars(workload) | overrides)
    paths = settings.path or tuple(_BUILT_IN / f"{name}.json" for name in settings.built_in)
    files = [[Prompt(turns, settings.chat) for turns in read_conversations(path, settings)] for path in paths]
    search, held_out = _split(_sample(files, settings), settings.held_out)
    own_name = ", ".join(path.name for path in settings.path)
    digests = " / ".join(" ".join(prompt.digest for prompt in part) for part in (search, held_out))
    return Workload(
        name=own_name or settings.name or ", ".join(settings.built_in),
        search=search,
        held_out=held_out,
        longest=max((prompt for file in files for prompt in file), key=lambda prompt: len(prompt.text)),
        rows=sum(map(len, files)),
        digest=hashlib.sha256(digests.encode()).hexdigest(),
        max_tokens=settings.max_tokens,
        temperature=settings.temperature,
        concurrency=settings.concurrency,
    )


def _sample(files: list[list[Prompt]], settings: WorkloadSettings) -> list[Prompt]:
    """Samples the prompts by a hash of their content, so that a file's format and row order do not matter.

    A repeated prompt counts once: it would leak from one part to the other, and hit the prefix cache.
    """

    def rank(prompt: Prompt) -> bytes:
        return hashlib.sha256(f"{settings.seed} {prompt.digest}".encode()).digest()

    shuffled = [heapq.nsmallest(settings.max_prompts, set(file), key=rank) for file in files]
    interleaved = (prompt for row in zip_longest(*shuffled) for prompt in row if prompt)
    return list(dict.fromkeys(interleaved))[: settings.max_prompts]


def _split(prompts: list[Prompt], share: float) -> tuple[tuple[Prompt, ...], tuple[Prompt, ...]]:
    if len(prompts) < 2:
        raise InputError(
            "The workload has only one distinct prompt. Give at least two: one to search with, and one "
            "held out to confirm the result.",
            "workload.path",
        )
    held = min(max(round(len(prompts) * share), 1), len(prompts) - 1)
    return tuple(prompts[held:]), tuple(prompts[:held])
