"""The speeds that a rounded target must reach, against llama.cpp in the same format."""

from benchmarks.findings import Finding
from benchmarks.peers.engines import PLAIN, TUNED
from benchmarks.peers.results import Results

_TUNED_LEAD = 1.3
_BANDWIDTH_SHARE = 0.8


def findings(results: Results) -> list[Finding]:
    """Returns a rounded target's verdicts. No ratio counts while a row of llama.cpp is missing."""
    llama = {name: entry for name, entry in results.entries.items() if name.startswith("llama.cpp")}
    whole = not any(entry.failure for entry in llama.values())

    def lead(what: str, ours: str, peers: list[str], stage: str, least: float) -> Finding:
        target, found = f"at least {least}×", results.closest(ours, peers, stage)
        if not (found and whole):
            return Finding(what, "not measured", target, met=False)
        peer, ratio = found
        return Finding(what, f"{ratio.text(2, '×')} {peer}", target, ratio.value >= least)

    every, plain = list(llama), [name for name in llama if "draft" not in name]
    share = results.bandwidth_share()
    return [
        lead("Tuned decode against llama.cpp's best", TUNED, every, "decode", _TUNED_LEAD),
        lead("Plain decoding", PLAIN, plain, "decode", 1),
        lead("Prefill, as tuned", TUNED, every, "prefill", 1),
        lead(f"Total at batch {results.sizes.batch}, as tuned", TUNED, every, "batch", 1),
        Finding(
            "One row's share of the bandwidth",
            f"{share.value:.0%} ({share.low:.0%}–{share.high:.0%})" if share else "not measured",
            f"at least {_BANDWIDTH_SHARE:.0%}",
            share is not None and share.value >= _BANDWIDTH_SHARE,
        ),
    ]
