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

MAX_BYTES = MIB
MAX_DEPTH = 32
MAX_VALUES = 20_000
_PASTED_SPACES = re.compile(r"(?:^|(?<=:)|(?<=-))[ \xa0]+", re.MULTILINE)  # web pages give no-break ones
_EXPONENT_FORM = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}")


class _Loader(yaml.SafeLoader):
    """Unlike YAML 1.1, keeps dates and 1:30 as text, and reads 1e-05 as the number that it is in JSON."""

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


def read_yaml(path: Path) -> Yaml:
    """Reads a file that holds a mapping. A file with only comments holds an empty mapping."""
    text = read_text(path, MAX_BYTES)
    if not text.strip():
        raise InputError(f"{path} is empty. Give it lines of the form `key: value`.")
    parsed = parse_yaml(_PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text), str(path))
    if not isinstance(parsed.content, dict | None):
        raise InputError(f"{path}, line 1: expected lines of the form `key: value`.")
    return Yaml(parsed.content or {}, parsed.lines)


def parse_yaml(text: str, source: str) -> Yaml:
    try:
        loader = _Loader(textwrap.dedent(text))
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
