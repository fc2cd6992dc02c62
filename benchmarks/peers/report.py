"""The results of all precisions as one table and one picture in the benchmarks page."""

import io
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.comparisons import OURS, PLAIN, TUNED
from benchmarks.peers.results import Pair, Results
from benchmarks.peers.stages import Kind, Sizes
from benchmarks.tables import table_lines
from ssd_runtime import InputError
from ssd_runtime.files.atomic import write_atomically

START, END = "<!-- peers:start -->", "<!-- peers:end -->"
_COLUMNS: tuple[tuple[str, str, Kind], ...] = (
    ("Plain decode", PLAIN, "decode"),
    ("Tuned decode", TUNED, "decode"),
    ("Prefill of {prefill_tokens}", TUNED, "prefill"),
    ("Total at batch {batch}", TUNED, "batch"),
)
_METHOD = (
    "**Turns.** One peer at a time takes turns with us, round by round, and the engines that wait are "
    "stopped with SIGSTOP. Our speeds are those from the turns with the fastest peer. Brackets hold the "
    "lowest and the highest round. Every engine has its prefix cache off, and gets the same token ids "
    "but for plain decoding.",
    "**Decode** runs from the first token to the last, on {decode_rounds} prompts ({rounded_rounds} for a "
    "rounded target) and answers of up to {decode_tokens} tokens. Plain decoding is as fast on any text, so "
    "it reads and writes only {plain_tokens} tokens a round. vLLM and transformers are far behind, and get "
    "{brief_rounds} prompts and {brief_tokens} tokens. A peer's tuned decode is its best, with or without "
    "speculation.",
    "**Prefill** is {prefill_rounds} prompts, timed to the first token. **A batch** is {batch} prompts of up "
    "to {longest_batch_prompt} tokens sent together, with answers of up to {batch_tokens}. Its "
    "{batch_rounds} rounds include reading the prompts.",
)


@dataclass(frozen=True)
class Report:
    about: str
    """The models, the prompts and the machine, in words."""
    sizes: Sizes
    results: Sequence[Results]

    def section(self) -> str:
        dates = ", ".join(sorted({each.date for each in self.results}))
        entries = [entry for each in self.results for entry in each.entries]
        versions = "; ".join(dict.fromkeys(entry.version for entry in entries))
        shares: dict[str, float] = {}
        for entry in (each for each in entries if each.engine != OURS):
            shares[entry.engine] = min(entry.huge_pages, shares.get(entry.engine, 1))
        huge = ", ".join(f"{share:.0%} for {engine}" for engine, share in shares.items())
        notes = [
            *(each.format(**vars(self.sizes)) for each in _METHOD),
            f"**Huge pages** held at least this much of each peer's memory: {huge}.",
            f"**Versions**: {versions}.",
        ]
        bullets = [*map(_chosen, self.results), *(_wrapped(f"- {each}", "  ") for each in notes)]
        return "\n\n".join(
            [
                _wrapped(f"Measured on {dates}. {self.about}"),
                "\n".join(table_lines(["tok/s", *self._titles], self._rows())),
                "![Decode, prefill and batch speed of each engine](images/peers.png)",
                "\n".join(bullets),
            ]
        )

    def publish(self, docs: Path) -> None:
        """Replaces what stands between the two marks. A page without them gets them at its end."""
        page = docs / "benchmarks.md"
        text = page.read_text(encoding="utf-8") if page.exists() else "# Benchmarks\n"
        if START not in text and END not in text:
            text += f"\n{START}\n{END}\n"
        before, _, rest = text.partition(START)
        if END not in rest:
            raise InputError(f"{page} must have {START} and then {END}, or neither.")
        write_atomically(page, f"{before}{START}\n{self.section()}\n{END}{rest.partition(END)[2]}")
        write_atomically(docs / "images" / "peers.png", self._plot())

    @property
    def _titles(self) -> list[str]:
        return [title.format(**vars(self.sizes)) for title, _, _ in _COLUMNS]

    def _rows(self) -> Iterator[list[str]]:
        for results in self.results:
            for name, speeds in _speeds(results).items():
                yield [name, *(f"{each:.1f}" if each else "–" for each in speeds)]
            fastest = (results.against_peers(ours, kind)[:1] for _, ours, kind in _COLUMNS)
            yield ["**Over the fastest peer**", *(ratio_text(each[0]) if each else "–" for each in fastest)]

    def _plot(self) -> bytes:
        from matplotlib.figure import Figure

        groups = [speeds for speeds in map(_speeds, self.results) if speeds]
        rows = [(name, speeds, gap) for gap, group in enumerate(groups) for name, speeds in group.items()]
        places = [index + gap / 2 for index, (_, _, gap) in enumerate(rows)]
        colours = ["#1f6feb" if name.startswith(OURS) else "#9aa4af" for name, _, _ in rows]
        figure = Figure(figsize=(11, 1.2 + 0.34 * len(rows)), layout="constrained")
        panels = figure.subplots(1, len(_COLUMNS), sharey=True)
        for column, (axes, title) in enumerate(zip(panels, self._titles, strict=True)):
            speeds = [each[column] for _, each, _ in rows]
            labels = [f"{each:.1f}" if each else "" for each in speeds]
            axes.bar_label(axes.barh(places, speeds, color=colours), labels, padding=3, fontsize=9)
            axes.set(title=title, xlabel="tokens per second", xlim=(0, 1.25 * max([1, *speeds])))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_yticks(places, [name for name, _, _ in rows])
        panels[0].invert_yaxis()
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
        return image.getvalue()


def ratio_text(pair: Pair) -> str:
    each = pair.round_ratios
    return f"{pair.ratio:.2f}×" + (f" ({min(each):.2f}–{max(each):.2f})" if len(each) > 1 else "")


def _speeds(results: Results) -> dict[str, list[float]]:
    """Returns each engine's best speed in each column, or 0 where it was not timed."""
    speeds = {entry.engine: [0.0] * len(_COLUMNS) for entry in results.entries}
    for column, (_, ours, kind) in enumerate(_COLUMNS):
        for pair in reversed(results.against_peers(ours, kind)):
            speeds[OURS][column], speeds[pair.theirs.engine][column] = pair.speeds
    return {f"{engine}, {results.precision}": each for engine, each in speeds.items()}


def _chosen(results: Results) -> str:
    sentences = [f"**In {results.precision}**, ours is {results.config}."]
    own = [each for each in results.pairs(TUNED, "decode") if each.theirs.name == PLAIN]
    if longest := max(own, key=lambda each: len(each.rounds), default=None):
        sentences.append(f"It decodes at {ratio_text(longest)} its plain speed.")
    for pair in results.against_peers(TUNED, "decode")[:1]:
        sentences.append(f"The fastest peer in decoding is {pair.theirs.name}.")
        if pair.theirs.speculates:  # a plain one had other prompts
            same = sum(list(a.texts) == list(b.texts) for a, b in pair.rounds)
            sentences.append(f"Its text equals ours on {same} of {len(pair.rounds)} prompts.")
    sentences += [f"**Not measured**: {name}." for name in results.failures]
    lines = [_wrapped(" ".join(["-", *sentences]), "  ")]
    settings: dict[str, dict[str, str]] = {}
    for entry in results.entries:
        if entry.setting:
            settings.setdefault(entry.engine, {})[entry.name.partition(", ")[2]] = entry.setting
    for engine, chosen in settings.items():
        listed = "; ".join(f"{how}, `{setting}`" for how, setting in chosen.items())
        lines.append(_wrapped(f"  - {engine}: {listed}.", "    "))
    return "\n".join(lines)


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
