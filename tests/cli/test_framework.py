"""The conventions that every command shares."""

import errno
import io
import logging
import os
import subprocess
import sys
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.table import Table
from rich.text import Text

from ssd_runtime import EngineError, InputError
from ssd_tune.cli.commands import COMMANDS
from ssd_tune.cli.terminal import Terminal
from ssd_tune.settings.schema import dotted_keys, section_of

ROOT = Path(__file__).resolve().parents[2]
SLOW = {"torch", "transformers", "triton", "optuna", "scipy", "matplotlib", "fastapi", "huggingface_hub"}


@pytest.fixture
def running(cli, monkeypatch):
    """Runs `body(terminal)` as a command."""

    @dataclass
    class Settings:
        pass

    def run(body, *words):
        module = SimpleNamespace(Settings=Settings, run=lambda _, terminal: body(terminal) or 0)
        monkeypatch.setitem(sys.modules, "ssd_tune.cli.commands.example", module)
        monkeypatch.setitem(COMMANDS, "example", "An example")
        return cli("example", *words)

    return run


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], text=True, timeout=120, **options)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_setting(cli, command):
    result = cli(command, "bad=1", "--help")
    keys = dotted_keys(import_module(f"ssd_tune.cli.commands.{command}").Settings)
    typed = [key for key, setting in keys.items() if setting.group or not section_of(setting.type)]
    assert (result.status, result.err) == (0, "")
    assert all(f"  {key}=" in result.out for key in [*typed, "json"])
    assert f"  {command} " in cli("--help").out


def test_help_and_argument_errors_import_nothing_slow():
    script = f"""
import sys
from ssd_tune.cli.main import COMMANDS, main
for command in COMMANDS:
    assert main([command, "--help"]) == 0 and main([command, "nonsense=1"]) == 2
assert main(["search", "model=smollm2", "budget=soon"]) == 2 and main(["search", "model=smol"]) == 2
sys.exit(", ".join({SLOW} & set(sys.modules)) or 0)
"""
    result = python("-c", script, capture_output=True)
    assert result.returncode == 0, result.stderr.splitlines()[-1]


def test_help_imports_no_library_for_settings():
    script = """
import sys
from ssd_tune.cli.main import COMMANDS, main
for command in COMMANDS:
    assert main([command, "--help"]) == 0
sys.exit(", ".join({"pydantic", "pydantic_core", "hydra", "yaml"} & set(sys.modules)) or 0)
"""
    result = python("-c", script, capture_output=True)
    assert result.returncode == 0, result.stderr.splitlines()[-1]


def test_the_selftest_command_needs_no_pydantic(tmp_path):
    hidden = ("hydra", "omegaconf", "optuna", "pydantic", "pydantic_core")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({hidden}))\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    words = "selftest", "device=cpu", "stages=search"
    result = python("-m", "ssd_tune", *words, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert "needs hydra, optuna, pydantic" in result.stdout


def test_help_shows_defaults_presets_and_descriptions(cli):
    text = " ".join(cli("help", "search").out.split())
    assert "(default: 10m)" in text and "One of chat, code, math, mixed" in text
    assert "workload.temperature=X The sampling temperature" in text
    assert "a row's own comes first. (if not in the preset: 128)" in text


def test_a_misspelt_command(cli):
    result = cli("serach")
    assert (result.status, result.out) == (2, "")
    assert "Did you mean 'search'" in result.err
    assert cli().status == 2


def test_an_error_does_not_echo_a_password(cli):
    result = cli("search", "--storage=postgresql://ana:hunter2@localhost/db")
    assert "postgresql://ana:***@localhost/db" in result.err and "hunter2" not in result.err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (InputError("Bad [b]."), 2, "error: Bad [b].\n"),
        (EngineError("Dead."), 1, "error: Dead.\n"),
        (KeyboardInterrupt(), 130, "Interrupted"),
        (MemoryError(), 1, "Out of memory"),
        (
            OSError(errno.ENOSPC, "No space left on device", "run/a"),
            1,
            "run/a: No space left on device. Free",
        ),
        (OSError(errno.EROFS, "Read-only file system", "run"), 2, "run: Read-only file system. Check"),
    ],
)
def test_a_failure_is_one_line_and_a_status(running, error, status, message):
    def fail(_):
        raise error

    result = running(fail)
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert message in result.err


def chatter(terminal):
    with terminal.progress("Working") as update:
        update("Half", 0.5)
        print("a library's chatter")
    table = Table("name")
    table.add_row("[bold]x[/bold] :smile:")
    terminal.show(Text("Done", style="green"), table, "long " * 60)
    terminal.document({"speed": float("nan"), "file": Path("é"), "limits": (1, 2)})


def test_json_is_one_document_and_nothing_else(running):
    result = running(chatter, "json=true")
    assert result.json == {"speed": None, "file": "é", "limits": [1, 2]}
    assert "Working" in result.err and "chatter" in result.err


def test_piped_output_is_plain(running, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    result = running(chatter)
    assert not {"\x1b", "\r"} & set(result.out + result.err)
    assert "[bold]x[/bold] :smile:" in result.out and "long " * 59 in result.out
    assert "Working" not in result.out and "speed" not in result.out


def test_a_styled_line_stays_one_line_when_piped(running):
    assert running(lambda terminal: terminal.show(Text("long " * 60, "red"))).out.count("\n") == 1


def test_a_terminal_gets_live_progress(monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    terminal = Terminal(io.StringIO(), screen := Screen())
    with terminal.progress("Working") as update:
        update("Best so far [sd]", 0.5)
    assert "\x1b[" in screen.getvalue() and "Best so far [sd]" in screen.getvalue()


def test_each_warning_is_shown_once_and_plainly(running):
    def warn_twice(_):
        warnings.simplefilter("always")
        for _ in range(2):
            warnings.warn("Slow kernels.", stacklevel=1)
            logging.getLogger("ssd_runtime.binding").warning("Not pinned on %s.", "macOS")

    assert running(warn_twice).err == "warning: Slow kernels.\nwarning: Not pinned on macOS.\n"


@pytest.mark.parametrize("words", [["--help"], ["plan", "model=llama3-8b", "hardware=1xh100"]])
def test_a_closed_pipe_ends_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    result = python("-m", "ssd_tune", *words, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk():
    with Path("/dev/full").open("w") as full:
        result = python("-m", "ssd_tune", "--help", stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left" in result.stderr


def test_our_kernels_folder_does_not_hide_the_package_that_transformers_needs():
    script = "import transformers, importlib.util; print(importlib.util.find_spec('kernels').origin)"
    origin = python("-c", script, cwd=ROOT, capture_output=True, check=True).stdout.strip()
    assert not Path(origin).is_relative_to(ROOT / "kernels")
