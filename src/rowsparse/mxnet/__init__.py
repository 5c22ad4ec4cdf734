"""MXNet's spellings of the sparse operators: `import rowsparse.mxnet as mx`."""

import operator
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from rowsparse.mxnet import arrays, autograd, creation, symbols, test_utils
from rowsparse.mxnet.arrays import Context
from rowsparse.mxnet.operators import OPERATORS
from rowsparse.mxnet.overloads import not_covered

__all__ = ["autograd", "cpu", "nd", "ndarray", "random", "sym", "symbol", "test_utils"]


def cpu(device_id: int = 0) -> Context:
    return Context(device_id)


def _module(*paths: str, **members: Any) -> Any:
    """A namespace that can be imported under each of `paths`."""
    module = ModuleType(f"{__name__}.{paths[0]}")

    def missing(name: str) -> Any:
        raise not_covered(f"mx.{paths[0]}", name)

    vars(module).update(members, __getattr__=missing)
    sys.modules.update({f"{__name__}.{path}": module for path in paths})
    return module


def _family(call: Callable[..., Any], paths: tuple[str, str], sparse: Any, **members: Any) -> Any:
    """MXNet files an operator by the prefix of its name."""
    functions = {name: partial(call, op) for name, op in OPERATORS.items()}

    def named(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): f for k, f in functions.items() if k.startswith(prefix)}

    plain = {name: f for name, f in functions.items() if not name.startswith("_")}
    for part, contents in {
        "sparse": {**plain, **named("_sparse_"), **sparse},
        "contrib": named("_contrib_"),
        "_internal": {name: f for name, f in functions.items() if name not in plain},
    }.items():
        members[part] = _module(*(f"{path}.{part}" for path in paths), **contents)
    return _module(*paths, **plain, **members)


def _from(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_INFIX = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}

random = _module("random", "nd.random", "ndarray.random", **_from(creation, "seed uniform"))
nd = ndarray = _family(
    arrays.invoke,
    ("nd", "ndarray"),
    {
        **_INFIX,
        **_from(arrays, "BaseSparseNDArray CSRNDArray RowSparseNDArray"),
        **_from(creation, "array csr_matrix row_sparse_array"),
        **dict.fromkeys(("zeros", "empty"), creation.sparse_zeros),
    },
    **_from(creation, "array load ones save waitall zeros"),
    **_INFIX,
    empty=creation.zeros,
    NDArray=arrays.NDArray,
    random=random,
)
sym = symbol = _family(
    symbols.compose,
    ("sym", "symbol"),
    {},
    **_from(symbols, "Symbol Variable"),
    var=symbols.Variable,
)


def __getattr__(name: str) -> Any:
    raise not_covered("mx", name)
