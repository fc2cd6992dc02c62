target: Qwen/Qwen3-32B
draft: Qwen/Qwen3-0.6B

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  Qwen/Qwen3-32B:
    model_type: qwen3
    architectures: [Qwen3ForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 64
    hidden_size: 5120
    intermediate_size: 25600
    num_attention_heads: 64
    num_key_value_heads: 8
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
