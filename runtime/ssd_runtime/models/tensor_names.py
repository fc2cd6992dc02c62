"""The names and shapes of the tensors that a model's checkpoint holds."""

from ssd_runtime.models.config import ModelConfig

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def layer_prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def tensor_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    layer: dict[str, tuple[int, ...]] = {}
    layer["input_layernorm.weight"] = layer["post_attention_layernorm.weight"] = (hidden,)
    for name, outputs, inputs, bias in (
        ("self_attn.q_proj", queries, hidden, config.qkv_bias),
        ("self_attn.k_proj", keys, hidden, config.qkv_bias),
        ("self_attn.v_proj", keys, hidden, config.qkv_bias),
        ("self_attn.o_proj", hidden, queries, config.output_bias),
        ("mlp.gate_proj", config.intermediate, hidden, config.mlp_bias),
        ("mlp.up_proj", config.intermediate, hidden, config.mlp_bias),
        ("mlp.down_proj", hidden, config.intermediate, config.mlp_bias),
    ):
        layer[f"{name}.weight"] = (outputs, inputs)
        if bias:
            layer[f"{name}.bias"] = (outputs,)
    if config.head_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (config.head_dim,)

    shapes = {EMBEDDING: (config.vocabulary, hidden), FINAL_NORM: (hidden,)}
    if not config.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for index in range(config.layers):
        shapes |= {layer_prefix(index) + name: shape for name, shape in layer.items()}
    return shapes
