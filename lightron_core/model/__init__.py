"""Blocks and kernels, of which families make their decoders. They know no rank and no file."""
