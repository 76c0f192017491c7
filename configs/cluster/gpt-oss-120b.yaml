# The sizes of gpt-oss-120b, on 64 GPUs.
#   lightron plan configs/cluster/gpt-oss-120b.yaml --ranks 64 --memory 80GiB
output_dir: runs/gpt-oss-120b

plugins:
  - recompute
  - ep: {size: 8}
  - fsdp2

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  config:
    model_type: gpt_oss
    vocab_size: 201088
    hidden_size: 2880
    intermediate_size: 2880
    num_hidden_layers: 36
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 64
    num_local_experts: 128
    num_experts_per_tok: 4
    sliding_window: 128

dataset:
  name: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  streaming: true
  lanes: 64

training:
  seq_length: 4096
  global_batch_size: 1024
  micro_batch_size: 8  # the weights are too large to stay gathered, so each gather serves many rows
  total_steps: 20000
  learning_rate: 3e-4
  warmup_steps: 1000
