# Learn from answers that are each good or bad, without pairs. Each line of the data is like
#   {"prompt": "2 + 2 =", "completion": "4", "label": true}
output_dir: runs/kto
objective: {kto: {beta: 0.1}}

plugins:
  - lora: {rank: 16, targets: all-linear}  # the frozen base is then the reference
  - ddp

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  name: labelled.jsonl
  packing: whole

training:
  seq_length: 512
  global_batch_size: 8
  micro_batch_size: 1
  total_steps: 50
  learning_rate: 2e-5
