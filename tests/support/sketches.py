"""Models that exist only as dimensions, for tests that plan, bind, freeze or use random weights."""

import json
import struct
from functools import cache
from pathlib import Path

from ssd_runtime.spec import ModelSource
from ssd_tune.settings import ModelSettings, load_group

TINY_CONFIG = {
    **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float32"},
    **{"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 512},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
}


@cache
def preset_sources(name):
    """The target and any draft, with random weights."""
    model = load_group(ModelSettings, "model", name).for_planning()
    return model.target_source, *model.draft_sources[:1]


def sketch_checkpoint(folder, like, fill=0):
    """A folder with the config of a preset's model and a single small tensor, which gives it an identity."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(like.config_json)
    tensor = {"dtype": "BF16", "shape": [8, 8], "data_offsets": [0, 128]}
    header = json.dumps({"model.embed_tokens.weight": tensor}).encode()
    data = bytes(range(fill, fill + 128))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    return ModelSource(str(folder))
