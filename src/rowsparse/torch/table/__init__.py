"""Holds what belongs to a table's parameter: its memory, its keys and its pending steps.

`store.py` ties these to the parameter. `memory.py` allocates rows, and `pieces.py` moves them.
`index.py` maps a dynamic table's keys to rows, and `saved_keys.py` saves that map. `share.py` marks
the parameters that hold one rank's rows of a sharded table.

An optimizer updates only the rows that a gradient stores. For the other rows the step is *pending*:
momentum and weight decay reach them when they are next read. `pending.py` keeps those steps.
"""
