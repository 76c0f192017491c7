"""The bundled forms.

standard.py has those for single examples, and pairs.py the one for preferences. columns.py finds a
record's columns, examples.py makes an example of them, and encoding.py its tokens.
"""
