"""Reads one YAML file, and remembers the line of each key for later messages."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ssd_runtime.errors import InputError
from ssd_runtime.files.text import MIB, read_text
from ssd_tune.settings.schema import Typed

MAX_BYTES = MIB
MAX_DEPTH = 32
MAX_VALUES = 20_000
_PASTED_SPACES = re.compile(r"(?:^|(?<=:)|(?<=-))[ \xa0]+", re.MULTILINE)  # web pages give no-break ones
_DIGITS = re.compile(r"[-+]?\d+")
_EXPONENT_FORM = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}")


class _Loader(yaml.SafeLoader):
    """Builds JSON's types only. Unlike YAML 1.1, keeps dates and 1:30 as text, and reads 1e-05 and 010 as
    the decimal numbers that they look like.
    """

    def __init__(self, text: str, as_typed: bool) -> None:
        super().__init__(text)
        self._as_typed = as_typed

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith((":binary", ":set", ":timestamp", ":omap", ":pairs")):
            problem = f"no setting takes a !!{node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
        value = super().construct_object(node, deep)
        if not isinstance(value, int | float) or (type(value) is int and str(value) == node.value):
            return value
        if self._as_typed:
            return Typed(node.value)
        return int(node.value) if type(value) is int and _DIGITS.fullmatch(node.value) else value

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and _EXPONENT_FORM.fullmatch(value):
            return "tag:yaml.org,2002:float"
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        if tag.endswith((":timestamp", ":value")) or (tag.endswith((":int", ":float")) and ":" in value):
            return self.DEFAULT_SCALAR_TAG
        return tag


@dataclass(frozen=True)
class Yaml:
    content: Any
    lines: dict[str, int]  # by dotted key


def read_yaml(path: Path, *, as_typed: bool = False) -> Yaml:
    """Reads a file that holds a mapping. A file with only comments holds an empty mapping."""
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. Give it lines of the form `key: value`.")
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    parsed = parse_yaml(text, str(path), as_typed=as_typed)
    if not isinstance(parsed.content, dict | None):
        raise InputError(f"{path}, line 1: expected lines of the form `key: value`.")
    return Yaml(parsed.content or {}, parsed.lines)


def parse_yaml(text: str, source: str, *, as_typed: bool = False) -> Yaml:
    """Parses YAML. `as_typed` leaves 1.10, 010, no and the like as `Typed`, for a setting's type to read."""
    try:
        loader = _Loader(textwrap.dedent(text), as_typed)
        root = loader.get_single_node()
        if root is None:
            return Yaml(None, {})
        lines = {}
        for count, (key, line) in enumerate(_walk(root, "", root.start_mark.line + 1, 0, source)):
            if count > MAX_VALUES:
                raise InputError(f"{source} expands to more than the limit of {MAX_VALUES:,} values.")
            lines[key] = line
        return Yaml(loader.construct_document(root), lines)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = mark.line + 1 if mark else 1
        at_tab = mark and mark.buffer and mark.buffer[mark.pointer] == "\t"
        remedy = "Indent with spaces, not tabs." if at_tab else "Correct the YAML."
        raise InputError(f"{source}, line {line}: {error.problem}. {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}, line {line}: YAML allows no control characters. Remove it.") from None
    except RecursionError:
        raise InputError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except InputError:
        raise
    except (ValueError, KeyError, AttributeError) as error:  # PyYAML's own, for `!!int x` and its like
        raise InputError(f"{source}: a value does not fit its YAML type ({error}). Correct it.") from None


def _walk(node: yaml.Node, key: str, line: int, depth: int, source: str) -> Iterator[tuple[str, int]]:
    """Yields every value's key and line. Aliases are followed, so the limits hold for what they expand to."""
    if depth > MAX_DEPTH:
        raise InputError(f"{source}, line {line}: nested deeper than the limit of {MAX_DEPTH} levels.")
    yield key, line
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(item, f"{key}[{index}]", item.start_mark.line + 1, depth + 1, source)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for name, item in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                raise InputError(f"{source}, line {line}: a key must be a plain word. Correct the YAML.")
            if name.value in seen:
                raise InputError(f"{source}, line {line}: {name.value!r} is given twice. Keep one.")
            seen.add(name.value)
            yield from _walk(item, f"{key}.{name.value}" if key else name.value, line, depth + 1, source)
