"""The bundled formats of other programs' configs."""
