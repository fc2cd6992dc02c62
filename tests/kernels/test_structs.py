"""The structs that Python hands to C: a field that only one side has is refused before the op runs."""

import shutil

import pytest
import torch

from ssd_kernels.cpu import arguments, compiler, running
from ssd_kernels.errors import StructMismatch
from ssd_kernels.operands import BatchLayout, LayerCache
from ssd_kernels.profiling import check_ops
from ssd_kernels.tiles import AttentionShape, LinearShape
from support.cpu_backends import cpu_backend

LINEAR, HEADS = LinearShape(64, 64, "fp32"), AttentionShape(2, 1, 16)


@pytest.fixture
def edited_backend(tmp_path, monkeypatch):
    """Opens a back end from a copy of the C sources in which one struct has one more field."""

    def open_with_field(file, struct):
        sources = shutil.copytree(compiler._SOURCES, tmp_path / "c")
        text, end = (sources / file).read_text(), f"}} {struct};"
        assert text.count(end) == 1
        (sources / file).write_text(text.replace(end, f"    int added;\n{end}"))
        monkeypatch.setattr(compiler, "_SOURCES", sources)
        return cpu_backend("portable", cache_dir=tmp_path)

    compiler._source_digest.cache_clear()
    yield open_with_field
    compiler._source_digest.cache_clear()


def attend(backend, out):
    layout = BatchLayout(1, torch.zeros(1, dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32), 16)
    cache = LayerCache(torch.ones(1, 16, 16), torch.ones(1, 16, 16))
    backend.attention(HEADS, torch.ones(1, 32), layout, cache, out, backend.default_tile(HEADS, 1))


def test_a_field_added_to_a_nested_c_struct_is_refused(edited_backend):
    backend, out = edited_backend("layout.h", "BatchLayout"), torch.zeros(1, 32)
    with pytest.raises(StructMismatch, match=r"224 bytes for the struct of `attention`.* read 232"):
        attend(backend, out)
    assert not out.any()
    with pytest.raises(StructMismatch):
        backend.capture(lambda: attend(backend, out))


def test_a_field_added_to_the_linear_library_is_refused(edited_backend):
    backend = edited_backend("linear.c", "Linear")
    weight, tile = backend.pack(LINEAR, torch.ones(64, 64)), backend.default_tile(LINEAR, 1)
    with pytest.raises(StructMismatch, match="`linear`"):
        backend.linear(torch.ones(1, 64), weight, torch.zeros(1, 64), tile)


def test_a_sampling_setting_added_in_c_is_refused(edited_backend):
    with pytest.raises(StructMismatch, match="`settings`"):
        edited_backend("sampling.h", "Settings")


def test_a_sampling_setting_added_in_python_is_refused(monkeypatch):
    monkeypatch.setattr(running, "SETTINGS_WIDTH", running.SETTINGS_WIDTH + 1)
    with pytest.raises(StructMismatch, match="`settings`"):
        cpu_backend()


def test_a_field_added_in_python_is_refused(monkeypatch):
    cache_fields, out = arguments.cache_fields, torch.zeros(1, 32)
    monkeypatch.setattr(arguments, "cache_fields", lambda *operands: (*cache_fields(*operands), 0))
    with pytest.raises(StructMismatch, match=r"232 bytes for the struct of `attention`.* read 224"):
        attend(cpu_backend(), out)
    assert not out.any()


def test_the_order_of_a_tiles_parameters_means_nothing(monkeypatch):
    def backwards(method):
        return lambda *operands: dict(reversed(method(*operands).items()))

    backend = cpu_backend()
    monkeypatch.setattr(backend, "tile_choices", backwards(backend.tile_choices))
    monkeypatch.setattr(backend, "default_tile", backwards(backend.default_tile))
    assert all(check.ok for check in check_ops(backend, ["fp32"]))
