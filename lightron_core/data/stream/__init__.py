"""Data that is read and tokenised while training runs.

A source is cut into *shards* that can each be read alone (shards.py). A fixed number of *lanes*
share them out, and each turns its own into rows (lane.py). The source's rows come from the lanes in
turn (source.py). So the rows depend on no layout, and a lane's position is a few numbers.
"""
