"""Gives classes and functions a module path that stays the same wherever their code moves.

A pickle names each class and function by its `__module__`, and so that is a stored format. A public
name has the module that users import it from. A private one that pickles contain has this module,
through which it is found again.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeVar

T = TypeVar("T")

# The module that defines each private name that is marked with `named_in_pickles`.
_DEFINED_IN = {
    "GpuArray": "rowsparse.backends.gpu.array",
    "Structure": "rowsparse.engine.tree",
    **dict.fromkeys(["Context", "wrap"], "rowsparse.mxnet.arrays"),
    "Call": "rowsparse.mxnet.graph",
    "operator_named": "rowsparse.mxnet.operators",
    "_Label": "rowsparse.mxnet.symbols",
    "blank_module": "rowsparse.torch.modules.conversion",
    "PlainCollection": "rowsparse.torch.modules.reverted",
    **dict.fromkeys(["Explanation", "Step"], "rowsparse.transforms.explanation"),
    "Signatures": "rowsparse.transforms.symbolic",
    **dict.fromkeys(["RowUpdate", "_UpdateKernel", "_new_rows"], "rowsparse.transforms.update"),
}


def exported_from(module: str) -> Callable[[T], T]:
    """Return a decorator for a class or function that `module` offers, and imports on first use."""

    def mark(x: T) -> T:
        x.__module__ = module
        return x

    return mark


named_in_pickles = exported_from(__name__)


def export(module: str, names: Iterable[str]) -> None:
    """Give our classes and functions among these `names` of `module` that path, and their name.

    Of several names for one of them, the first counts.
    """
    for name in reversed(list(names)):
        x = getattr(sys.modules[module], name)
        if isinstance(x, type | FunctionType) and x.__module__.startswith("rowsparse."):
            x.__module__, x.__qualname__ = module, name


def __getattr__(name: str) -> Any:
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINED_IN[name]), name)
