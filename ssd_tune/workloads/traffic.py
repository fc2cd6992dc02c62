"""Makes traffic of a workload's rows and its tokenised prompts."""

import math
from collections.abc import Mapping, Sequence

from ssd_runtime.errors import InputError
from ssd_tune.measure import traffic
from ssd_tune.measure.traffic import BLOCK_TOKENS, Ids, Traffic
from ssd_tune.workloads.prefixes import common_prefixes, earlier_blocks, earlier_prefixes
from ssd_tune.workloads.workload import Encoded, Prompt, Request, Workload


def prompt_room(workload: Workload, context: int, model: str = "the model") -> int:
    """Returns the most tokens in a prompt. A row's own `max_tokens` gives way to it, as on the server."""
    own_lengths = "max_tokens" in workload.from_rows
    room = context - (min(workload.max_tokens, context // 2) if own_lengths else workload.max_tokens)
    if room < 1:
        raise InputError(
            f"workload.max_tokens={workload.max_tokens} leaves no room for a prompt: the context of "
            f"{model} is {context} tokens. Lower it.",
            "workload.max_tokens",
        )
    return room


def as_traffic(
    workload: Workload,
    rows: Sequence[Request],
    texts: Mapping[Prompt, Encoded],
    digits: Ids,
    room: int,
    context: int,
) -> Traffic:
    """Leaves out rows whose prompt is not in `texts`. A prompt gets `room`, and with its answer `context`."""
    ids = [tuple(each.ids) for each in texts.values()]
    if workload.is_trace:
        sizes = [min(row.prompt_tokens, room) for row in rows]
        blocks = [row.blocks[: math.ceil(size / BLOCK_TOKENS)] for row, size in zip(rows, sizes, strict=True)]
        shared = (
            min(BLOCK_TOKENS * n, size - 1) for n, size in zip(earlier_blocks(blocks), sizes, strict=True)
        )
        parts = ((size, 0, known, 0, own) for size, known, own in zip(sizes, shared, blocks, strict=True))
    else:
        numbers: dict[Prompt | int, int] = {prompt: number for number, prompt in enumerate(texts)}
        rows = [row for row in rows if row.prompt in numbers]
        places, by_text = [numbers[row.prompt] for row in rows], common_prefixes(ids)
        common, earlier = [by_text[each] for each in ids], earlier_prefixes(ids[n] for n in places)
        parts = (
            (len(ids[n]), n, max(known, common[n]), common[n], ())
            for n, known in zip(places, earlier, strict=True)
        )
    requests, start = [], rows[0].time or 0.0
    alike: dict[object, dict[str, float]] = {}  # requests that sample alike share one
    for row, (size, text, known, general, own) in zip(rows, parts, strict=True):
        decoding = workload.decoding(row)
        length, time = min(int(decoding.pop("max_tokens")), context - size), (row.time or start) - start
        sampling = alike.setdefault(tuple(decoding.items()), decoding)
        requests.append(traffic.Request(size, length, sampling, text, known, general, time, own))
    grammars = [each.grammar for each in texts.values()]
    filled = workload.is_trace
    return Traffic(requests, ids, grammars if any(grammars) and not filled else (), digits, filled, context)
