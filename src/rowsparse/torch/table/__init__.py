"""The parts that hold a table's rows.

`store.py` has all that a table's parameter owns, `memory.py` allocates it, and `index.py` maps a
dynamic table's keys to rows.

An optimizer updates only the rows that a gradient stores. For the other rows the step is *pending*:
momentum and weight decay reach them when they are next read. `pending.py` keeps those steps.
"""
