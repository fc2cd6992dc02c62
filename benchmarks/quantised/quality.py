"""How far our rounding and llama.cpp's move the next-token distribution from the float weights'."""

import math
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.findings import Finding
from benchmarks.peers.installation import ROUNDED_FORMS, Installation
from benchmarks.quantised.text import Exchange, answered, float_logits, llama_logits, read_logits
from benchmarks.tables import print_table
from ssd_kernels.formats import Rounding
from ssd_runtime.checkpoint.locate import identify, read_config
from ssd_runtime.hardware.defaults import default_numerics
from ssd_runtime.hardware.host import probe_cpu
from ssd_runtime.placement import Device
from ssd_runtime.spec import ModelSource, Options
from ssd_runtime.steps.loading import open_device
from ssd_tune.cache import digest_of
from ssd_tune.measure.estimate import Estimate, Interval
from ssd_tune.measure.quality import Divergence, Quality, answer_logits, compare_logits

_BLOCK_ROWS = 64


@dataclass(frozen=True)
class Side:
    name: str
    bits: float
    """For each weight, over all matrices, with their scales and zero points."""
    answers: Sequence[Divergence]

    @property
    def row(self) -> list[str]:
        quality = Quality.of(self.answers)
        kl, top = _text(quality.kl, ".5f"), _text(quality.top_agreement, ".1%")
        return [self.name, f"{self.bits:.3f}", kl, f"{quality.kl_p99:.4f}", top]


def kl_ratio(ours: Side, theirs: Side) -> Interval:
    """Returns our mean KL over theirs. Its error comes from how each prompt's share of the two differs."""
    a, b = (np.array([sum(each.kl) for each in side.answers]) for side in (ours, theirs))
    error = float(np.std(a / a.sum() - b / b.sum(), ddof=1)) * math.sqrt(len(a))
    return Estimate(math.log(a.sum() / b.sum()), error, 0.0, len(a), math.inf).interval


def judge(ours: Side, theirs: Side) -> list[Finding]:
    ratio, bits = kl_ratio(ours, theirs), ours.bits - theirs.bits
    return [
        Finding(f"KL, {ours.name} over {theirs.name}", ratio.text(2, "×"), "at most 1", ratio.value <= 1),
        Finding(f"Bits a weight, {ours.name} less {theirs.name}", f"{bits:+.3f}", "at most 0", bits <= 0),
    ]


def measure(
    target: ModelSource,
    roundings: Sequence[Rounding],
    prompts: Sequence[list[int]],
    tokens: int,
    installation: Installation,
) -> list[Finding]:
    """Prints a table, and returns the verdicts. The text and all logits but ours are kept for later runs."""
    folder = installation.folder / "quality" / digest_of([identify(target).fingerprint, prompts, tokens])[:12]
    text = answered(target, prompts, tokens, folder)
    reference = read_logits(float_logits(target, text, folder), read_config(target).vocabulary)
    rows, found = [], []
    for rounding in roundings:
        theirs = llama_side(target, ROUNDED_FORMS[rounding], text, reference, installation, folder)
        ours = our_side(replace(target, quantize=rounding), text, reference)
        rows += [ours.row, theirs.row]
        found += judge(ours, theirs)
    about = (
        f"{Path(target.name).name} against transformers in fp32, on the {len(reference):,} tokens that its "
        f"float weights sampled in answer to {len(text)} prompts. Brackets are 95% intervals over the "
        "prompts, paired for a ratio."
    )
    header = ["", "Bits a weight", "KL, nats", "99th percentile", "Top-1 agreement"]
    print(about, end="\n\n")
    print_table(header, rows)
    return found


def our_side(target: ModelSource, text: Sequence[Exchange], reference: torch.Tensor) -> Side:
    print(f"Running ours in {target.quantize} ...", file=sys.stderr)
    config, cpu = read_config(target), probe_cpu()
    device = Device("cpu", tuple(cpu.cores[: cpu.fast_cores]))
    with closing(open_device(default_numerics("cpu", config.dtype), device, Options())) as backend:
        backend.claim_thread()
        prompts, answers = [each.prompt for each in text], [each.answer for each in text]
        logits = torch.cat([block.clone() for block in answer_logits(target, backend, prompts, answers)])
    bits = config.shapes().bits_a_weight(config.shapes().weight_bytes)
    return Side(f"ssd-tune {target.quantize}", bits, _compare(reference, logits, text))


def llama_side(
    target: ModelSource,
    form: str,
    text: Sequence[Exchange],
    reference: torch.Tensor,
    installation: Installation,
    folder: Path,
) -> Side:
    file, nbytes = llama_logits(installation, installation.gguf(target, form), text, folder)
    answers = _compare(reference, read_logits(file, reference.shape[1]), text)
    return Side(f"llama.cpp {form.upper()}", read_config(target).shapes().bits_a_weight(nbytes), answers)


def _compare(reference: torch.Tensor, logits: torch.Tensor, text: Sequence[Exchange]) -> list[Divergence]:
    blocks = zip(reference.split(_BLOCK_ROWS), logits.split(_BLOCK_ROWS), strict=True)
    return compare_logits(blocks, [len(each.answer) for each in text])


def _text(interval: Interval, form: str) -> str:
    bounds = "" if interval.low is None else f" ({interval.low:{form}} to {interval.high:{form}})"
    return f"{interval.value:{form}}{bounds}"
