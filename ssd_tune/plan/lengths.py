"""The traffic that a deployment is sized for: one pair of lengths, or a workload read with no tokenizer."""

import json
import math
import zlib
from dataclasses import dataclass
from statistics import fmean

from ssd_runtime.errors import InputError
from ssd_runtime.spec import Capacity
from ssd_runtime.validation import check_number
from ssd_tune.measure.traffic import Request, Traffic
from ssd_tune.workloads import Prompt, Workload
from ssd_tune.workloads.traffic import as_traffic, prompt_room
from ssd_tune.workloads.workload import CHARACTERS_PER_TOKEN, Encoded

_MOST_PAGES = 32  # of a mean request. Longer ones are simulated in larger pages, which is quicker


@dataclass(frozen=True)
class Lengths:
    """What a pool and a policy depend on. All but `longest` are means over the requests."""

    prompt: float
    answer: float
    shared: float
    """The prompt's tokens that the prefix cache may hold."""
    common: float
    """Those of them that many requests have, and so hold once."""
    longest: int

    @classmethod
    def of(cls, traffic: Traffic) -> "Lengths":
        sizes = ((each.prompt_tokens, each.max_tokens, each.shared, each.common) for each in traffic.requests)
        prompt, answer, shared, common = map(fmean, zip(*sizes, strict=True))
        longest = max(each.prompt_tokens + each.max_tokens for each in traffic.requests)
        return cls(prompt, answer, shared, common, longest)

    @property
    def context(self) -> int:
        return round(self.prompt + self.answer / 2)

    @property
    def page_size(self) -> int:
        doublings = int(math.log2(max(1, (self.prompt + self.answer) / _MOST_PAGES / Capacity.page_size)))
        return Capacity.page_size << doublings

    def held_in(self, pool: int) -> int:
        """Returns how many mean requests a pool of so many tokens holds to their ends."""
        own = math.ceil((self.prompt + self.answer - self.common) / self.page_size) * self.page_size
        return max(1, int((pool - self.common) // own))


def fixed_traffic(prompt: int, answer: int, prefix: int, context: int) -> Traffic:
    """Returns requests that are alike in their lengths and in their first `prefix` tokens."""
    check_number("prompt_tokens", prompt, 1, whole=True)
    check_number("prefix_tokens", prefix, 0, prompt - 1, whole=True)
    if prompt + answer > context:
        raise InputError(
            f"A prompt of {prompt:,} tokens and an answer of {answer:,} exceed the model's context of "
            f"{context:,}. Lower prompt_tokens or workload.max_tokens.",
            "prompt_tokens",
        )
    return Traffic([Request(prompt, answer, {}, 0, prefix, prefix)], [range(prompt)])


def estimated_traffic(workload: Workload, context: int, timed: bool) -> Traffic:
    """Returns the sampled requests, or those that keep their times. A prompt is cut to fit the context."""
    rows = workload.timed if timed else workload.requests
    room = prompt_room(workload, context)
    prompts = dict.fromkeys(each.prompt for each in rows if isinstance(each.prompt, Prompt))
    texts = {each: Encoded(_pieces(each)[-room:]) for each in prompts}
    return as_traffic(workload, rows, texts, range(10), room, context)


def _pieces(prompt: Prompt) -> list[int]:
    """Returns stand-ins for tokens, which are equal where the texts are. Tools come before the messages."""
    tools, size = prompt.options.get("tools"), CHARACTERS_PER_TOKEN
    text = (json.dumps(tools, ensure_ascii=False) if tools else "") + prompt.text
    pieces = (text[at : at + size] for at in range(0, max(1, len(text)), size))
    return [zlib.crc32(each.encode(errors="surrogatepass")) >> 1 for each in pieces]
