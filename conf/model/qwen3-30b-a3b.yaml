target: Qwen/Qwen3-30B-A3B
draft: Qwen/Qwen3-0.6B

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  Qwen/Qwen3-30B-A3B:
    model_type: qwen3_moe
    architectures: [Qwen3MoeForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 48
    hidden_size: 2048
    intermediate_size: 6144
    moe_intermediate_size: 768
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: false
    eos_token_id: 151645
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
  Qwen/Qwen3-0.6B:
    model_type: qwen3
    architectures: [Qwen3ForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 28
    hidden_size: 1024
    intermediate_size: 3072
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 151936
    max_position_embeddings: 40960
    tie_word_embeddings: true
    eos_token_id: 151645
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
