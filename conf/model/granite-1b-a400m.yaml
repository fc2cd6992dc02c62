# It has no draft. Lookup is searched, and model.draft=self adds its own weights, rounded.
target: ibm-granite/granite-3.1-1b-a400m-instruct

# Under config.json's names, so that planning and weights=random download nothing.
dimensions:
  ibm-granite/granite-3.1-1b-a400m-instruct:
    model_type: granitemoe
    architectures: [GraniteMoeForCausalLM]
    torch_dtype: bfloat16
    num_hidden_layers: 24
    hidden_size: 1024
    intermediate_size: 512
    num_local_experts: 32
    num_experts_per_tok: 8
    num_attention_heads: 16
    num_key_value_heads: 8
    vocab_size: 49155
    max_position_embeddings: 131072
    tie_word_embeddings: true
    eos_token_id: 0
    rms_norm_eps: 1.0e-6
    rope_theta: 1500000
    attention_multiplier: 0.015625
    embedding_multiplier: 12
    residual_multiplier: 0.22
    logits_scaling: 6
