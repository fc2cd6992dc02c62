"""FP8 with a scale for each block, as Qwen publishes it."""

from ssd_runtime.models.config import ModelConfig
from ssd_runtime.models.fields import Fields
from ssd_runtime.models.readers.common import Chooser, block_size, pattern, refusal
from ssd_runtime.models.scheme import FLOATS, Expected, Scheme
from ssd_runtime.models.tensor_names import LAYERS


class BlockFp8(Scheme):
    SCALES = "weight_scale_inv"  # a factor, despite its name

    def tensors(self, rows: int, inputs: int) -> dict[str, Expected]:
        return {
            "weight": Expected(("F8_E4M3",), (rows, inputs)),
            self.SCALES: Expected(FLOATS, self.grid(rows, inputs)),
        }


def parse(fields: Fields, config: ModelConfig) -> Chooser:
    if not fields.has("weight_block_size"):
        raise refusal(fields, "fp8 that is not in blocks (no weight_block_size)")
    for key, known in (("fmt", "e4m3"), ("scale_fmt", "float")):
        if fields.text(key, known) != known:
            raise refusal(fields, f"fp8 with the {key} {fields.text(key)!r}")
    if fields.names("modules_to_convert"):
        raise refusal(fields, "a quantised embedding (modules_to_convert)")
    rows, inputs = block_size(fields, "weight_block_size")
    scheme = BlockFp8("fp8", "fp32", inputs, rows)
    key = "modules_to_not_convert" if fields.has("modules_to_not_convert") else "ignored_layers"
    # In transformers, an entry is the end of a name, or a pattern for its first whole words.
    ends = tuple(fields.names(key))
    either = "|".join(pattern(fields, key, entry).pattern for entry in ends) or "(?!)"
    starts = pattern(fields, key, rf"(?:{either})(?:$|(?=\.)|(?<=\.))")

    def choose(module: str) -> Scheme | None:
        skipped = module.endswith(ends) or starts.match(module)
        return scheme if module.startswith(LAYERS) and not skipped else None

    return choose
