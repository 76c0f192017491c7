output_dir: runs/grpo
objective: {policy-gradient: {kl_weight: 0.01}}

model:
  config:
    model_type: llama
    vocab_size: 10
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    bos_token_id: null
    eos_token_id: null

training:
  seq_length: 8
  micro_batch_size: 80
  total_steps: 40
  learning_rate: 3e-3
  lr_schedule: constant
  log_interval: 5
