"""Compiling on first use: the cache, and what happens where it cannot work."""

import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ssd_kernels.cpu import compiler, create, runnable_tiles
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics
from ssd_kernels.processor import supported_sets
from ssd_kernels.profiling import check_ops
from ssd_kernels.registry import open_backend


@pytest.fixture(autouse=True)
def _no_named_compiler(monkeypatch):
    monkeypatch.delenv("CC", raising=False)


def wrapper(path, script):
    """A compiler that runs `script`, and then the real one."""
    real = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))))
    path.write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}"\n{script}\nexec {real} "$@"\n')
    path.chmod(0o755)
    return path


def load(cache_dir, *flags):
    return compiler.load_library(["streaming.c"], flags, cache_dir)


def libraries(cache_dir):
    return sorted((cache_dir / "kernels").iterdir())


def test_a_library_is_compiled_once_for_each_set_of_flags(tmp_path, monkeypatch):
    with ThreadPoolExecutor(3) as racers:
        assert all(library.read_only for library in racers.map(load, [tmp_path] * 3))
    assert len(libraries(tmp_path)) == 1
    load(tmp_path, "-DOTHER")
    assert len(libraries(tmp_path)) == 2
    monkeypatch.setattr(compiler, "compile_library", lambda *_: pytest.fail("compiled again"))
    assert load(tmp_path).read_only


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:4096] + bytes(4096) + whole[8192:],
    ],
    ids=["empty", "cut", "zeroed"],
)
def test_a_damaged_library_is_replaced(tmp_path, damage):
    load(tmp_path / "good")
    (good,) = libraries(tmp_path / "good")
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / good.name).write_bytes(damage(good.read_bytes()))
    assert load(tmp_path).read_only
    assert [path.read_bytes() for path in libraries(tmp_path)] == [good.read_bytes()]


def test_cc_is_used_with_its_arguments_even_on_a_warm_cache(tmp_path, monkeypatch):
    load(tmp_path)
    named = wrapper(tmp_path / "my cc", f'echo "$1" >> {tmp_path}/calls')
    monkeypatch.setenv("CC", f"'{named}' -DMINE")
    assert load(tmp_path).read_only and load(tmp_path).read_only
    assert (tmp_path / "calls").read_text() == "-DMINE\n"


@pytest.mark.parametrize("named", ["no-such-cc", "'unclosed"])
def test_a_cc_that_is_no_program_is_named(tmp_path, monkeypatch, named):
    monkeypatch.setenv("CC", named)
    with pytest.raises(BackendUnavailable, match=f"CC=.{named}. names no program"):
        load(tmp_path)


def test_a_warm_cache_needs_no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(wrapper(tmp_path / "builder", "")))
    load(tmp_path)
    (tmp_path / "builder").unlink()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert load(tmp_path).read_only
    monkeypatch.delenv("CC")
    assert load(tmp_path).read_only


def test_a_newer_gcc_is_used_where_cc_fails(tmp_path, monkeypatch):
    wrapper(tmp_path / "cc", "exit 1")
    wrapper(tmp_path / "gcc", "")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert load(tmp_path).read_only


def test_a_stop_signal_does_not_fail_the_compiler(tmp_path, monkeypatch):
    real, script = shutil.which("cc") or shutil.which("gcc"), tmp_path / "signalled.py"
    script.write_text(
        f"import os, sys; os.kill(os.getpid(), 15); os.execv({real!r}, [{real!r}, *sys.argv[1:]])"
    )
    monkeypatch.setenv("CC", shlex.join([sys.executable, str(script)]))
    assert load(tmp_path).read_only


@pytest.mark.skipif(len(supported_sets()) < 2, reason="this processor has one instruction set")
def test_an_old_compiler_steps_down_one_instruction_set(tmp_path, monkeypatch, caplog):
    best, second, *_ = supported_sets().values()
    refusal = f'case "$*" in *{best.flags[-1]}*) echo "error: unrecognized option" >&2; exit 1; esac'
    monkeypatch.setenv("CC", str(wrapper(tmp_path / "old", refusal)))
    assert create(Numerics("cpu"), cache_dir=tmp_path).instructions == second
    assert f"use {second.name} in place of {best.name}" in caplog.text and "unrecognized" in caplog.text
    fits = {1: {"rows": 1, "panels": 2}}
    table = {"small": fits, "large": {1: {"rows": second.block_limit, "panels": 2}}}
    assert runnable_tiles(table, tmp_path) == {"small": fits}


@pytest.mark.skipif(sys.platform != "linux", reason="gcc is clang on macOS")
def test_the_kernels_are_right_without_the_builtin_that_gcc_8_lacks(tmp_path, monkeypatch, system_program):
    older = "-U__GNUC__ -D__GNUC__=8 -D__builtin_convertvector=absent"
    monkeypatch.setenv("CC", f"{system_program('gcc')} {older}")
    backend = create(Numerics("cpu", "bf16", "bf16"), cache_dir=tmp_path, instructions="portable")
    assert [check for check in check_ops(backend, ["int8"]) if not check.ok] == []


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, so that not even root can make a folder in it")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert load(tmp_path / "home").read_only
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_full_disk_leaves_no_half_written_library(tmp_path, monkeypatch):
    def fill_disk(source, folder):
        shutil.copyfile(__file__, f"{folder}/{source.name}")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shutil, "copy", fill_disk)
    assert load(tmp_path).read_only
    assert libraries(tmp_path) == []


def test_nowhere_to_build_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(BackendUnavailable, match="TMPDIR"):
        load(tmp_path)


def test_no_compiler_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=r"need a C compiler.*Install gcc or clang"):
        open_backend(Numerics("cpu"), cache_dir=tmp_path)


def test_a_failing_compiler_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "cc").write_text("#!/bin/sh\necho 'fatal error: math.h: No such file' >&2\nexit 1\n")
    (tmp_path / "cc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendUnavailable, match=r"math\.h: No such file.*Install"):
        open_backend(Numerics("cpu"), cache_dir=tmp_path)


def test_another_device_or_instruction_set_is_refused():
    with pytest.raises(BackendUnavailable, match="cannot run on cuda:0"):
        open_backend(Numerics("cpu"), "cuda:0")
    with pytest.raises(BackendUnavailable, match=r"does not run sve.*portable"):
        create(Numerics("cpu"), instructions="sve")
