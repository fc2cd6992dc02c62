target: Qwen/Qwen2.5-72B-Instruct
draft: Qwen/Qwen2.5-0.5B-Instruct

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  Qwen/Qwen2.5-72B-Instruct:
    model_type: qwen2
    architectures: [Qwen2ForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 80
    hidden_size: 8192
    intermediate_size: 29568
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 152064
    max_position_embeddings: 32768
    tie_word_embeddings: false
    eos_token_id: 151645
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
  Qwen/Qwen2.5-0.5B-Instruct:
    model_type: qwen2
    architectures: [Qwen2ForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 24
    hidden_size: 896
    intermediate_size: 4864
    num_attention_heads: 14
    num_key_value_heads: 2
    head_dim: 64
    vocab_size: 151936
    max_position_embeddings: 32768
    tie_word_embeddings: true
    eos_token_id: 151645
    rms_norm_eps: 1.0e-6
    rope_theta: 1000000
