"""Which stored tensors are used, and what a checkpoint that is no whole model is called."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ssd_kernels.numerics import Numerics
from ssd_kernels.registry import open_backend
from ssd_runtime import Engine, InputError
from ssd_runtime.checkpoint.loading import load_weights
from ssd_runtime.checkpoint.locate import fetch, identify, read_config
from ssd_runtime.models.tensor_names import EMBEDDING, HEAD
from ssd_runtime.spec import ModelSource
from support.checkpoints import make_checkpoint
from support.decoding import exactly
from support.saved_forms import edit_json, edit_tensors, shard

REFERENCE = open_backend(Numerics("reference"))
INDEX = "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"


def with_new_head_rows(folder, tied, rows):
    def change(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][rows] = 30 * tensors[HEAD][: rows.stop - rows.start]

    make_checkpoint(folder, vocab_size=10_000, tie_word_embeddings=True)
    edit_tensors(folder, change)
    edit_json(folder / "config.json", tie_word_embeddings=tied)
    return ModelSource(str(folder))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("row", [300, 9900])
def test_a_head_that_differs_in_one_row_is_used(tmp_path, ranks, row):
    source = with_new_head_rows(tmp_path, True, slice(row, row + 1))
    stored = load_file(tmp_path / "model.safetensors")
    parts = [load_weights(source, REFERENCE, rank, ranks) for rank in range(ranks)]
    assert torch.equal(torch.cat([part.head.data for part in parts]), stored[HEAD])
    assert torch.equal(torch.cat([part.embedding.data for part in parts]), stored[EMBEDDING])


def test_a_draft_uses_its_stored_head(tmp_path):
    target, draft = (
        with_new_head_rows(tmp_path / str(tied), tied, slice(300, 305)) for tied in (False, True)
    )
    with Engine.from_models(target, draft, mode="sd") as engine:
        (output,) = engine.generate([[10, 11]], exactly(12))
    assert set(output.token_ids) & set(range(300, 305))
    assert output.stats.accepted == output.stats.drafted > 0


def add_stale_copies(folder, name):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    for other in set(places.values()) - {places[name]}:
        held = {key: tensor.clone() for key, tensor in load_file(folder / other).items()}
        save_file(held | {name: torch.zeros(999, 64)}, folder / other)


@pytest.mark.parametrize("name", [HEAD, EMBEDDING, UP, "model.norm.weight"])
def test_the_index_chooses_between_copies(tmp_path, name):
    source = ModelSource(make_checkpoint(tmp_path))
    before = identify(source), read_config(source)
    shard(tmp_path)
    add_stale_copies(tmp_path, name)
    save_file({name: torch.zeros(3)}, tmp_path / "model-00001-of-00009.safetensors")  # of an earlier save
    assert (identify(source), read_config(source)) == before
    assert load_weights(source, REFERENCE).head.data.any()


def test_copies_that_the_index_does_not_list_are_refused(tmp_path):
    shard(make_checkpoint(tmp_path))
    add_stale_copies(tmp_path, UP)
    places = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    edit_json(tmp_path / INDEX, weight_map={name: file for name, file in places.items() if name != UP})
    with pytest.raises(InputError, match=f"each hold the tensor {UP}.*chooses none"):
        fetch(ModelSource(str(tmp_path)))


def test_files_that_are_ignored_are_named(tmp_path, caplog):
    shard(make_checkpoint(tmp_path))
    source = ModelSource(make_checkpoint(tmp_path, seed=1))
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA")
    head = load_weights(source, REFERENCE).head.data
    assert torch.equal(head, load_file(tmp_path / "model.safetensors")[HEAD])
    assert "shards are ignored" in caplog.text and "adapter beside the weights" in caplog.text


def renamed(old, new, added=()):
    def change(tensors):
        moved = {name.replace(old, new): tensors.pop(name) for name in list(tensors)}
        tensors.update(moved | {name: torch.zeros(2) for name in added})

    return lambda folder: edit_tensors(folder, change)


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def adapter(*removed):
    def change(folder):
        edit_json(folder / "adapter_config.json", peft_type="LORA")
        (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
        for name in removed:
            (folder / name).unlink()

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (configured(draft_vocab_size=32), "draft head"),
        (configured(architectures=["LlamaForCausalLMEagle3"]), "draft head"),
        (configured(architectures=None, model_type=None, medusa_num_heads=2), "draft head"),
        (configured(architectures=None, model_type="mlp_speculator"), "draft head"),
        (renamed("model.", "", ["fc.weight"]), "draft head.*fc.weight"),
        (renamed("model.layers.0", "midlayer"), "draft head.*midlayer"),
        (renamed("model.layers.0.mlp.up_proj", "0.0.linear"), "draft head"),
        (adapter(), "adapter such as LoRA"),
        (adapter("config.json"), "adapter such as LoRA"),
        (renamed("q_proj", "q_proj.base_layer"), "adapter such as LoRA"),
        (renamed("", "", ["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"]), "adapter such as"),
        (renamed("lm_head", "score"), "lacks the tensor lm_head.weight, and holds others, such as score"),
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(HEAD)), "tie_word_embeddings"),
        (configured(num_hidden_layers=3), "lacks the tensor model.layers.2.*config.json of these weights"),
    ],
)
def test_an_intact_file_of_another_kind_is_named_and_not_downloaded_again(tmp_path, change, cause):
    make_checkpoint(tmp_path)
    change(tmp_path)
    with pytest.raises(InputError, match=cause) as refusal:
        fetch(ModelSource(str(tmp_path)))
    assert "again" not in str(refusal.value)


def test_a_whole_model_that_carries_draft_heads_loads(tmp_path):
    make_checkpoint(tmp_path, medusa_num_heads=1)
    renamed("", "", ["medusa_head.0.0.linear.weight"])(tmp_path)
    assert fetch(ModelSource(str(tmp_path))) == tmp_path


def test_shards_without_their_index_are_named(tmp_path):
    shard(make_checkpoint(tmp_path))
    Path(tmp_path, INDEX).unlink()
    with pytest.raises(InputError, match=f"has shards such as .*but no {INDEX}"):
        fetch(ModelSource(str(tmp_path)))
