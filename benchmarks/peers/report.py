"""The results as a section of the benchmarks page, and as a plot."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.findings import Finding
from benchmarks.peers.comparisons import Entry
from benchmarks.peers.engines import PLAIN, TUNED
from benchmarks.peers.installation import ROUNDED_FORMS
from benchmarks.peers.results import Figure, Results
from benchmarks.peers.targets import findings
from ssd_runtime import InputError
from ssd_runtime.files.atomic import write_atomically

_STAGES = """\
- **Prompts**: {workload}, as the same token ids for every engine, greedy, with every local prefix cache
  off. A server given by URL keeps its own settings. An answer may end early, and only its own tokens
  count.
- **Decode**: {decode_rounds} prompts, one at a time, up to {decode_tokens} tokens each, timed from the
  first token to the last. **Prefill**: {prefill_rounds} prompts of {prefill_tokens} tokens, timed to the
  first token. **Batch**: {batch_rounds} rounds of {batch} prompts sent together, up to {batch_tokens}
  tokens each, timed from sending to the last token, prompts included."""
_ROUNDED_METHOD = """\
- **Format**: llama.cpp runs {form}, as `llama-quantize` makes it by default, with weight repacking on,
  on huge pages.
  Turns and sweeps are as for a float target. The bandwidth is read right after each round of our AR, and
  one row's share counts the weights alone, over the whole time of a token."""
_FLOAT_METHOD = """\
- **Turns**: in each comparison, one or more rows of a peer and our tuned config take turns, round by
  round. All but the one being timed are stopped with SIGSTOP. Ratios pair the rounds of one comparison;
  our row pools all comparisons. Brackets hold the lowest and highest round. Rounds have different
  prompts, so that is more than noise.
- **Settings**: each peer's were swept one key at a time for batch-1 decode speed, on the prompts that it
  is then measured on. llama.cpp is also swept for prefill and for batches. It is built for this
  processor and timed through `llama-server` on loopback.
  vLLM runs eagerly, in one process, with Intel's OpenMP, and with tcmalloc where that is installed.
  All have huge pages.
  Where the processor lacks bf16 arithmetic, vLLM and transformers run the same weights widened to fp32,
  and the stored type only for plain decoding. With a draft, those two are timed at batch 1 only.
- **Same text** counts the decode answers that equal ours. Engines round differently, which can flip a
  near-tie."""


def _titles(results: Results) -> dict[str, str]:
    sizes = results.sizes
    return {
        "decode": "Decode, batch 1",
        "prefill": f"Prefill of {sizes.prefill_tokens}",
        "batch": f"Total at batch {sizes.batch}",
    }


def _name(results: Results) -> str:
    return f"peers-{results.rounding}" if results.rounding else "peers"


def verdicts(found: Iterable[Finding]) -> str:
    return "\n".join([table(["", "Measured", "Target", ""], []), *(each.row for each in found)])


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def _cell(figure: Figure | None, digits: int = 1, unit: str = "") -> str:
    return figure.text(digits, unit) if figure else "–"


def _speeds(results: Results) -> str:
    entries, titles = results.entries, _titles(results)
    ours = entries[TUNED].runs.get("decode", [])

    def same_text(entry: Entry) -> str:
        pairs = list(zip(entry.runs.get("decode", []), ours, strict=False))[: results.sizes.decode_rounds]
        return f"{sum(list(a.texts) == list(b.texts) for a, b in pairs)} of {len(pairs)}" if pairs else "–"

    rows = []
    for name, entry in entries.items():
        speeds = [_cell(results.speed(entry, stage)) for stage in titles]
        if name == TUNED:
            rows.append([name, *speeds, "", ""])
        else:
            rows.append(
                [name, *speeds, _cell(results.ratio(TUNED, name, "decode"), 2, "×"), same_text(entry)]
            )
    return table(["tok/s", *titles.values(), "Our decode against it", "Same text"], rows)


def _ratios(results: Results) -> str:
    peers = [name for name in results.entries if name not in (TUNED, PLAIN)]
    llama = [name for name in peers if name.startswith("llama.cpp") and "draft" not in name]
    questions = (
        ("Tuned decode against the best peer", TUNED, peers, "decode"),
        ("Tuned decode against our AR", TUNED, [PLAIN], "decode"),
        ("Our AR against llama.cpp's", PLAIN, llama, "decode"),
        ("Prefill against llama.cpp's", TUNED, llama, "prefill"),
        ("Prefill against the best peer", TUNED, peers, "prefill"),
        (f"Total at batch {results.sizes.batch} against the best peer", TUNED, peers, "batch"),
    )
    answers = [
        (question, results.closest(ours, others, stage)) for question, ours, others, stage in questions
    ]
    rows = [[question, _cell(found[1], 2, "×"), found[0]] for question, found in answers if found]
    return table(["", "Ratio", "Against"], rows)


def _limit(results: Results) -> str:
    limit, runs = results.limit, results.entries[TUNED].runs.get("decode", [])
    if limit is None:
        return ""
    text = (
        "**The limit** is the best of the readings taken before each comparison. Memory gave "
        f"{limit.bandwidth / 1e9:.1f} GB/s and the multipliers {limit.multiply_rate / 1e9:.0f} GFLOP/s. "
        f"Counting the weights alone, that allows {limit.plain:.1f} tok/s in plain decoding and "
        f"{limit.prefill:.0f} in prefill."
    )
    if limit.draft_length and (rounds := sum(run.rounds for run in runs)):
        gained = sum(run.decode_tokens for run in runs) / rounds
        text += (
            f" At the measured {gained:.2f} tokens a round, with {limit.draft_length} passes of the draft in "
            f"each, it allows {limit.speculative(gained):.1f} tok/s."
        )
    return text


def _settings(results: Results) -> str:
    rows = []
    for name, entry in results.entries.items():
        best = set(entry.setting.split(", "))
        others = [
            f"{', '.join(part for part in label.split(', ') if part not in best) or 'chosen'}: {speed:.1f}"
            for label, speed in entry.sweep.items()
        ]
        setting = f"Not measured. {entry.failure}" if entry.failure else entry.setting
        rows.append([name, entry.version, setting, "; ".join(others)])
    return table(["", "Version", "Setting", "Sweep, in tok/s"], rows)


def section(results: Results) -> str:
    dates = ", ".join(sorted({comparison.date for comparison in results.comparisons.values()}))
    method = _FLOAT_METHOD
    if results.rounding:
        method = _ROUNDED_METHOD.format(form=ROUNDED_FORMS[results.rounding].upper())
    parts = (
        f"Measured on {dates} with `python -m benchmarks.peers`, on {results.hardware}. {results.config} "
        f"The run took {results.seconds / 60:.1f} minutes.",
        f"![Decode, prefill and batch speed of each engine](images/{_name(results)}.png)",
        _speeds(results),
        *([verdicts(findings(results))] if results.rounding else [_ratios(results), _limit(results)]),
        _settings(results),
        _STAGES.format(workload=results.workload, **vars(results.sizes)) + f"\n{method}",
    )
    return "\n\n".join(filter(None, parts))


def publish(results: Results, docs: Path) -> None:
    """Replaces what stands between the format's two marks. A page without them gets a section at its end."""
    page = docs / ("benchmarks-quantised.md" if results.rounding else "benchmarks.md")
    name = _name(results)
    start, end = f"<!-- {name}:start -->", f"<!-- {name}:end -->"
    text = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
    if start not in text and end not in text:
        title = f"Against llama.cpp in {results.rounding}" if results.rounding else "Against other engines"
        text += f"\n## {title}\n\n{start}\n{end}\n"
    before, _, rest = text.partition(start)
    if end not in rest:
        raise InputError(f"{page} must have {start} and then {end}, or neither.")
    write_atomically(page, f"{before}{start}\n{section(results)}\n{end}{rest.partition(end)[2]}")
    write_atomically(docs / "images" / f"{name}.png", _plot(results))


def _plot(results: Results) -> bytes:
    from matplotlib.figure import Figure as Canvas

    entries, titles = results.entries, _titles(results)
    canvas = Canvas(figsize=(11, 1.2 + 0.36 * len(entries)), layout="constrained")
    panels = canvas.subplots(1, len(titles), sharey=True)
    for axes, (stage, title) in zip(panels, titles.items(), strict=True):
        for row, (name, entry) in enumerate(entries.items()):
            if speed := results.speed(entry, stage):
                spread = [[max(0, speed.value - speed.low)], [max(0, speed.high - speed.value)]]
                colour = "#1f6feb" if name in (TUNED, PLAIN) else "#9aa4af"
                axes.barh(row, speed.value, xerr=spread, color=colour, error_kw={"elinewidth": 1})
                axes.text(speed.high, row, f"  {speed.value:.1f}", va="center", fontsize=9)
        axes.set(title=title, xlabel="tokens per second", xlim=(0, axes.get_xlim()[1] * 1.18))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(entries)), list(entries), parse_math=False)
    panels[0].set_ylim(len(entries) - 0.4, -0.6)
    image = io.BytesIO()
    canvas.savefig(image, format="png", dpi=110)
    return image.getvalue()
