# The sizes of DeepSeek-V3, 671B parameters, on 512 GPUs. Its stored bias balances the experts.
#   lightron plan configs/cluster/deepseek-v3.yaml --ranks 512 --memory 80GiB
output_dir: runs/deepseek-v3

plugins:
  - recompute
  - ep: {size: 8}  # within a machine
  - pp: {size: 8}
  - fsdp2

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  router_bias_rate: 0.001
  config:
    model_type: deepseek_v3
    vocab_size: 129280
    hidden_size: 7168
    intermediate_size: 18432
    num_hidden_layers: 61
    num_attention_heads: 128
    num_key_value_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    first_k_dense_replace: 3
    n_routed_experts: 256
    num_experts_per_tok: 8
    n_group: 8
    topk_group: 4
    moe_intermediate_size: 2048

dataset:
  name: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  streaming: true
  lanes: 64

training:
  seq_length: 4096
  global_batch_size: 15360
  micro_batch_size: 4  # the weights are too large to stay gathered, so each gather serves many rows
  total_steps: 20000
  learning_rate: 3e-4
  warmup_steps: 1000
