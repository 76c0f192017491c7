# A reward model from pairs of answers. For a file of your own, add `dataset.name=pairs.jsonl`.
output_dir: runs/reward-model
objective: {reward-model: {centring_weight: 0.01}}

plugins: [fsdp2]

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # it gets a new head

dataset:
  name: trl-lib/ultrafeedback_binarized
  packing: whole
  overlong: drop

training:
  seq_length: 1024
  global_batch_size: 8
  micro_batch_size: 1
  total_steps: 200
  learning_rate: 2e-5
  warmup_steps: 10
