"""The bundled commands. Each imports what it needs within `run`, so that --help answers at once."""
