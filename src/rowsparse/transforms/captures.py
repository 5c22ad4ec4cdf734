"""Notices a change in the Python values that a traced function reads besides its arguments."""

import dataclasses
import functools
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from rowsparse.arrays.csr import TransposedCSR

_MOST_FOLLOWED = 4096  # items of a container, beyond which only their identity is watched
_MOST_BYTES = 1 << 16  # of an array whose contents are watched
_MOST_IN_TENSOR = 64  # values of a tensor whose contents are watched
_LIBRARIES = {"rowsparse", "numpy", "scipy", "torch", *sys.stdlib_module_names}
_TENSOR_CLASSES = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}
_MISSING = object()


def _is_from_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_implicit(name: str) -> bool:
    """Return whether a method can be called without its name being written."""
    return name in ("forward", "__call__", "__float__", "__index__", "__bool__", "__iter__") or (
        name.startswith("__get") and name != "__getstate__"
    )


def _is_small_tensor(x: Any) -> bool:
    """Return whether `x` is a plain dense tensor with a few values, without importing PyTorch."""
    if (type(x).__module__, type(x).__name__) not in _TENSOR_CLASSES:
        return False
    is_dense = str(x.layout) == "torch.strided" and not (x.is_nested or x.is_quantized)
    return is_dense and x.is_cpu and x.numel() <= _MOST_IN_TENSOR


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield the global names, attributes and strings that some code or its nested code mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _contents(cell: CellType) -> object:
    with suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents
    return _MISSING


class Captures:
    """The values that some functions can reach through closures, globals, attributes and items.

    It follows the functions that they call too. Of modules, classes and the objects of libraries,
    it follows only the special methods and the names that some code or string mentions.
    """

    def __init__(self, functions: Iterable[object] = ()):
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._namespaces: list[tuple[Any, set[str]]] = []  # each with the names already followed
        self._waiting = list(functions)
        while self._waiting:
            while self._waiting:
                if id(x := self._waiting.pop()) not in self._seen:
                    self._seen[id(x)] = x
                    self._follow(x)
            for namespace, done in self._namespaces:
                for name in (self._names & namespace.keys()) - done:
                    done.add(name)
                    self._watch(functools.partial(namespace.get, name, _MISSING))
        del self._seen, self._namespaces

    def have_changed(self) -> bool:
        """Return whether any of the values has been replaced by a different one."""
        for read, old in zip(self._reads, self._values):  # noqa: B905
            if (new := read()) is old:
                continue
            if type(new) is not type(old):
                return True
            if type(old) is tuple:  # as for a container's items
                if [*map(id, new)] != [*map(id, old)]:  # type: ignore[call-overload]
                    return True
            elif type(old) not in (int, float, str, bytes) or new != old:
                return True
        return False

    def _watch(self, read: Callable[[], object]) -> None:
        self._reads.append(read)
        self._values.append(value := read())
        self._waiting.append(value)

    def _follow(self, x: Any) -> None:
        """Watch what can be reached from `x` in one step."""
        if isinstance(x, FunctionType):
            self._follow_function(x)
        elif isinstance(x, MethodType):
            self._waiting += x.__func__, x.__self__
        elif isinstance(x, functools.partial):
            self._waiting += x.func, x.args, x.keywords
        elif isinstance(x, property):
            self._waiting.append(x.fget)
        elif isinstance(x, staticmethod | classmethod):
            self._waiting.append(x.__func__)
        elif isinstance(x, str):
            self._names.add(x)
        elif isinstance(x, TransposedCSR):  # It may turn into an ordinary matrix in place.
            self._watch(lambda: x._type.stype)
        elif isinstance(x, np.ndarray):
            if x.nbytes <= _MOST_BYTES:
                self._watch(x.tobytes)
        elif _is_small_tensor(x):
            self._watch(lambda: repr(x.tolist()))
        elif isinstance(x, dict | list | set | deque | tuple):
            if isinstance(x, dict):
                self._watch(lambda: (*x, *x.values()))
            elif not isinstance(x, tuple):
                self._watch(functools.partial(tuple, x))
            elif len(x) <= _MOST_FOLLOWED:
                self._waiting += x
            if not _is_from_library(type(x).__module__):
                self._follow_object(x)
        elif isinstance(x, ModuleType):
            if not _is_from_library(x.__name__):
                self._namespaces.append((vars(x), set()))
        elif isinstance(x, type):
            for base in x.__mro__:
                if not _is_from_library(base.__module__):
                    self._namespaces.append((vars(base), set()))
                    self._waiting += (v for name, v in vars(base).items() if _is_implicit(name))
        elif hasattr(type(x), "__slots__") or type(x).__dictoffset__:
            self._follow_object(x)

    def _follow_function(self, f: FunctionType) -> None:
        if _is_from_library(f.__globals__.get("__name__")):  # It may wrap a function of the user's.
            self._waiting += filter(callable, map(_contents, f.__closure__ or ()))
            return
        self._names.update(_names_in(f.__code__))
        self._waiting += f.__defaults__, f.__kwdefaults__
        for cell in f.__closure__ or ():
            self._watch(functools.partial(_contents, cell))
        for name in f.__globals__.keys() & _names_in(f.__code__):
            self._watch(functools.partial(f.__globals__.get, name, _MISSING))

    def _follow_object(self, x: object) -> None:
        self._waiting.append(kind := type(x))
        if kind.__dictoffset__:
            self._namespaces.append((vars(x), set()))
            if dataclasses.is_dataclass(x) or isinstance(x, Collection | SimpleNamespace):
                self._names.update(vars(x))  # which can be read without a mention
        for base in kind.__mro__:
            for slot in () if _is_from_library(base.__module__) else vars(base).values():
                if isinstance(slot, MemberDescriptorType):
                    self._watch(functools.partial(getattr, x, slot.__name__, _MISSING))
