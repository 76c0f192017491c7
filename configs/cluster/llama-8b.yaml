# An 8B llama on one machine of 8 GPUs.
#   lightron plan configs/cluster/llama-8b.yaml --ranks 8 --memory 80GiB
output_dir: runs/llama-8b

plugins:
  - compile
  - fsdp2

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # name your own; the vocabulary has room for a larger one
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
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
  global_batch_size: 128
  micro_batch_size: 1
  total_steps: 20000
  learning_rate: 3e-4
  warmup_steps: 1000
