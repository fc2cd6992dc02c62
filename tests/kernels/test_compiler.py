"""Compiling on first use: the cache, and what happens where it cannot work."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ssd_kernels.cpu import compiler, create
from ssd_kernels.errors import BackendUnavailable
from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend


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
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("compiled again"))
    assert load(tmp_path).read_only


def test_a_damaged_library_is_replaced(tmp_path):
    load(tmp_path / "good")
    damaged = tmp_path / "bad" / "kernels" / libraries(tmp_path / "good")[0].name
    damaged.parent.mkdir(parents=True)
    damaged.write_text("not a library")
    assert load(tmp_path / "bad").read_only
    assert damaged.stat().st_size > 1000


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
