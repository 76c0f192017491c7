"""The bundled optimizers, one a module."""
