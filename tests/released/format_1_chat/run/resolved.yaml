output_dir: run
plugins: []
mesh_order: null
model:
  name: null
  weights: null
  config:
    model_type: llama
    hidden_size: 2
    intermediate_size: 2
    num_hidden_layers: 1
    num_attention_heads: 1
    tie_word_embeddings: true
  tokenizer: null
  router_bias_rate: 0.0
  trust_remote_code: false
dataset:
  name: data.jsonl
  subset: null
  split: null
  revision: null
  max_samples: null
  columns: {}
  text_unit: auto
  encoding: null
  mixture: []
  packing: none
  shuffle: true
  overlong: truncate
  cross_document: false
  chat_template: chat.jinja
  num_workers: 1
eval: null
training:
  seq_length: 64
  global_batch_size: 2
  micro_batch_size: 2
  total_steps: 1
  learning_rate: 0.0003
  lr_schedule: constant
  warmup_steps: 0
  final_lr_ratio: 0.0
  decay_fraction: 0.2
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  max_grad_norm: 1.0
  precision: auto
  device: auto
  seed: 42
  log_interval: 10
  hang_timeout: 600.0
  max_skipped_steps: 3
checkpoint:
  enabled: true
  interval: 500
  keep: 3
  background: true
  writers: null
logging:
  wandb: null
  tensorboard: false
  sample: null
