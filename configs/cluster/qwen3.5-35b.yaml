# The sizes of Qwen3.5-35B-A3B, a hybrid with 256 experts, on 64 GPUs.
#   lightron plan configs/cluster/qwen3.5-35b.yaml --ranks 64 --memory 80GiB
output_dir: runs/qwen3.5-35b

plugins:
  - recompute
  - ep: {size: 8}
  # Gathering and reducing in every micro-batch would keep the network busier than the GPUs.
  - fsdp2: {reshard_after_forward: false, reshard_after_backward: false}

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  config:
    model_type: qwen3_5_moe_text
    vocab_size: 248320
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512

dataset:
  name: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  streaming: true
  lanes: 64

training:
  seq_length: 4096
  global_batch_size: 1024
  micro_batch_size: 1
  total_steps: 20000
  learning_rate: 3e-4
  warmup_steps: 1000
