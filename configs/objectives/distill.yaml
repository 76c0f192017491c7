# A small llama learns from SmolLM2-135M's probabilities, on the source of Python's own library.
output_dir: runs/distill
objective:
  distill: {teacher: HuggingFaceTB/SmolLM2-135M, temperature: 2, hard_weight: 0.1}

plugins: [ddp]

model:
  tokenizer: HuggingFaceTB/SmolLM2-135M  # the teacher's, for the same vocabulary
  config:
    model_type: llama
    hidden_size: 192
    intermediate_size: 512
    num_hidden_layers: 4
    num_attention_heads: 3
    tie_word_embeddings: true

dataset:
  name: builtin:python

training:
  seq_length: 256
  global_batch_size: 4
  total_steps: 500
  learning_rate: 2e-3
  warmup_steps: 20
