# A 70B llama on 256 GPUs: tp within a machine, stages and shards across them.
#   lightron plan configs/cluster/llama-70b.yaml --ranks 256 --memory 80GiB
output_dir: runs/llama-70b

plugins:
  - compile
  - tp: {size: 8, sequence_parallel: true}
  - pp: {size: 4}
  # Gathering and reducing in every micro-batch would keep the network busier than the GPUs.
  - fsdp2: {reshard_after_forward: false, reshard_after_backward: false}

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000

dataset:
  name: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  streaming: true
  lanes: 64

training:
  seq_length: 4096
  global_batch_size: 256
  micro_batch_size: 1
  total_steps: 20000
  learning_rate: 1.5e-4
  warmup_steps: 1000
