"""From names in a config to a model: its settings, tokenizer, modules and first weights."""
