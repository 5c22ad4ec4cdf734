"""PyTorch optimizers that take dense and sparse gradients together.

They have the arguments of their namesakes in `torch.optim`, with `lazy` and `seed` added. By
default the result is that of dense gradients. `lazy=True` leaves alone the rows that a sparse
gradient lacks, even where that changes the result. `foreach` and `fused` are accepted and change
nothing, since every update is one fused pass.
"""

from rowsparse import exports as _exports
from rowsparse.torch.optim.classes import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Lamb,
    Lars,
    RMSprop,
    RowwiseAdagrad,
    RowwiseAdam,
    SparseAdam,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lars",
    "RMSprop",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "SparseAdam",
]

_exports.export(__name__, __all__)
