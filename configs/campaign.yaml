# A pretraining campaign in small: a growing batch, a long-context phase and a cooldown.
# docs/pretraining.md walks through it.
output_dir: runs/campaign

plugins:
  - fsdp2: {size: 2}

model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2

dataset:
  name: builtin:python  # or a folder, a hub data set, or s3://bucket/shards
  streaming: true

optimizer: muon

training:
  seq_length: 128
  global_batch_size: 8
  micro_batch_size: 8
  total_steps: 400
  learning_rate: 8e-3
  lr_schedule: wsd      # the rate holds, and falls in the last tenth of the steps
  decay_fraction: 0.1
  warmup_steps: 20
  skip_spikes: 5
  parameter_groups:
    - {match: embed_tokens, weight_decay: 0}
  device: cpu
  log_interval: 50

phases:
  - {start: 101, training: {global_batch_size: 16}}
  - {start: 301, training: {seq_length: 512, global_batch_size: 4, micro_batch_size: 2}}

checkpoint:
  interval: 50
  keep: 2
  keep_every: 2         # steps 100, 200 and so on stay, to branch from
