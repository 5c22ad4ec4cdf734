"""The state that a table's parameter owns, and the hook that hides its pending steps.

An optimizer updates only the rows that a gradient stores. For the other rows the step is *pending*:
momentum and weight decay reach them when they are next read. `state.py` keeps those steps on the
parameter, and `hook.py` applies them before any PyTorch function sees the values. Where
`aliases.py` finds a reader that would get around the hook, no step is left pending.
"""
