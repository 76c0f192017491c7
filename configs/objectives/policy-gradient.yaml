# Learn from answers that were sampled and scored beforehand. Each line of the data is like
#   {"prompt": "2 + 2 =", "completion": "4", "advantage": 0.8}
# To sample while training, see configs/rl/sums.yaml.
output_dir: runs/policy-gradient
objective: {policy-gradient: {clip: 0.2, kl_weight: 0.02}}

plugins:
  - lora: {rank: 16, targets: all-linear}
  - ddp

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  name: rollouts.jsonl
  packing: whole

training:
  seq_length: 512
  global_batch_size: 8
  micro_batch_size: 1
  total_steps: 50
  learning_rate: 1e-5
