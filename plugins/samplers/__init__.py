"""The bundled samplers: the model itself under its stack, and two kinds of server."""
