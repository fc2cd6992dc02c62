"""Models that exist only as dimensions, for tests that plan, bind or freeze but never decode."""

import json
import struct
from functools import cache
from pathlib import Path

from ssd_runtime.spec import ModelSource
from ssd_tune.settings import ModelSettings, load_group


@cache
def preset_sources(name):
    """The target and the draft, with random weights."""
    model = load_group(ModelSettings, "model", name).for_planning()
    return model.target_source, model.draft_sources[0]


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
