"""Which pages a buffer gets."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ssd_kernels.tiles import AttentionShape
from ssd_runtime.models.kv_cache import KVCache
from support.cpu_backends import cpu_backend


def flags_of_mapping(tensor):
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL
    )
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= tensor.data_ptr() < int(end, 16))
    return flags.split()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages here")
def test_weights_ask_for_huge_pages_and_the_kv_cache_refuses_them():
    backend = cpu_backend()
    shapes = SimpleNamespace(layers=2, attention=AttentionShape(heads=4, kv_heads=4, head_dim=64))
    keys = KVCache(backend, shapes, slots=8192).layers[1].keys
    assert keys.shape == (4, 8192, 64) and not keys.any()
    assert "nh" in flags_of_mapping(keys)
    assert "hg" in flags_of_mapping(backend.zeros((2048, 2048), torch.bfloat16))
