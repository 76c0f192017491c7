# QLoRA for a 70B llama on two cards of 24 GB. Stages send each other little, which suits PCIe.
#   lightron plan configs/small-hardware/llama-70b.yaml --machine rtx4090 --ranks 2
output_dir: runs/qlora-70b

plugins:
  - lora: {rank: 8, targets: all-linear}
  - quantize
  - recompute
  - pp: {size: 2, split: [40, 40]}
  - offload

model:  # for a real run, replace these keys with `name:` and the model's
  tokenizer: bytes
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
  name: chats.jsonl
  packing: whole

training:
  seq_length: 2048
  global_batch_size: 16
  micro_batch_size: 1
  epochs: 1
  learning_rate: 1e-4
