"""Markdown output."""

from collections.abc import Iterable, Sequence

from ssd_tune.search.site import Setup


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def name_of(setup: Setup) -> str:
    where = setup.site.name if setup.strategy.lookahead else setup.site.placement_for({"ar"})
    return f"{setup.strategy.label} on {where}"
