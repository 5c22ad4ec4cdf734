"""Connects rowsparse to PyTorch's autograd.

`arguments.py`, `sparse_arrays.py` and `tracer.py` let the operators of `rs` take tensors, without a
copy and as nodes of autograd. `accumulation.py` sums the sparse gradients of those nodes and of
lookups into `.grad`, and `gradient_views.py` reads them back. Importing this package registers the
support for tensors with the engine.
"""

from rowsparse.engine import tensor_support
from rowsparse.torch import internals
from rowsparse.torch.autograd.arguments import TensorArguments, plain_result, plain_view
from rowsparse.torch.autograd.sparse_arrays import TENSOR_CLASSES

tensor_support.register(
    tensor_support.TensorSupport(
        TensorArguments, TENSOR_CLASSES, internals.compiler_is_on, plain_view, plain_result
    )
)
