target: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  HuggingFaceTB/SmolLM2-1.7B-Instruct:
    model_type: llama
    architectures: [LlamaForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 24
    hidden_size: 2048
    intermediate_size: 8192
    num_attention_heads: 32
    num_key_value_heads: 32
    head_dim: 64
    vocab_size: 49152
    max_position_embeddings: 8192
    tie_word_embeddings: true
    eos_token_id: 2
    rms_norm_eps: 1.0e-5
    rope_theta: 130000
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
