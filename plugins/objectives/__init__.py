"""The bundled objectives, one a module."""
