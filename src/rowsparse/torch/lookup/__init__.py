"""Reads rows from tables, and gives those reads sparse gradients.

A module describes its tables (`description.py`) and calls `router.look_up`. Under a compiler or a
tracer, that turns to `operator.py` or `by_pytorch.py`. Otherwise `plan.py` divides the tables into
parts (`parts.py`), `run.py` takes the batch through these stages, and `node.py` differentiates it:

    check (batch.py) -> ask other ranks (remote.py) -> find the keys' rows (keys.py)
    -> catch up, renormalize and pool (read.py, max_norm.py)

On the CPU, `native.py` does all that in one native call, unless a table needs a middle stage.
`published.py` reads served tables, and skips the stages that only training needs.
`indexed_weight.py` handles reads that use no module of ours, such as `weight[ids]`.
"""
