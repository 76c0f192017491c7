# DPO on pairs of answers. For a file of your own, add `dataset.name=pairs.jsonl`.
output_dir: runs/dpo
objective: {dpo: {beta: 0.1}}

plugins:
  - lora: {rank: 16, targets: all-linear}  # the frozen base is then the reference
  - ddp

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  name: trl-lib/ultrafeedback_binarized
  packing: whole
  overlong: drop

eval:
  holdout: 0.02
  max_samples: 64
  interval: 50

training:
  seq_length: 1024
  global_batch_size: 8
  micro_batch_size: 1
  total_steps: 200
  learning_rate: 2e-5
  warmup_steps: 10
