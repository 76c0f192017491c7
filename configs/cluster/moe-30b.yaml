# A mixture of 128 experts with 30B parameters, 3B of them active, on 64 GPUs.
#   lightron plan configs/cluster/moe-30b.yaml --ranks 64 --memory 80GiB
output_dir: runs/moe-30b

plugins:
  - compile
  - recompute: {mode: selective}
  - ep: {size: 8}
  # Gathering and reducing in every micro-batch would keep the network busier than the GPUs.
  - fsdp2: {reshard_after_forward: false, reshard_after_backward: false}

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true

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
