"""Picks the command, loads its settings, runs it, and turns what goes wrong into an exit status."""

import errno
import io
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ssd_kernels.system import is_full_disk
from ssd_runtime.errors import EngineError, InputError
from ssd_runtime.torchrun import set_nccl_defaults, share_job
from ssd_runtime.validation import did_you_mean
from ssd_tune.cli.commands import COMMANDS, TORCHRUN_COMMANDS
from ssd_tune.cli.help import command_help, overview
from ssd_tune.cli.terminal import Terminal
from ssd_tune.cli.workload_summary import showing_workload
from ssd_tune.settings import load_settings
from ssd_tune.settings.schema import settings_of

FAILED, BAD_INPUT, INTERRUPTED, BROKEN_PIPE = 1, 2, 130, 141
_HELP = ("--help", "-h")
_URL_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)")  # a message may quote a mistyped word
_BAD_PATH = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT, errno.EEXIST),
    *(errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP),
)


@dataclass(frozen=True)
class CommonSettings:
    json: bool = False
    """Print one JSON document on stdout."""
    config_dir: Path | None = None
    """The folder with your own presets. By default, the working directory."""


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale cannot
    try:
        status = _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except InputError as error:
        return _fail(str(error), BAD_INPUT)
    except EngineError as error:
        return _fail(str(error), FAILED)
    except MemoryError:
        return _fail("Out of memory. Close other programs, or use a smaller model or workload.", FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted.", INTERRUPTED)
    except BrokenPipeError:
        _discard_stdout()
        return BROKEN_PIPE
    except OSError as error:
        return _fail_on_file(error)


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] in _HELP:
        print(overview(), file=sys.stdout if words else sys.stderr)
        return 0 if words else BAD_INPUT
    name, *words = words
    if name == "--version":
        from importlib.metadata import version

        print("ssd-tune", version("ssd-tune"))
        return 0
    if name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}. {did_you_mean(name.lower(), COMMANDS)}")
    command = import_module(f"ssd_tune.cli.commands.{name}")
    if any(word in _HELP for word in words):
        print(command_help(name, command.Settings, CommonSettings))
        return 0
    if name == "selftest" and find_spec("pydantic") is None:
        from ssd_tune.selftest.__main__ import main as run_selftest  # it reads its few settings itself

        set_nccl_defaults()
        share_job()
        return run_selftest(words)
    shared = [word for word in words if word.lstrip("+").partition("=")[0] in settings_of(CommonSettings)]
    common = load_settings(CommonSettings, shared)
    settings = load_settings(command.Settings, [w for w in words if w not in shared], common.config_dir)
    typed = shlex.join(["ssd-tune", name, *words])
    terminal = Terminal(sys.stdout, sys.stderr, json=common.json, command=typed, config_dir=common.config_dir)
    # Whatever a library prints must not land among the results.
    with terminal.plain_warnings(), showing_workload(terminal), redirect_stdout(sys.stderr):
        if name in TORCHRUN_COMMANDS:
            set_nccl_defaults()
            share_job()
        status: int = command.run(settings, terminal)
    return status


def _fail_on_file(error: OSError) -> int:
    place = error.filename or "the output"
    if is_full_disk(error):
        _discard_stdout()
        return _fail(f"Cannot write {place}: {error.strerror}. Free some space, or write elsewhere.", FAILED)
    if error.errno in _BAD_PATH and error.filename:
        return _fail(f"Cannot use {place}: {error.strerror}. Check the path and its permissions.", BAD_INPUT)
    return _fail(str(error), FAILED)


def _fail(message: str, status: int) -> int:
    with suppress(OSError):
        print("error:", _URL_PASSWORD.sub(r"\1***", message), file=sys.stderr)
    return status


def _discard_stdout() -> None:
    """Redirects a stdout that takes no more, so that Python's last flush cannot change the exit status."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
