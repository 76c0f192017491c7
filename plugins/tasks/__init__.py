"""The bundled tasks: rollouts to learn from, and those that an evaluation measures."""
