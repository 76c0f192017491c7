output_dir: run
model:
  config: {model_type: llama, hidden_size: 2, intermediate_size: 2, num_hidden_layers: 1, num_attention_heads: 1, tie_word_embeddings: true}
dataset: {name: data.jsonl, packing: none, chat_template: chat.jinja}
training: {seq_length: 64, global_batch_size: 2, total_steps: 1, lr_schedule: constant}
