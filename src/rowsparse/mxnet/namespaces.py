"""Builds the modules that `rowsparse.mxnet` offers, each of which holds only MXNet's names."""

import operator
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import NoReturn, TypeAlias

from rowsparse.exports import export
from rowsparse.mxnet import arrays, creation, initializers, recording, symbols, testing
from rowsparse.mxnet.operators import OPERATORS
from rowsparse.mxnet.overloads import function_of_two, not_covered

_PACKAGE = "rowsparse.mxnet"

_Function: TypeAlias = Callable[..., arrays.NDArray | list[arrays.NDArray] | symbols.Symbol | None]
_Member: TypeAlias = _Function | ModuleType


def _missing(owner: str, name: str) -> NoReturn:
    raise not_covered(owner, name)


def seal(package: str) -> None:
    """Leave only the names of its `__all__` in the package, and refuse others as not covered.

    Python makes every submodule an attribute, where it could be taken for a part of MXNet. The
    submodules can still be imported by their full names.
    """
    names = vars(sys.modules[package])
    export(package, names["__all__"])
    for name in [n for n in names if n not in names["__all__"] and not n.startswith("__")]:
        del names[name]
    names["__getattr__"] = partial(_missing, "mx")


def _module(*paths: str, **members: _Member) -> ModuleType:
    """Return a new module that holds `members` and can be imported under each of `paths`."""
    module = ModuleType(f"{_PACKAGE}.{paths[0]}")
    vars(module).update(members, __getattr__=partial(_missing, f"mx.{paths[0]}"))
    sys.modules.update({f"{_PACKAGE}.{path}": module for path in paths})
    export(module.__name__, members)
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


def _public_part(module: ModuleType, *paths: str) -> ModuleType:
    """Return a new module with the docstring of `module` and the names of its `__all__`."""
    part = _module(*paths, **{name: getattr(module, name) for name in module.__all__})
    part.__doc__ = module.__doc__
    return part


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
    **_members_of(symbols, "Group Symbol Variable"),
    **_OF_TWO,
    var=symbols.Variable,
)
autograd = _public_part(recording, "autograd")
init = initializer = _public_part(initializers, "initializer", "init")
test_utils = _public_part(testing, "test_utils")
