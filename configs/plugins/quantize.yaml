# QLoRA: adapters on a four-bit base. In real use, name a pretrained model.
output_dir: runs/quantize
plugins:
  - lora: {targets: all-linear}
  - quantize
  - fsdp2: {size: 2}
model:
  config:
    model_type: llama
    hidden_size: 96
    intermediate_size: 128
    num_hidden_layers: 4
    num_attention_heads: 6
    num_key_value_heads: 3
dataset:
  name: builtin:python
training:
  seq_length: 128
  global_batch_size: 8
  total_steps: 50
  learning_rate: 3e-3
