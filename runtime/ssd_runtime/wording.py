"""Words for counts, which messages, reports and the names of placements share."""


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun: "6,144 tokens"."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"
