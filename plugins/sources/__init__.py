"""The bundled sources. auto.py chooses among them by a data set's name."""
