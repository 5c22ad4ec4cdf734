"""Notices a change in the Python values that a traced function reads besides its arguments."""

import dataclasses
import functools
import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from rowsparse.arrays.base import Operand
from rowsparse.arrays.csr import TransposedCSR
from rowsparse.arrays.sparse import SparseArray
from rowsparse.engine.dispatch import converted_from_scipy, is_scipy

_MOST_FOLLOWED = 4096  # items of a container, beyond which only their identity is watched
_MOST_BYTES = 1 << 16  # of an array whose contents are watched, or copied as a constant
_MOST_IN_TENSOR = 64  # values of a tensor whose contents are watched
_LIBRARIES = {"rowsparse", "numpy", "scipy", "torch", *sys.stdlib_module_names}
_TENSOR_CLASSES = {("torch", "Tensor"), ("torch.nn.parameter", "Parameter")}
_SCIPY_PARTS = ("data", "indices", "indptr", "coords", "offsets")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
# Special methods that compute no result of a traced function, but tend to mention every attribute.
_NOT_COMPUTING = {
    *_CONSTRUCTORS,
    "__getstate__",
    "__setstate__",
    "__reduce__",
    "__repr__",
    "__str__",
}
_MISSING = object()


def as_it_is_now(x: np.ndarray | SparseArray) -> Operand:
    """Return a constant with a copy of its values if they are few, as they may be overwritten.

    A sparse array becomes another object in any case. It can get new parts as an `out`, and a lazy
    transpose can turn into an ordinary matrix.
    """
    if isinstance(x, np.ndarray):
        return x.copy("K") if x.nbytes <= _MOST_BYTES else x
    if isinstance(x, TransposedCSR):
        return TransposedCSR(as_it_is_now(x.source), x._owns_source)  # type: ignore[arg-type]
    data: Any = x._data
    return x._of(data.copy() if data.nbytes <= _MOST_BYTES else data, x._pattern, x._type)


def _parts(x: SparseArray) -> tuple[Any, Any]:
    """Return the values and the pattern that `x` holds, which for a transpose are its source's."""
    x = x.source if isinstance(x, TransposedCSR) else x
    return x._data, x._pattern


def state_of(x: Operand) -> Hashable:
    """Return a value that changes if an array gets new parts, or is small and is written to."""
    if isinstance(x, SparseArray):
        data, pattern = _parts(x)
        return id(data), id(pattern), state_of(data)
    return x.tobytes() if isinstance(x, np.ndarray) and x.nbytes <= _MOST_BYTES else None


class Conversion:
    """A SciPy matrix in a trace, which holds for as long as converting it gives the same parts."""

    def __init__(self, matrix: object):
        self.matrix = matrix

    @staticmethod
    def can_watch(x: Any) -> bool:
        """Return whether `x` needs this. The other formats are copies of arrays that they hold."""
        return is_scipy(x) and x.format in ("csr", "csc", "lil", "dok")

    def parts(self) -> tuple[Any, Any] | None:
        """Convert the matrix again, which for CSR and CSC only compares its pattern."""
        with suppress(ValueError):  # as for a transpose whose source has been pruned since
            return _parts(converted_from_scipy(self.matrix))
        return None


def _is_from_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_implicit(name: str) -> bool:
    """Return whether a method can be called without its name being written."""
    return name == "forward" or (name.startswith("__") and name not in _NOT_COMPUTING)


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
        self._large: list[np.ndarray] = []  # the arrays whose contents are not watched
        # Each with the names already followed. A function may import a module when it is called.
        self._namespaces: list[tuple[Any, set[str]]] = [(sys.modules, set())]
        self._classes: set[type] = set()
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
        del self._seen, self._namespaces, self._classes

    def misses_changes_to(self, arrays: Iterable[Any]) -> bool:
        """Return whether any of the arrays has values that can be reached but are not watched."""
        values = list(arrays)
        for x in filter(is_scipy, values[:]):
            values += () if Conversion.can_watch(x) else (x.data, *getattr(x, "coords", ()))
        dense = {id(x): x for x in values if isinstance(x, np.ndarray)}.values()
        return any(np.may_share_memory(x, large) for large in self._large for x in dense)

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
        elif isinstance(x, BuiltinMethodType):
            self._waiting.append(x.__self__)
        elif isinstance(x, functools.cached_property):
            self._waiting.append(x.func)
        elif isinstance(x, functools.partial):
            self._waiting += x.func, x.args, x.keywords
        elif isinstance(x, property):
            self._waiting.append(x.fget)
        elif isinstance(x, staticmethod | classmethod):
            self._waiting.append(x.__func__)
        elif isinstance(x, str):
            self._names.add(x)
        elif isinstance(x, SparseArray):  # A transpose may turn into an ordinary matrix in place.
            self._watch(lambda: x._type.stype)
            self._watch(functools.partial(_parts, x))
        elif isinstance(x, Conversion):
            self._watch(x.parts)
        elif is_scipy(x):
            self._watch(lambda: tuple([getattr(x, name, None) for name in _SCIPY_PARTS]))
        elif isinstance(x, np.ndarray):
            if x.nbytes <= _MOST_BYTES:
                self._watch(x.tobytes)
            else:
                self._large.append(x)
        elif _is_small_tensor(x):
            self._watch(lambda: repr(x.tolist()))
        elif isinstance(x, dict | MappingProxyType | list | set | deque | tuple):
            if isinstance(x, dict | MappingProxyType):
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
            self._follow_class(x)
            if not _is_from_library(x.__module__):
                self._waiting += (vars(c).get(name) for c in x.__mro__ for name in _CONSTRUCTORS)
        elif hasattr(type(x), "__slots__") or type(x).__dictoffset__:
            self._follow_object(x)

    def _follow_class(self, kind: type) -> None:
        """Watch what the instances of a class can reach through it."""
        for base in set(kind.__mro__) - self._classes:
            self._classes.add(base)
            if not _is_from_library(base.__module__):
                self._namespaces.append((vars(base), set()))
                special = [v for name, v in vars(base).items() if _is_implicit(name)]
                self._waiting += filter(callable, special)

    def _follow_function(self, f: FunctionType) -> None:
        self._namespaces.append((vars(f), set()))
        if _is_from_library(f.__globals__.get("__name__")):  # It may wrap a function of the user's.
            self._waiting += filter(callable, map(_contents, f.__closure__ or ()))
            self._waiting += getattr(f, "registry", {}).values()  # of `functools.singledispatch`
            return
        self._names.update(_names_in(f.__code__))
        self._waiting += f.__defaults__, f.__kwdefaults__
        for cell in f.__closure__ or ():
            self._watch(functools.partial(_contents, cell))
        for name in f.__globals__.keys() & _names_in(f.__code__):
            self._watch(functools.partial(f.__globals__.get, name, _MISSING))

    def _follow_object(self, x: object) -> None:
        self._follow_class(kind := type(x))
        if kind.__dictoffset__:
            self._namespaces.append((vars(x), set()))
            if type(groups := vars(x).get("param_groups")) is list:  # behind `optimizer.lr`
                self._namespaces += ((group, set()) for group in groups if type(group) is dict)
            if dataclasses.is_dataclass(x) or isinstance(x, Collection | SimpleNamespace):
                self._names.update(vars(x))  # which can be read without a mention
        for base in kind.__mro__:
            for slot in () if _is_from_library(base.__module__) else vars(base).values():
                if isinstance(slot, MemberDescriptorType):
                    self._watch(functools.partial(getattr, x, slot.__name__, _MISSING))
