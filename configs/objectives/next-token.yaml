# A fine-tune in which some examples count more than others. Each line of the data is like
#   {"prompt": "2 + 2 =", "completion": "4", "quality": 0.8}
output_dir: runs/weighted
objective: {next-token: {weights: quality, z_loss: 1e-4}}

plugins: [fsdp2]

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

dataset:
  name: rated.jsonl
  packing: whole

training:
  seq_length: 512
  global_batch_size: 8
  micro_batch_size: 1
  total_steps: 50
  learning_rate: 1e-4
