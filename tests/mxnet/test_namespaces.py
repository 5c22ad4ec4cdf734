"""Tests that the modules of `rowsparse.mxnet` hold MXNet's names, and none of their own helpers."""

import importlib
import pickle
import pkgutil
from functools import partial
from types import ModuleType

import pytest

import rowsparse.mxnet as mx

PARTS = ("sparse", "contrib", "_internal")
PATHS = [
    *("autograd", "init", "initializer", "random", "test_utils", "nd.random", "ndarray.random"),
    *("nd", "ndarray", "sym", "symbol"),
    *(f"{family}.{part}" for family in ("nd", "ndarray", "sym", "symbol") for part in PARTS),
]
MODULES = [mx, *(importlib.import_module(f"rowsparse.mxnet.{path}") for path in PATHS)]


@pytest.mark.parametrize("module", MODULES, ids=["mx", *PATHS])
def test_nothing_leaks(module):
    for name, x in vars(module).items():
        if isinstance(x, ModuleType):
            assert x in MODULES, name
        elif not name.startswith("__") and x is not mx.autograd.is_recording:
            is_operator = isinstance(x, partial) and module is not mx
            assert is_operator or not name.startswith("_"), name
            homes = [m.__name__ for m in MODULES] + ["_operator"]  # as for `nd.add`
            assert is_operator or x.__module__ in homes, name
    for name in ("operator", "np", "partial", "Callable", "NoReturn", "not_covered", "_module"):
        with pytest.raises(AttributeError, match=r"not in rowsparse\.mxnet"):
            getattr(module, name)


def test_the_package_hides_its_files():
    for info in pkgutil.iter_modules(mx.__path__):
        importlib.import_module(f"rowsparse.mxnet.{info.name}")
        assert not hasattr(mx, info.name)
    assert pickle.loads(pickle.dumps(mx.init.Normal(2))).sigma == 2
