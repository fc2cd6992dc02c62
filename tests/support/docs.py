"""Finds the code blocks, links and headings of the README and docs/."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK_MARK = "Not run by the tests"
PAGE_MARKS = (
    "The commands on this page are not run by the tests",
    "The tests do not run the commands on this page",
)


@dataclass(frozen=True)
class Block:
    place: str
    heading: str
    language: str
    code: str
    is_marked: bool
    output: str
    """The `text` block right after it, if there is one."""


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _visible(token):
    """Returns the text that a reader sees, so without HTML comments."""
    parts = (each.content or " " * (each.type == "softbreak") for each in token.children or ())
    return "".join(part for part in parts if not part.startswith("<!--"))


def blocks(page):
    """Yields each block. An indented one counts as `sh`."""
    tokens, heading = _tokens(page), ""
    all_marked = any(mark in _visible(token) for token in tokens for mark in PAGE_MARKS)
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            heading = tokens[at + 1].content
        if token.type in ("fence", "code_block"):
            next_text = "".join(map(_visible, tokens[at + 1 : at + 3]))
            is_marked = all_marked or next_text.startswith(BLOCK_MARK)
            output = "".join(each.content for each in tokens[at + 1 : at + 2] if each.info == "text")
            place = f"{page.name}:{token.map[0] + 1}"
            yield Block(place, heading, token.info or "sh", token.content, is_marked, output)


def links(page):
    inline = (each for token in _tokens(page) for each in token.children or ())
    return [target for each in inline if (target := each.attrGet("href") or each.attrGet("src"))]


def anchors(page):
    """Returns the names that GitHub gives the headings."""
    tokens = _tokens(page)
    titles = (_visible(tokens[at + 1]) for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
