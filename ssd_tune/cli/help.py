"""Builds `--help` from the settings' types, defaults and docstrings. It avoids pydantic, a slow import."""

import ast
import dataclasses
import inspect
import shutil
import textwrap
from dataclasses import MISSING
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from ssd_tune.cli.commands import COMMANDS
from ssd_tune.settings.presets import preset_names
from ssd_tune.settings.schema import Duration, Setting, alternatives, section_of, settings_of

_PLACEHOLDERS = {bool: "true|false", int: "N", float: "X", str: "TEXT", Path: "PATH", Duration: "TIME"}
_INDENT = 34


def overview() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: ssd-tune COMMAND [KEY=VALUE ...]\n\n"
        "Tunes and runs Speculative Speculative Decoding.\n\n"
        f"commands:\n{commands}\n\n"
        "Start with: ssd-tune search model=smollm2-360m budget=2m out=run\n"
        "`ssd-tune COMMAND --help` lists a command's settings."
    )


def command_help(name: str, schema: Any, common: Any) -> str:
    required = [
        setting.name.upper() if setting.positional else f"{setting.name}={_placeholder(setting)}"
        for setting in settings_of(schema).values()
        if setting.positional or _is_required(setting)
    ]
    usage = " ".join(["usage: ssd-tune", name, *required, "[KEY=VALUE ...]"])
    return "\n".join([usage, "", f"{COMMANDS[name]}.", "", "settings:", *_rows(schema), *_rows(common)])


def _rows(schema: Any, prefix: str = "", from_preset: bool = False) -> list[str]:
    rows, docs = [], _docstrings(schema)
    for name, setting in settings_of(schema).items():
        section = section_of(setting.type)
        notes = [docs.get(setting.attribute, "")]
        if setting.group:
            notes.append(f"One of {', '.join(preset_names(name))}, or a YAML file.")
        if default := _default(setting):
            notes.append(f"(if not in the preset: {default})" if from_preset else f"(default: {default})")
        elif _is_required(setting) and not from_preset:
            notes.append("(required)")
        if setting.group or not section:
            rows.append(_row(f"{prefix}{name}={_placeholder(setting)}", " ".join(filter(None, notes))))
        if section:
            rows += _rows(section, f"{prefix}{name}.", from_preset or setting.group is not None)
    return rows


def _row(left: str, right: str) -> str:
    width = min(max(shutil.get_terminal_size((110, 24)).columns, 60), 120)
    lines = textwrap.wrap(right, width - _INDENT, break_on_hyphens=False)
    newline = "\n" + " " * _INDENT
    if len(left) + 4 > _INDENT:
        return newline.join([f"  {left}", *lines])
    return (f"  {left}".ljust(_INDENT) + newline.join(lines)).rstrip()


def _is_required(setting: Setting) -> bool:
    return setting.default is MISSING and not (setting.group and setting.group.default)


def _placeholder(setting: Setting) -> str:
    return "NAME" if setting.group else _spelling(setting.type)


def _spelling(kind: Any) -> str:
    options = [option for option in alternatives(kind) if option is not NoneType]
    if len(options) > 1:
        return "|".join(map(_spelling, options))
    origin, arguments = get_origin(options[0]), get_args(options[0])
    if origin is Literal:
        return "|".join(map(str, arguments))
    if origin in (tuple, list):
        return f"[{_spelling(arguments[0])},...]"
    return "{...}" if origin is dict else _PLACEHOLDERS.get(options[0], "VALUE")


def _default(setting: Setting) -> str:
    value: Any = setting.group.default if setting.group else setting.default
    if value in (MISSING, None, (), {}, ""):
        return ""
    if isinstance(value, bool):
        value = str(value).lower()
    elif Duration in alternatives(setting.type):
        value = f"{value / 60:g}m" if value and value % 60 == 0 else f"{value:g}s"
    elif isinstance(value, tuple):
        value = f"[{','.join(map(str, value))}]"
    return str(value)


def _docstrings(schema: Any) -> dict[str, str]:
    """Returns the string that follows each field. Python keeps it only in the source."""
    docs = {}
    owners: list[Any] = [owner for owner in reversed(schema.__mro__) if dataclasses.is_dataclass(owner)]
    for owner in owners:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = " ".join(text.split())
    return docs
