# GRPO: SmolLM2-135M-Instruct learns to answer a sum rightly, and in a few words.
output_dir: runs/sums

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  name: configs/rl/sums.jsonl  # each line is like {"prompt": "What is 7 + 31?", "answer": 38}

rollouts:
  reward: exact-answer  # 1 if the answer's last number is the right one
  group_size: 8
  max_new_tokens: 16

eval:
  holdout: 0.2
  interval: 10

training:
  seq_length: 64
  global_batch_size: 4  # prompts
  micro_batch_size: 16
  total_steps: 60
  learning_rate: 1e-5
  lr_schedule: linear
  warmup_steps: 3
