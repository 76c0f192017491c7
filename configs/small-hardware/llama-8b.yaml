# QLoRA for an 8B llama on one card of 12 GB.
#   lightron plan configs/small-hardware/llama-8b.yaml --machine rtx4090 --memory 12GB
output_dir: runs/qlora-8b

plugins:
  - lora: {rank: 16, targets: all-linear}
  - quantize
  - recompute

model:  # for a real run, replace these keys with `name:` and the model's
  tokenizer: bytes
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
  name: chats.jsonl
  packing: whole

training:
  seq_length: 4096
  global_batch_size: 8
  micro_batch_size: 1
  epochs: 1
  learning_rate: 2e-4
