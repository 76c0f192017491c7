"""Conversations as text, and the stretches of that text which the model learns.

The rule: the targets are what the model must write at inference, from the end of the generation
prompt through the token that stops it, and never the words of a user, a system prompt or a tool.

template.py renders, quirks.py finds out how a template behaves, marks.py locates each message's
words in the text, turns.py goes from there to the targets, and renderer.py does it for many.
"""
