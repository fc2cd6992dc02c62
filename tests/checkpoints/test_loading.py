import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from ssd_runtime import InputError
from ssd_runtime.checkpoint.loading import load_weights
from ssd_runtime.checkpoint.shards import read_header
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.saved_forms import edit_json, edit_tensors, shard

REFERENCE = open_backend(Numerics("reference"))  # it keeps matrices as they are, so tests can read them
UP = "model.layers.1.mlp.up_proj.weight"
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def load(folder, rank=0, ranks=1, **fields):
    return load_weights(ModelSource(str(folder), **fields), REFERENCE, rank, ranks)


@pytest.mark.parametrize("weights", ["checkpoint", "random"])
@pytest.mark.parametrize(("ranks", "block_bytes"), [(2, 1), (4, 1000), (4, 2**24)])
def test_the_ranks_slices_make_up_the_whole(tmp_path, monkeypatch, ranks, block_bytes, weights):
    monkeypatch.setattr("ssd_runtime.checkpoint.tensors._BLOCK_BYTES", block_bytes)
    make_checkpoint(tmp_path, vocab_size=261, attention_bias=True, mlp_bias=True)
    whole = load(tmp_path, weights=weights)
    parts = [load(tmp_path, rank, ranks, weights=weights) for rank in range(ranks)]
    head = torch.cat([part.head.data for part in parts])
    assert torch.equal(head[:261], whole.head.data) and not head[261:].any() and len(head) > 261

    layer = whole.layers[1]
    for rank, part in enumerate(part.layers[1] for part in parts):
        for field in ("data", "bias"):
            q, k, v = getattr(layer.matrices["qkv"], field).split([64, 32, 32])
            kv_head = rank * 2 // ranks  # with four ranks, two hold each KV head
            expected = torch.cat([q.chunk(ranks)[rank], k.chunk(2)[kv_head], v.chunk(2)[kv_head]])
            assert torch.equal(getattr(part.matrices["qkv"], field), expected)
            halves = [half.chunk(ranks)[rank] for half in getattr(layer.matrices["gate_up"], field).chunk(2)]
            assert torch.equal(getattr(part.matrices["gate_up"], field), torch.cat(halves))
        for mine, full in (
            (part.matrices["output"], layer.matrices["output"]),
            (part.matrices["down"], layer.matrices["down"]),
        ):
            assert torch.equal(mine.data, full.data.chunk(ranks, dim=1)[rank])
            assert torch.equal(mine.bias, full.bias) if rank == 0 else mine.bias is None


def test_a_rank_reads_its_own_rows_with_one_read_for_each_tensor(tmp_path, monkeypatch):
    make_checkpoint(tmp_path, num_key_value_heads=4)
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: counts.append(preadv(*arguments)) or counts[-1])
    shapes = load(tmp_path, 1, 4).shapes
    others = sum(
        3 * each.inputs * (each.outputs - 1) for each in (shapes.layer["output"], shapes.layer["down"])
    )  # columns
    assert sum(counts) == shapes.weight_bytes + 2 * (5 * 64 + shapes.layers * others)  # and five norms
    assert len(counts) == 9 * shapes.layers + 3


def test_a_split_that_cannot_work_lists_those_that_can(tmp_path):
    with pytest.raises(InputError, match=r"over 3 ranks. Choose from: 1, 2, 4\."):
        load(make_checkpoint(tmp_path), 0, 3)


def test_tied_embeddings_are_held_once(tmp_path):
    weights = load(make_checkpoint(tmp_path, tie_word_embeddings=True))
    assert weights.head is weights.embedding
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    weights = load(tmp_path)
    assert weights.head is weights.embedding


def test_int8_is_within_half_a_step_of_the_checkpoint(tmp_path):
    exact, small = (
        load(make_checkpoint(tmp_path)).layers[0].matrices["down"],
        load(tmp_path, int8=True).layers[0].matrices["down"],
    )
    assert small.data.dtype == torch.int8
    assert (small.data - exact.data / small.scale).abs().max() <= 0.5


def test_random_weights_need_no_files(tmp_path):
    config = Path(make_checkpoint(tmp_path), "config.json").read_text()
    source = ModelSource("not a folder or an id", weights="random", config_json=config)
    weights = load_weights(source, REFERENCE)
    down = weights.layers[0].matrices["down"].data
    assert down.float().std() == pytest.approx(128**-0.5, rel=0.05)
    assert not torch.equal(down, weights.layers[1].matrices["down"].data)
    assert len(weights.head.data.unique(dim=0)) == 260
    assert load_weights(replace(source, int8=True), REFERENCE).head.data.dtype == torch.int8


def cut(path, size):
    os.truncate(path, size if size >= 0 else path.stat().st_size + size)


def change(name, how):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: how(tensors[UP])}))


def lose_a_shard(folder):
    shard(folder)
    (folder / "model-00002-of-00003.safetensors").unlink()


def point_outside(folder):
    shard(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={UP: "../other.safetensors"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_tensors(f, lambda t: t.pop(UP)), f"lacks the tensor {UP}"),
        (lambda f: edit_tensors(f, lambda t: t.pop("lm_head.weight")), "lacks the tensor lm_head.weight"),
        (change(UP, lambda up: up[:100]), rf"{UP} has the shape \[100, 64\].*implies \[128, 64\]"),
        (change(UP, lambda up: up.to(torch.int8)), f"stores {UP} as I8"),
        (change(UP, lambda up: up.to(torch.float8_e4m3fn)), f"stores {UP} as F8_E4M3"),
        (change(f"{UP}_scale", lambda up: up[0]), f"holds the tensor {UP}_scale"),
        (lambda f: cut(f / "model.safetensors", -1), r"model.safetensors is cut off: it has [\d,]+ bytes"),
        (lambda f: cut(f / "model.safetensors", 100), "model.safetensors is cut off inside its header"),
        (lambda f: cut(f / "model.safetensors", 0), "model.safetensors is cut off"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "git lfs pull"),
        (lambda f: (f / "model.safetensors").write_text("<!DOCTYPE html>"), "not a safetensors file"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "only pytorch_model.bin"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lose_a_shard, "lacks model-00002-of-00003.safetensors"),
        (point_outside, "no safetensors file beside it"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(tmp_path, damage, message):
    make_checkpoint(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


tensors = st.builds(
    lambda shape, dtype: torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype),
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64]),
)


@seeded
@given(st.dictionaries(st.text('ab.é"', min_size=1, max_size=4), tensors, max_size=4))
def test_headers_are_read_as_the_library_writes_them(tmp_path_factory, saved):
    path = tmp_path_factory.getbasetemp() / "written.safetensors"
    path.write_bytes(content := save(saved, {"format": "pt"}))
    header = read_header(path)
    assert header.keys() == saved.keys()
    for name, stored in header.items():
        assert stored.shape == saved[name].shape
        assert (
            list(content[stored.start :][: stored.size]) == saved[name].flatten().view(torch.uint8).tolist()
        )


@seeded
@given(
    st.sampled_from(["dtype", "shape", "data_offsets"]),
    st.recursive(st.none() | st.integers(-2, 40) | st.floats(0, 9) | st.just("F16"), st.lists, max_leaves=3),
)
def test_a_changed_header_is_refused_unless_the_library_reads_it_too(tmp_path_factory, key, value):
    first = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = json.dumps({"a": first | {key: value}, "b": first | {"data_offsets": [16, 32]}}).encode()
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(32))
    try:
        shape = read_header(path)["a"].shape
    except InputError as error:
        assert "changed.safetensors" in str(error)
    else:
        assert shape == load_file(path)["a"].shape


def test_torch_stays_on_the_loading_thread_and_keeps_its_threads_elsewhere(tmp_path, monkeypatch):
    backend, before, seen = open_backend(Numerics("cpu")), torch.get_num_threads(), set()
    pack = backend.pack

    def watched(*arguments):
        with ThreadPoolExecutor(1) as other:
            seen.add((torch.get_num_threads(), other.submit(torch.get_num_threads).result()))
        return pack(*arguments)

    monkeypatch.setattr(backend, "pack", watched)
    torch.set_num_threads(2)
    try:
        load_weights(ModelSource(make_checkpoint(tmp_path), quantize="int4"), backend)
        assert (seen, torch.get_num_threads()) == ({(1, 2)}, 2)
    finally:
        torch.set_num_threads(before)
