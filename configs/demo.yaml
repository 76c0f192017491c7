# `make demo`: a small llama learns Python from the standard library's own source, byte by byte.
output_dir: runs/demo

plugins:
  - shm               # collectives through shared memory
  - fsdp2: {size: 2}  # two ranks, each with half of the rows and half of every weight

model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 3
    num_attention_heads: 4
    num_key_value_heads: 2

dataset:
  name: builtin:python

training:
  seq_length: 128
  global_batch_size: 16
  micro_batch_size: 8
  total_steps: 500
  learning_rate: 1e-3
  lr_schedule: wsd
  warmup_steps: 20
  device: cpu
  log_interval: 100

logging:
  sample: "    def __init__(self"
