output_dir: run
plugins:
- lora
- quantize
- tp:
    size: 2
mesh_order: null
model:
  name: null
  revision: null
  weights: null
  config:
    model_type: llama
    vocab_size: 7
    hidden_size: 4
    intermediate_size: 70
    num_hidden_layers: 1
    num_attention_heads: 2
    num_key_value_heads: 1
    initializer_range: 0.3
  family: null
  frozen: []
  tower: auto
  processor: {}
  new_tokens: []
  tokenizer: null
  router_bias_rate: 0.0
  trust_remote_code: false
dataset:
  name: data.jsonl
  source: null
  form: null
  subset: null
  split: null
  revision: null
  max_samples: null
  columns: {}
  ignored_columns: []
  text_unit: auto
  encoding: null
  image_folder: null
  fetch_images: false
  token_dtype: null
  separator_id: null
  mixture: []
  packing: concat
  shuffle: true
  overlong: truncate
  cross_document: false
  chat_template: true
  chat_template_kwargs: {}
  num_workers: 1
  streaming: false
  lanes: 16
objective: next-token
optimizer: adamw
rollouts: null
kernels: null
eval: null
training:
  seq_length: 5
  global_batch_size: 3
  micro_batch_size: 2
  total_steps: 2
  total_tokens: null
  epochs: null
  learning_rate: 0.05
  lr_schedule: constant
  warmup_steps: 0
  warmup_fraction: null
  final_lr_ratio: 0.0
  decay_fraction: 0.2
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  parameter_groups: []
  skip_spikes: null
  max_grad_norm: 1.0
  precision: fp64
  share_prompts: true
  auto_plugins:
  - compile
  device: cpu
  seed: 42
  log_interval: 10
  hang_timeout: 600.0
  max_skipped_steps: 3
phases: []
checkpoint:
  enabled: true
  interval: 500
  keep: 3
  keep_every: null
  keep_best: false
  background: true
  writers: null
logging:
  reporters: []
  default_reporters:
  - console
  - curve
  wandb: null
  tensorboard: false
  sample: null
