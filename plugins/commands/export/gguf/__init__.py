"""GGUF, the format of llama.cpp and Ollama.

architecture.py and architectures.py say what llama.cpp calls a model's settings and tensors, and
vocabulary.py its tokenizer's. modelfile.py describes it to Ollama, and writing.py writes the files.
"""
