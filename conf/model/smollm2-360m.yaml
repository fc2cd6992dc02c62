target: HuggingFaceTB/SmolLM2-360M-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  HuggingFaceTB/SmolLM2-360M-Instruct:
    model_type: llama
    architectures: [LlamaForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 32
    hidden_size: 960
    intermediate_size: 2560
    num_attention_heads: 15
    num_key_value_heads: 5
    head_dim: 64
    vocab_size: 49152
    max_position_embeddings: 8192
    tie_word_embeddings: true
    eos_token_id: 2
    rms_norm_eps: 1.0e-5
    rope_theta: 100000
  HuggingFaceTB/SmolLM2-135M-Instruct:
    model_type: llama
    architectures: [LlamaForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 30
    hidden_size: 576
    intermediate_size: 1536
    num_attention_heads: 9
    num_key_value_heads: 3
    head_dim: 64
    vocab_size: 49152
    max_position_embeddings: 8192
    tie_word_embeddings: true
    eos_token_id: 2
    rms_norm_eps: 1.0e-5
    rope_theta: 100000
