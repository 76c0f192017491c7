"""The bundled reporters, and the command that compares what runs have reported."""
