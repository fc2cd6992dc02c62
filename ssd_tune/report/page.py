"""Fills a template. Every value is escaped, and the page may load nothing and run nothing."""

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ssd_runtime.hardware.machine import counted
from ssd_tune import wording

LONGEST_TEXT = 4000
_FILTERS = (
    wording.bandwidth,
    counted,
    wording.duration,
    wording.known,
    wording.memory,
    wording.moment,
    wording.multiply_rate,
    wording.number,
    wording.percent,
    wording.printable,
    wording.runs,
    wording.times,
    wording.whole,
)


def with_code(text: str) -> Markup:
    """Returns one of our own sentences as HTML, with the parts in `backticks` as code."""
    parts = wording.printable(text, LONGEST_TEXT).split("`")
    return Markup().join(Markup("<code>%s</code>") % part if n % 2 else part for n, part in enumerate(parts))


def _shown(value: object) -> object:
    plain_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value), LONGEST_TEXT) if plain_text else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("ssd_tune.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update({each.__name__: each for each in (*_FILTERS, with_code)})
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
