"""MXNet's interface to the sparse operators, used as `import rowsparse.mxnet as mx`.

The operators are in `mx.nd`, which runs them on arrays, and in `mx.sym`, which builds symbols from
them. Asking for a part of MXNet that is not covered raises an `AttributeError` that says so.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import NoReturn, TypeAlias

from rowsparse.exports import export as _export
from rowsparse.mxnet import arrays, autograd, creation, symbols, test_utils
from rowsparse.mxnet.arrays import Context, current_context
from rowsparse.mxnet.operators import OPERATORS
from rowsparse.mxnet.overloads import function_of_two, not_covered

__all__ = [
    "autograd",
    "cpu",
    "current_context",
    "nd",
    "ndarray",
    "random",
    "sym",
    "symbol",
    "test_utils",
]

_Function: TypeAlias = Callable[..., arrays.NDArray | symbols.Symbol | None]
_Member: TypeAlias = _Function | ModuleType


def cpu(device_id: int = 0) -> Context:
    """Return the CPU context, which is the only kind there is.

    Args:
        device_id: A number that the context shows. It has no effect on where arrays are kept.

    Returns:
        A context to pass as `ctx`, or to use in a `with` statement.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.cpu()
        cpu(0)
    """
    return Context(device_id)


def _module(*paths: str, **members: _Member) -> ModuleType:
    """Return a new module that holds `members` and can be imported under each of `paths`."""
    module = ModuleType(f"{__name__}.{paths[0]}")

    def missing(name: str) -> NoReturn:
        raise not_covered(f"mx.{paths[0]}", name)

    vars(module).update(members, __getattr__=missing)
    sys.modules.update({f"{__name__}.{path}": module for path in paths})
    _export(module.__name__, members)
    return module


def _operator_namespace(
    call: _Function, paths: tuple[str, str], sparse: Mapping[str, _Member], **members: _Member
) -> ModuleType:
    """Build `mx.nd` or `mx.sym`, in which each operator is `call` bound to its `OperatorSpec`.

    As in MXNet, the prefix of an operator's name decides whether it goes in the module itself or in
    its `sparse`, `contrib` or `_internal`. The hand-written functions and classes are in `members`,
    or in `sparse` for the submodule of that name.
    """
    functions = {name: partial(call, op) for name, op in OPERATORS.items()}

    def with_prefix(prefix: str) -> dict[str, _Function]:
        return {k.removeprefix(prefix): f for k, f in functions.items() if k.startswith(prefix)}

    plain = {name: f for name, f in functions.items() if not name.startswith("_")}
    submodules: dict[str, Mapping[str, _Member]] = {
        "sparse": {**plain, **with_prefix("_sparse_"), **sparse},
        "contrib": with_prefix("_contrib_"),
        "_internal": {name: f for name, f in functions.items() if name not in plain},
    }
    for part, contents in submodules.items():
        members[part] = _module(*(f"{path}.{part}" for path in paths), **contents)
    return _module(*paths, **plain, **members)


def _members_of(module: ModuleType, names: str) -> dict[str, _Member]:
    """Return the attributes of `module` that the space-separated `names` lists."""
    return {name: getattr(module, name) for name in names.split()}


_INFIX = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}

_REFLECTED = {
    **{name: name for name in ("maximum", "minimum", "hypot", "equal", "not_equal")},
    **{"greater": "lesser", "greater_equal": "lesser_equal", "power": "rpower", "mod": "rmod"},
    **{"lesser": "greater", "lesser_equal": "greater_equal"},
}
_OF_TWO = {name: function_of_two(name, reflected) for name, reflected in _REFLECTED.items()}
_OF_TWO |= {"modulo": _OF_TWO.pop("mod"), "pow": _OF_TWO["power"]}

random = _module(
    "random", "nd.random", "ndarray.random", **_members_of(creation, "normal seed uniform")
)
nd = ndarray = _operator_namespace(
    arrays.invoke,
    ("nd", "ndarray"),
    {
        **_INFIX,
        **_members_of(arrays, "BaseSparseNDArray CSRNDArray RowSparseNDArray"),
        **_members_of(creation, "array csr_matrix row_sparse_array"),
        **dict.fromkeys(("zeros", "empty"), creation.sparse_zeros),
    },
    **_members_of(creation, "array load ones save waitall zeros"),
    **_INFIX,
    **_OF_TWO,
    empty=creation.zeros,
    NDArray=arrays.NDArray,
    random=random,
)
sym = symbol = _operator_namespace(
    symbols.compose,
    ("sym", "symbol"),
    {},
    **_members_of(symbols, "Symbol Variable"),
    **_OF_TWO,
    var=symbols.Variable,
)
_export(__name__, __all__)
_export(autograd.__name__, autograd.__all__)


def __getattr__(name: str) -> NoReturn:
    raise not_covered("mx", name)
