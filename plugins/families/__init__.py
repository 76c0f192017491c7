"""The bundled families. Each says how its decoder and its tensors differ from a llama's."""
