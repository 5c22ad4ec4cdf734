"""The one path that every table module's lookup takes.

A module describes its tables (`description.py`) and calls `router.look_up`. Under a compiler or a
tracer, that turns to `operator.py` or `by_pytorch.py`. Otherwise `run.py` takes the batch through
these stages, and `node.py` has the backward pass:

    check (batch.py) -> ask other ranks (remote.py) -> find the keys' rows (keys.py)
    -> catch up and pool (read.py)

`bound.py` repeats a short lookup that has passed those stages with fewer calls. Served tables skip
the stages that only training needs, in `published.py`.
"""
