"""MXNet's interface to the sparse operators, used as `import rowsparse.mxnet as mx`.

The operators are in `mx.nd`, which runs them on arrays, and in `mx.sym`, which builds symbols from
them. Asking for a part of MXNet that is not covered raises an `AttributeError` that says so.
"""

from rowsparse.mxnet.arrays import cpu, current_context
from rowsparse.mxnet.namespaces import (
    autograd,
    init,
    initializer,
    nd,
    ndarray,
    random,
    seal,
    sym,
    symbol,
    test_utils,
)

__all__ = [
    "autograd",
    "cpu",
    "current_context",
    "init",
    "initializer",
    "nd",
    "ndarray",
    "random",
    "sym",
    "symbol",
    "test_utils",
]

seal(__name__)
