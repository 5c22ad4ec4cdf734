"""Row-sparse arrays and sparse gradients, whose cost follows the rows in use and not the table."""

from rowsparse import exports as _exports
from rowsparse import old_pickles as _old_pickles
from rowsparse import optim
from rowsparse.arrays.csr import CSRArray
from rowsparse.arrays.row_sparse import RowSparseArray
from rowsparse.arrays.types import ArrayType
from rowsparse.backends import use_backend
from rowsparse.backends.cpu.threads import get_num_threads, set_num_threads
from rowsparse.engine import tensor_support as _tensor_support
from rowsparse.engine.fallback import StorageFallbackWarning
from rowsparse.io.checkpoint import load, save
from rowsparse.io.published import load_tables
from rowsparse.ops.add_n import add_n
from rowsparse.ops.arg_extremes import argmax, argmin
from rowsparse.ops.arithmetic import add, divide, logaddexp, multiply, power, subtract
from rowsparse.ops.embedding import embedding, embedding_bag
from rowsparse.ops.extremes import max, min
from rowsparse.ops.joining import concatenate, stack
from rowsparse.ops.matmul import matmul
from rowsparse.ops.norms import clip_by_global_norm, global_norm, multi_sum_sq, norm
from rowsparse.ops.retain import retain
from rowsparse.ops.retrieval import top_k
from rowsparse.ops.scatter import scatter_elemwise_div, scatter_minus_scalar, scatter_plus_scalar
from rowsparse.ops.selection import (
    equal,
    greater,
    greater_equal,
    isfinite,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    where,
)
from rowsparse.ops.shape import expand_dims, ravel, reshape, squeeze, stop_gradient, transpose
from rowsparse.ops.softmax import log_softmax, logsumexp, softmax
from rowsparse.ops.storage import asarray, zeros
from rowsparse.ops.sums import mean, square_sum, sum
from rowsparse.ops.unary import (
    abs,
    ceil,
    clip,
    cos,
    exp,
    expm1,
    floor,
    identity,
    log,
    log1p,
    negative,
    relu,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    square,
    tanh,
    trunc,
)
from rowsparse.transforms.explanation import explain
from rowsparse.transforms.fusion import fuse
from rowsparse.transforms.gradients import grad, value_and_grad, vjp
from rowsparse.transforms.update import row_update

__version__ = "0.4.0"

__all__ = [
    "ArrayType",
    "CSRArray",
    "RowSparseArray",
    "StorageFallbackWarning",
    "abs",
    "add",
    "add_n",
    "argmax",
    "argmin",
    "asarray",
    "ceil",
    "clip",
    "clip_by_global_norm",
    "concatenate",
    "cos",
    "divide",
    "embedding",
    "embedding_bag",
    "equal",
    "exp",
    "expand_dims",
    "explain",
    "expm1",
    "floor",
    "fuse",
    "get_num_threads",
    "global_norm",
    "grad",
    "greater",
    "greater_equal",
    "identity",
    "isfinite",
    "less",
    "less_equal",
    "load",
    "load_tables",
    "log",
    "log1p",
    "log_softmax",
    "logaddexp",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multi_sum_sq",
    "multiply",
    "negative",
    "norm",
    "not_equal",
    "optim",
    "power",
    "ravel",
    "relu",
    "reshape",
    "retain",
    "row_update",
    "save",
    "scatter_elemwise_div",
    "scatter_minus_scalar",
    "scatter_plus_scalar",
    "set_num_threads",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "square_sum",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "sum",
    "tanh",
    "top_k",
    "transpose",
    "trunc",
    "use_backend",
    "value_and_grad",
    "vjp",
    "where",
    "zeros",
]


def _load_tensor_support() -> None:
    import rowsparse.torch.autograd  # noqa: F401


_tensor_support.set_loader(_load_tensor_support)
_exports.export(__name__, __all__)
_old_pickles.install()
