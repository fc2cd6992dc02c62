"""Matplotlib figures as inline SVG, in one style."""

import io
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from ssd_tune.wording import duration, printable

INK, MUTED, RULE = "#1b2430", "#5b6675", "#dde2e8"
BLUE, ORANGE, GREEN, GREY, RED, PURPLE = "#1f66c1", "#d9822b", "#16875a", "#8f9aa8", "#c4302b", "#8257c5"
MODE_COLOURS = {"ar": GREY, "sd": ORANGE, "ssd": BLUE}
SERIES = [BLUE, ORANGE, GREEN, PURPLE, RED, GREY, "#1799a8", INK]

HALF_WIDTH, FULL_WIDTH = 5.0, 10.4
"""Inches. A half-width figure is also readable as the whole width of a phone."""

_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text: small, searchable, and in any script
    "text.parse_math": False,  # a name with $ in it is not a formula
    "font.size": 9.5,
    "text.color": INK,
    "axes.prop_cycle": cycler(color=SERIES),
    "axes.edgecolor": GREY,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "lines.markersize": 4.5,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 1.3,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1.0,
}
_style_lock = threading.Lock()  # matplotlib's settings are global
ElementTree.register_namespace("", "http://www.w3.org/2000/svg")
ElementTree.register_namespace("xlink", "http://www.w3.org/1999/xlink")


def label(text: str, limit: int = 44) -> str:
    """Returns text from outside as one printable line of a figure."""
    return printable(text, limit).replace("\n", " ")


def legend_above(axes: Axes, columns: int = 4) -> None:
    axes.figure.legend(loc="outside upper left", ncols=columns, borderaxespad=0.1)


def limit_line(axes: Axes, seconds: float, left: float) -> None:
    """Draws a limit across an axis of milliseconds, with its label from `left`."""
    axes.axhline(1e3 * seconds, color=RED, ls="--", lw=1.2)
    text = f"limit {duration(seconds)}"
    axes.annotate(text, (left, 1e3 * seconds), (4, 4), textcoords="offset points", color=RED)


def name_bars(axes: Axes, names: Sequence[str]) -> None:
    """Labels horizontal bars that lie at 0, 1, ..., with the first on top."""
    axes.set_yticks(range(len(names)), [label(name, 34) for name in names], color=INK)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(False, axis="y")


def height_for(bars: int) -> float:
    return 0.8 + 0.25 * max(bars, 2)


def draw(
    description: str, paint: Callable[[Axes], None], *, width: float = HALF_WIDTH, height: float = 2.9
) -> Markup:
    """Returns what `paint` draws as SVG. `description` is its text for screen readers, and salts its ids."""
    text = io.StringIO()
    with _style_lock, matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser draws the text
        matplotlib.rcdefaults()  # whatever the user's matplotlibrc says
        matplotlib.rcParams.update({**_STYLE, "svg.hashsalt": f"{description}{width}"})
        figure = Figure(figsize=(width, height), layout="constrained")
        paint(figure.add_subplot())
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    root = ElementTree.fromstring(text.getvalue())  # parsing proves that each label was escaped
    # The SVG gets no size, so that the page sets it.
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": description}
    for group in root.iterfind(".//{*}g"):
        group.attrib.pop("id", None)  # the same in every figure
    return Markup(ElementTree.tostring(root, encoding="unicode"))
