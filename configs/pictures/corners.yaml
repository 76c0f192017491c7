# SmolVLM-256M-Instruct learns to say in which corner a shape is. corners.py draws the data.
output_dir: runs/corners

plugins:
  - lora: {rank: 8, targets: [model.layers.*.self_attn], full: [connector]}  # the tower stays

model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:  # one small tile a picture, which takes 16 placeholders
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}

dataset:
  name: runs/corners-data/train.jsonl
  packing: whole

training:
  seq_length: 512
  global_batch_size: 1  # a row holds 8 or 9 conversations
  total_steps: 60
  learning_rate: 1e-3
  warmup_steps: 5
  parameter_groups:
    - {match: connector, learning_rate: 1e-4}
