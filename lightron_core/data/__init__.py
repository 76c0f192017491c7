"""From a source's records, through a form, to cached tokens, packed rows and their order."""
