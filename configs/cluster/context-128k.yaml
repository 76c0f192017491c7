# An 8B llama with rows of 128k tokens on 64 GPUs: Ulysses within a machine, a ring across.
#   lightron plan configs/cluster/context-128k.yaml --ranks 64 --memory 80GiB
output_dir: runs/context-128k

plugins:
  - cp-ulysses: {size: 8}
  - cp-ring: {size: 4}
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
    max_position_embeddings: 131072
    rope_theta: 8000000

dataset:
  name: emozilla/pg19  # whole books: attention stays within a document, so documents must be long

training:
  seq_length: 131072
  global_batch_size: 4
  micro_batch_size: 1
  total_steps: 4000
  learning_rate: 3e-5
  warmup_steps: 200
