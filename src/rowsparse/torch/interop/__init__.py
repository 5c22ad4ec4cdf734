"""Lets the operators take tensors, as views without a copy and as nodes of PyTorch's autograd."""

from rowsparse.engine import tensor_support
from rowsparse.torch import internals
from rowsparse.torch.interop.arguments import TensorArguments
from rowsparse.torch.interop.sparse import TENSOR_CLASSES

tensor_support.register(
    tensor_support.TensorSupport(TensorArguments, TENSOR_CLASSES, internals.compiler_is_on)
)
