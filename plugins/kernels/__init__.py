"""The bundled kernel sets: faster forms of the operations that the core's blocks compute."""
