output_dir: run
plugins: [lora: {}, quantize, tp: {size: 2}]
model:
  config:
    {model_type: llama, vocab_size: 7, hidden_size: 4, intermediate_size: 70, num_hidden_layers: 1,
     num_attention_heads: 2, num_key_value_heads: 1, initializer_range: 0.3}
dataset: {name: data.jsonl}
training:
  {seq_length: 5, global_batch_size: 3, total_steps: 2, learning_rate: 0.05, lr_schedule: constant,
   precision: fp64, device: cpu}
