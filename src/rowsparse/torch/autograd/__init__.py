"""Lets the operators take tensors, as views without a copy and as nodes of PyTorch's autograd."""

from rowsparse.engine import tensor_support
from rowsparse.torch import internals
from rowsparse.torch.autograd.arguments import TensorArguments
from rowsparse.torch.autograd.sparse_arrays import TENSOR_CLASSES

tensor_support.register(
    tensor_support.TensorSupport(TensorArguments, TENSOR_CLASSES, internals.compiler_is_on)
)
