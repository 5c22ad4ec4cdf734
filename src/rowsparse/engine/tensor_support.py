"""Recognizes PyTorch's tensors without importing PyTorch, and loads the code that handles them.

The top-level package gives this module a loader, which runs when the first tensor is met. The code
that it imports, `rowsparse.torch.autograd`, then registers itself here.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

from rowsparse.arrays import hooks
from rowsparse.arrays.base import Array, ArrayLike, Result
from rowsparse.arrays.sparse import SparseArray
from rowsparse.backends.dense import DenseArray

P = ParamSpec("P")
T = TypeVar("T")


class HoldsTensors:
    """The base class that marks a sparse array whose values are a tensor."""

    __slots__ = ()


class ArgumentConverter(Protocol):
    """Converts the tensors that one public call is given, and then converts its result back."""

    kind: Any  # the layout that sparse results get, or None until a tensor has been met
    returned_tracer: bool  # whether the result held a tracer of an enclosing transformation
    sources: dict[int, Any]  # by the `id` of each view, the array of tensors that it is a view of

    def unwrap(self, x: Any, name: str) -> Result:
        """Return a view of `x` that autograd does not follow, or `x` if it holds no tensors."""

    def as_operand(self, x: Any, name: str) -> Array:
        """Return a view of `x` as an operand, which autograd follows if it needs a gradient."""

    def as_output(self, x: Any, name: str) -> Array:
        """Return a view of `x` that the call may write to."""

    def unwrap_rows(self, x: Any, ids: Any, name: str) -> None:
        """Note that the call reads only the rows `ids` of `x`, before `x` is first unwrapped."""

    def unwrap_behind(self, x: Any, name: str) -> None:
        """Unwrap the table `x` without applying its deferred optimizer steps.

        The caller must call `catch_up` before it reads any row.
        """

    def catch_up(self, graph: Any, values: Sequence[Any]) -> None:
        """Apply the deferred steps of the tables from `unwrap_behind`, at the rows to be read.

        `graph` is the `CompiledGraph` that is about to run, and `values` are its inputs.
        """

    def unwrap_all(self, tensors: Sequence[Any]) -> list[DenseArray] | None:
        """Return views of many dense tensors at once, or None if any needs `as_operand`."""

    def return_rowsparse_arrays(self) -> None:
        """Make sparse results our own array types, even if the arguments were PyTorch's."""

    def wrap_result(self, result: Result) -> Result:
        """Return the call's result, with its arrays converted to the kind that the caller gave."""


@dataclass(frozen=True)
class TensorSupport:
    """What the engine needs in order to take tensors."""

    converter: Callable[[], ArgumentConverter]
    classes: Mapping[type[SparseArray], type[SparseArray]]  # the subclass that holds tensors
    compiler_is_on: Callable[[], bool]  # whether `torch.compile` is looking at this thread's calls
    plain_view: Callable[[Any], Any]  # see this module's `plain_view`
    plain_result: Callable[[Result], Result]  # makes an array of the CPU's one of tensors


_loader: Callable[[], None]
_support: TensorSupport | None = None
# Returns a NumPy view of a CPU tensor that nothing follows, a sparse array of the view for one of
# such a tensor, and None for anything else. `register` replaces it, so do not import it by name.
plain_view: Callable[[Any], Result] = lambda x: None  # noqa: E731


def set_loader(loader: Callable[[], None]) -> None:
    """Set the function that runs on the first tensor. It must lead to a call of `register`."""
    global _loader
    _loader = loader


def register(support: TensorSupport) -> None:
    """Make `support` handle every tensor from now on."""
    global _support, plain_view
    _support, plain_view = support, support.plain_view


def loaded() -> TensorSupport:
    """Return the registered support for tensors, after loading it if this is the first use."""
    if _support is None:
        _loader()
    assert _support is not None
    return _support


def holds_tensors(x: Any) -> bool:
    """Return whether `x` is a tensor, or one of our sparse arrays with a tensor for its values."""
    torch = sys.modules.get("torch")  # if it is not imported, x is not one of its tensors
    return torch is not None and isinstance(x, (torch.Tensor, HoldsTensors))


def compiler_may_be_on() -> bool:
    """Return whether `torch.compile`, which has been imported, may be looking at this call."""
    return not _support or _support.compiler_is_on()


def uncompiled(f: Callable[P, T]) -> Callable[P, T]:
    """Keep `torch.compile` from tracing `f`, without importing it for those who do not use it."""
    shielded: list[Callable[P, T]] = []

    def load_and_call(*args: P.args, **options: P.kwargs) -> T:
        loaded()
        return f(*args, **options)

    @functools.wraps(f, updated=())
    def entry(*args: P.args, **options: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules or (_support and not _support.compiler_is_on()):
            return f(*args, **options)
        if not shielded:
            shielded.append(sys.modules["torch"].compiler.disable(load_and_call))
        return shielded[0](*args, **options)

    return entry


def _class_for(kind: type[SparseArray], arguments: Iterable[ArrayLike]) -> type[SparseArray]:
    """Return the subclass of `kind` that holds tensors if any argument is one, or else `kind`."""
    return loaded().classes.get(kind, kind) if any(map(holds_tensors, arguments)) else kind


_IN_PLACE = {
    "add_": "add",
    "sub_": "subtract",
    "mul_": "multiply",
    "div_": "divide",
    "__idiv__": "divide",
}


def _torch_function(
    cls: type[SparseArray],
    function: Callable[..., ArrayLike],
    types: Sequence[type],
    args: Sequence[ArrayLike],
    options: Mapping[str, ArrayLike] | None = None,
) -> Result:
    """Handle `tensor -= sparse` and its like in place, where Python would make a new tensor."""
    name = _IN_PLACE.get(function.__name__)
    if name is None or options:
        return NotImplemented
    return hooks.OVERLOADS[name](*args, out=args[0])


# Either hook can be the first code to meet a tensor, so they are set here and not by the loader.
hooks.class_for = _class_for
SparseArray.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]
