"""The only module that uses PyTorch's private names.

Any release of PyTorch may drop or change them, so each is looked up by `_private` or tried out by
`_if_it_works`. One that fails gives way to a slower route, or to a function that raises when it is
needed, and never stops the import. tests/torch/test_internals.py takes each away in turn.
"""

import functools
import inspect
import math
import pkgutil
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rowsparse.backends import backend, make_current
from rowsparse.engine.tensor_support import uncompiled

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _unsupported(task: str) -> RuntimeError:
    return RuntimeError(
        f"under PyTorch {torch.__version__}, rowsparse cannot {task}; "
        "upgrade rowsparse, or use an earlier PyTorch"
    )


def _refusal(task: str) -> Callable[..., NoReturn]:
    """Return a stand-in for a function, which raises when it is called."""

    def refuse(*args: object, **options: object) -> NoReturn:
        raise _unsupported(task)

    return refuse


def _private(path: str, otherwise: object = None) -> Any:
    """Return what `module:name` names. If it is gone, return `otherwise` or else a refusal."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _refusal(f"do without {path.replace(':', '.')}") if otherwise is None else otherwise


def _works(trial: Callable[[], object]) -> bool:
    """Return whether a trial of private names has a true result, and does not raise."""
    try:
        with torch.inference_mode(False):
            return bool(trial())
    except Exception:
        return False


def _if_it_works(trial: Callable[[Any], object], otherwise: Any) -> Callable[[F], F]:
    """Return a decorator that keeps a function if `trial(function)` holds, and else replaces it."""
    return lambda function: function if _works(lambda: trial(function)) else otherwise


def _leaf() -> torch.Tensor:
    """Return a tensor for a trial."""
    return torch.ones(2, device="cpu", requires_grad=True)


# Sparse COO tensors. The public forms of these refuse a tensor that is not marked coalesced.
coo_indices: Callable[[torch.Tensor], torch.Tensor] = _private("torch:Tensor._indices")
coo_values: Callable[[torch.Tensor], torch.Tensor] = _private("torch:Tensor._values")
coo_count: Callable[[torch.Tensor], int] = _private("torch:Tensor._nnz")
# The private functions that are meant for a COO tensor as such, and not for its dense form.
COO_FUNCTIONS: list[Callable[..., Any]] = [
    *(coo_indices, coo_values, coo_count, _private("torch:Tensor._coalesced_")),
    *(_private("torch:_sparse_sum"), getattr(_private("torch:Tensor._version"), "__get__", id)),
]


def coo_tensor(
    ids: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], is_coalesced: bool = True
) -> torch.Tensor:
    """Return a COO tensor that holds these very parts, on their device, and check nothing."""
    return torch.sparse_coo_tensor(
        ids, values, shape, device=values.device, is_coalesced=is_coalesced, check_invariants=False
    )


def fake_coo_like(x: torch.Tensor) -> torch.Tensor:
    """Return the row-sparse result of a custom operator while it is traced, in the shape of `x`."""
    values = x.new_empty((0, *x.shape[1:]))
    fake = coo_tensor(x.new_empty((1, 0), dtype=torch.int64), values, x.shape, is_coalesced=False)
    # Inductor compares a node's new result with its old one by offset and then by storage, which a
    # sparse tensor lacks. An offset that equals nothing ends that comparison in time.
    vars(fake)["storage_offset"] = lambda: math.nan
    if torch.__version__ < "2.12":  # which also asks for the storage to rule out aliases
        vars(fake)["untyped_storage"] = values.untyped_storage
    return fake


# PyTorch 2.11 warns once that checks are "implicitly disabled", even if they are explicitly.
with warnings.catch_warnings(action="ignore"):
    _ids = torch.zeros((1, 0), dtype=torch.int64, device="cpu")
    coo_tensor(_ids, _ids[0], (1,))


def _assert_by_waiting(holds: torch.Tensor, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _multiply_each(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    for x in tensors:
        x.mul_(factor)


# Whether an operator has a kernel for a dispatch key. If that is not known, we add none.
has_kernel = _private("torch._C:_dispatch_has_kernel_for_dispatch_key", lambda *_: True)
assert_on_device = _private("torch:_assert_async", _assert_by_waiting)  # of a one-element tensor
norm_of_each = _private("torch:_foreach_norm")  # of a list of tensors, as in PyTorch's clipping
multiply_all = _private("torch:_foreach_mul_", _multiply_each)  # a list of tensors, in place


def for_each(name: str) -> Callable[..., Any]:
    """Return the function that applies the method `name` to each tensor of a list."""
    return _private(f"torch:_foreach_{name}")


# Compilers, tracers and transforms

is_jit_tracing = getattr(torch.jit, "is_tracing", bool)  # Later releases have no such tracer.
in_func_transform = _private("torch._C:_are_functorch_transforms_active")  # such as `vmap`
outside_transforms = _private("torch._C:_DisableFuncTorch")  # a context in which none applies

jit_is_tracing = _private("torch._C:_is_tracing", is_jit_tracing)  # which is quicker
_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
# Without these two, a mode and the compiler are taken to be on at all times.
_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack", lambda: 1)
_frame_callback = _private("torch._C:_dynamo.eval_frame.get_eval_frame_callback", object)
_compile_context = _private("torch._guards:CompileContext.try_get", lambda: None)


def compiler_is_on() -> bool:
    """Return whether `torch.compile` is tracing this call, or would trace those that it makes."""
    return _is_dynamo_tracing() or _frame_callback() is not None


@_if_it_works(lambda f: isinstance(f(), bool), torch.compiler.is_exporting)
def is_exporting() -> bool:
    """Return whether `torch.export` is running. In 2.11, Dynamo makes the public function true."""
    return torch.compiler._is_exporting_flag


@_if_it_works(lambda f: isinstance(f(), bool), _refusal("tell whether forward-mode autograd is on"))
def in_forward_mode() -> bool:
    """Return whether forward-mode autograd is on."""
    return forward_ad._current_level >= 0


@_if_it_works(lambda f: [f("FAKE"), f("PROXY")], _refusal("tell whether a call is being traced"))
def _is_in_mode(name: str) -> bool:
    return torch._C._get_dispatch_mode(getattr(torch._C._TorchDispatchModeKey, name)) is not None


_USUAL_GETATTR = nn.Module.__getattr__


def may_be_traced_by_fx() -> bool:
    """Return whether `torch.fx` may be tracing, for which it replaces a method of all modules."""
    return nn.Module.__getattr__ is not _USUAL_GETATTR


def is_compiler_at_work() -> bool:
    """Return whether `torch.compile` is building a graph. In 2.11, `is_compiling` misses that."""
    return torch.compiler.is_compiling() or _compile_context() is not None


def is_faking() -> bool:
    """Return whether a compiler's fake mode is on, in which no tensor's values can be read."""
    return _is_in_mode("FAKE")


def is_making_fx() -> bool:
    """Return whether `make_fx` is recording, which refuses tensors of classes that it lacks."""
    return _is_in_mode("PROXY")


def is_eager() -> bool:
    """Return True if certainly no compiler, tracer or transform is following this call."""
    return not (
        _is_dynamo_tracing()
        or _frame_callback() is not None
        or _dispatch_modes()
        or in_forward_mode()
        or in_func_transform()
        or jit_is_tracing()
        or nn.Module.__getattr__ is not _USUAL_GETATTR
        or is_exporting()
    )


def is_transformed() -> bool:
    """Return whether a tracer or a transform has to see every operator on a tensor."""
    is_recorded = _dispatch_modes() and is_making_fx()
    return bool(is_recorded or in_forward_mode() or in_func_transform() or is_jit_tracing())


# Autograd

# A number that no other backward pass has, and that is negative outside of any.
current_backward_pass: Callable[[], int] = _private("torch._C:_current_graph_task_id")
# Whether the running pass reaches a node. If that is not known, PyTorch adds the gradients up.
will_run = _private("torch._C:_will_engine_execute_node", lambda node: False)
# Whether the running pass keeps its graph, as under `retain_graph`.
keeps_graph = _private("torch._C:_autograd._get_current_graph_task_keep_graph", lambda: True)
# Whether the running pass is a whole `backward`, and not `torch.autograd.grad`.
accumulates_gradients = _private("torch.autograd:Variable._execution_engine.is_checkpoint_valid")
# Has autograd call a function at the end of the running pass.
after_backward_pass = _private("torch.autograd:Variable._execution_engine.queue_callback")

_included_keys = _private("torch._C:_dispatch_tls_local_include_set")
_excluded_keys = _private("torch._C:_dispatch_tls_local_exclude_set")
_forcing_keys = _private("torch._C:_ForceDispatchKeyGuard")
# Without this, autograd itself raises if it needs a tensor that was written.
_preserving_version = _private(
    "torch.autograd.grad_mode:_unsafe_preserve_version_counter", nullcontext
)


def autograd_inside_an_operator() -> AbstractContextManager[object]:
    """Return a context that undoes the dispatcher's exclusion of autograd from an operator's body.

    Whether gradients are enabled stays as it is.
    """
    if not (excluded := _excluded_keys()).has(torch.DispatchKey.AutogradFunctionality):
        return nullcontext()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch.DispatchKey, name))
    return _forcing_keys(_included_keys(), excluded)


_without_modes = _private("torch._C:_DisableTorchDispatch", nullcontext)


def on_plain_tensors() -> AbstractContextManager[object]:
    """Return a context that makes ordinary tensors, even under inference mode or a tracer."""
    if is_eager() and not torch.is_inference_mode_enabled():
        return nullcontext()
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(outside_transforms())
        stack.enter_context(_without_modes())
        return stack.pop_all()


@_if_it_works(lambda _: torch.autograd.Function._backward_cls, lambda *_: False)
def before_following_edges(function: Any, callback: Callable[[Any], None]) -> bool:
    """Have each node of an autograd function passed to `callback` when its edges are asked for.

    Returns whether that can be done. If so, the nodes also call `backward` more directly, and get
    the attribute `is_hooked` when someone registers a hook that is given their results.
    """

    def edges(node: Any) -> Any:
        callback(node)
        return edges_of(node)

    def register_hook(node: Any, hook: Callable[..., object]) -> Any:
        node.is_hooked = True
        return torch.autograd.function.BackwardCFunction.register_hook(node, hook)

    function._backward_cls.register_hook = register_hook
    function._backward_cls.next_functions = property(edges)
    function._backward_cls.apply = function.backward
    return True


def register_blind_hook(node: Any, hook: Callable[..., object]) -> None:
    """Register a hook that ignores a node's results, and so does not make the node `is_hooked`."""
    was_hooked = hasattr(node, "is_hooked")
    node.register_hook(hook)
    if not was_hooked:
        getattr(node, "__dict__", {}).pop("is_hooked", None)


def edges_of(node: Any) -> Sequence[tuple[Any, int]]:
    """Return the `next_functions` of an autograd function's node, and call no callback."""
    return torch.autograd.function.BackwardCFunction.next_functions.__get__(node)  # type: ignore[attr-defined]


def keeping_version(x: torch.Tensor) -> AbstractContextManager[object]:
    """Return a context in which a write to `x` does not count as one for autograd."""
    return nullcontext() if x.is_inference() else _preserving_version(x)


_forward_gradients_are_on = _private("torch._C:_is_fwd_grad_enabled", lambda: False)
next_node_number = _private("torch._C:_autograd._get_sequence_nr", lambda: 1)  # in this thread


def is_in_function_forward() -> bool:
    """Return whether the `forward` of an autograd function may be running, given no grad mode."""
    return not (_forward_gradients_are_on() or torch.is_inference_mode_enabled())


@_if_it_works(lambda f: f() >= 0, lambda: 0)
def running_node_number() -> int:
    """Return what `next_node_number` was when the node that autograd is running was made."""
    node = torch._C._current_autograd_node()
    return node._sequence_nr() if node else 0


_ORDERING = "order the backward pass, as sharded tables need"


@_if_it_works(
    lambda _: torch.autograd.function.BackwardCFunction._set_sequence_nr,  # type: ignore[attr-defined]
    _refusal(_ORDERING),
)
def run_last(node: Any) -> None:
    """Have autograd run `node` only when no other node is ready.

    It takes the ready node with the highest sequence number first, so this gives `node` the lowest.
    """
    node._set_sequence_nr(0)


@torch.inference_mode(False)
@torch.enable_grad()
def reserve_last_place() -> None:
    """Check that `run_last` works, and make sure that no other node has its sequence number.

    Each thread numbers its nodes from 0, so its very first would tie with those of `run_last`. The
    nodes that this check makes take that number, unless an earlier node has.

    Raises:
        RuntimeError: If `run_last` has no effect in this release of PyTorch.
    """
    x, order = torch.ones((), device="cpu", requires_grad=True).clone(), []
    older, newer = x.clone(), x.clone()
    older.register_hook(lambda _: order.append("older"))  # type: ignore[no-untyped-call]
    newer.register_hook(lambda _: order.append("newer"))  # type: ignore[no-untyped-call]
    run_last(newer.grad_fn)
    torch.autograd.grad(older + newer, x)
    if order != ["older", "newer"]:
        raise _unsupported(_ORDERING)


# Only the text of a warning depends on the next two, and their caller catches any error.


def result_shapes(node: Any) -> list[list[int]]:
    """Return the shapes of the dense results whose gradients a node of autograd takes."""
    return [x.shape for x in node._input_metadata if not x.is_nested_tensor]


def order_of(node: Any) -> object:
    """Return the constant exponent of a power's node, or the order of a norm's, or None."""
    names = ("_saved_exponent",) if node.name() == "PowBackward0" else ("_saved_ord", "_saved_p")
    return next((getattr(node, name) for name in names if hasattr(node, name)), None)


# Memory

is_view = _private("torch:Tensor._is_view", lambda x: True)


@_if_it_works(lambda f: f(_leaf()[:1]) is not None, _refusal("tell what a tensor is a view of"))
def base_of(x: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that `x` is a view of, if autograd knows of one."""
    return x._base


@_if_it_works(
    lambda f: f(x := _leaf().detach()) < f(x.neg_()), _refusal("tell if a tensor was changed")
)
def version(x: torch.Tensor) -> int:
    """Return a number that every in-place operator on `x` raises."""
    return x._version


def was_written(x: torch.Tensor) -> bool:
    """Return whether an in-place operator has ever changed `x`."""
    return not x.is_inference() and version(x) > 0


_use_count, _storage_address = _private("torch._C:_storage_Use_Count"), attrgetter("_cdata")


@_if_it_works(lambda f: f(_leaf()), lambda x: 0)
def _references(x: torch.Tensor) -> int:
    storage = x.untyped_storage()
    return _use_count(_storage_address(storage)) + sys.getrefcount(storage)


_REFERENCES_WHEN_ALONE = _references(torch.empty(1, device="cpu"))


def other_holders(x: torch.Tensor) -> int:
    """Return how many other tensors, arrays and storage objects hold the memory of `x`.

    The result means nothing unless `COUNTS_HOLDERS` is true.
    """
    return _references(x) - _REFERENCES_WHEN_ALONE


def holders_of_each(tensors: Sequence[torch.Tensor]) -> object:
    """Return a value that changes with `other_holders` of any tensor, if `COUNTS_HOLDERS`."""
    storages = [*map(torch.Tensor.untyped_storage, tensors)]
    return [*map(_use_count, map(_storage_address, storages)), *map(sys.getrefcount, storages)]


def _counts_holders() -> bool:
    """Return whether `other_holders` sees each kind of holder come and go."""
    x = torch.empty(2, dtype=torch.uint8, device="cpu")
    counts, holders = [other_holders(x)], []
    for make in (lambda: x[1:], x.detach, x.untyped_storage):
        holders.append(make())
        counts.append(other_holders(x))
    holders.clear()
    return [*counts, other_holders(x)] == [0, 1, 2, 3, 0]


COUNTS_HOLDERS = _works(_counts_holders)


# Tensor subclasses

# A context in which PyTorch ignores the `__torch_function__` of tensor subclasses. It is for
# autograd's callbacks, after which PyTorch restores the setting even if Ctrl-C has kept the block
# from doing so.
subclass_hooks_off = _private("torch._C:DisableTorchFunctionSubclass")
# A context that undoes it, for a user's code inside a call that we have intercepted.
subclass_hooks_on = _private("torch._C:_EnableTorchFunction", nullcontext)
subclass_hooks_are_on = _private("torch._C:_is_torch_function_enabled")

# The functions and properties with which modules, autograd and sparse optimizers handle a tensor.
BOOKKEEPING = {
    *("_has_compatible_shallow_copy_type", "_version", "_base", "_cdata", "_backward_hooks"),
    *("_typed_storage", "_post_accumulate_grad_hooks", "_is_zerotensor", "_indices", "_values"),
    *("_nnz", "_grad"),
}
# How the names of the elementwise kernels of optimizers and gradient scalers begin.
FUSED_STEPS = "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach_"


# Traps. A tensor is *trapped* by a dispatch key that comes before autograd and the transforms, and
# that PyTorch has no kernels for. Unlike the Python key, an assignment to `.data` sets and clears
# it, so the tensor keeps its identity, hooks and graphs. Views inherit it.

_TRAP = "TESTING_ONLY_GenericWrapper"
_parse_key = _private("torch._C:_parse_dispatch_key")
_excluding_keys = _private("torch._C:_ExcludeDispatchKeyGuard")
_keys_of = _private("torch._C:_dispatch_keys")
_operator_names = _private("torch._C:_dispatch_get_all_op_names")
_all_hooks_off = _private("torch._C:DisableTorchFunction")
_tracing_state = _private("torch._C:_get_tracing_state", lambda: None)
_set_tracing_state = _private("torch._C:_set_tracing_state")
_trap_libraries: list[Any] = []  # whose kernels last as long as they do
_trap_key: Any = None
_trap_keys: Any = None  # the set of that one key

# Is called with the arguments and options of each operator on a trapped tensor, before that runs.
on_trap: Callable[[object], object] = id

# The operators that take only a tensor's shape, type and device.
_UNTRAPPED = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "is_same_size"),
}


class _KeyCarrier(torch.Tensor):
    """The only kind of tensor that can be made with a dispatch key of one's choice."""

    __torch_function__: Any = nn.Parameter.__torch_function__
    __torch_dispatch__: Any = classmethod(_refusal("defer steps"))


def _spring_trap(operator: Any, /, *args: Any, **options: Any) -> Any:
    with _all_hooks_off(), _excluding_keys(_trap_keys):
        on_trap((args, options))
        return operator(*args, **options)


def _spring_trap_of(name: str, /, *args: Any, **options: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return _spring_trap(operator, *args, **options)


def set_trap(x: torch.Tensor, is_trapped: bool) -> None:
    """Set whether operators on `x` call `on_trap`. It needs `CAN_TRAP`, and hooks to be off."""
    if _keys_of(x).has(_trap_key) == is_trapped:
        return
    tracer = _tracing_state()  # `torch.jit.trace` would record the assignment.
    with ExitStack() as stack:
        if tracer:
            stack.callback(_set_tracing_state, tracer)
            _set_tracing_state(None)
        stack.enter_context(on_plain_tensors())
        stack.enter_context(torch.inference_mode(x.is_inference()))
        stack.enter_context(_without_modes())
        options = {"_extra_dispatch_keys": _trap_keys} if is_trapped else {}
        same = torch.Tensor._make_wrapper_subclass(
            _KeyCarrier, (0,), dtype=x.dtype, device=x.device, **options
        )
        with _excluding_keys(_trap_keys):
            x.data = same.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _install_traps() -> bool:
    """Register the kernels of the trap's key, and return whether a trial has sprung one."""
    global _trap_key, _trap_keys, on_trap
    _trap_key = _parse_key(_TRAP)
    _trap_keys = torch.DispatchKeySet(_trap_key)
    libraries: Any = [torch.library.Library(name, "IMPL") for name in ("_", "aten")]  # type: ignore[no-untyped-call]
    libraries[0].fallback(_spring_trap, _TRAP)
    # Under a dispatch mode PyTorch fails to find a fallback in Python, so each gets a kernel.
    for namespace, _, name in (x.partition("::") for x in _operator_names()):
        if namespace == "aten" and name in _UNTRAPPED:
            libraries[1].impl(name, torch.library.fallthrough_kernel, _TRAP)
        elif namespace == "aten":
            libraries[1].impl(name, functools.partial(_spring_trap_of, name), _TRAP)
    _trap_libraries.extend(libraries)
    x, sprung = _leaf(), list[object]()
    on_trap = sprung.append
    for is_trapped in (True, False):
        set_trap(x, is_trapped)
        total = x.sum()
    on_trap = id
    return len(sprung) == 1 and total.item() == 2


CAN_TRAP = _works(_install_traps)

# A context in which no trap springs.
traps_off: Callable[[], Any] = (
    functools.partial(_excluding_keys, _trap_keys) if CAN_TRAP else nullcontext
)


def let_through_traps(library: Any, name: str) -> None:
    """Let an operator take trapped tensors unnoticed."""
    if CAN_TRAP:
        library.impl(name, torch.library.fallthrough_kernel, _TRAP)


def without_subclass_hooks(f: Callable[P, T]) -> Callable[P, T]:
    """Make PyTorch ignore traps, and the `__torch_function__` of subclasses, while `f` runs."""

    @functools.wraps(f)
    def call(*args: P.args, **options: P.kwargs) -> T:
        hooks, traps, before = subclass_hooks_off(), traps_off(), backend()
        try:
            with hooks, traps:
                return f(*args, **options)
        except KeyboardInterrupt:  # which may have come just before the block's own exit
            traps.__exit__(None, None, None)
            hooks.__exit__(None, None, None)
            make_current(before)
            raise

    return call


def call_without_subclass_hooks(
    f: Callable[..., T], args: Sequence[object], options: Mapping[str, object]
) -> T:
    """Call `f` under `subclass_hooks_off`, in a way that `torch.compile` can trace."""
    with subclass_hooks_off():
        return f(*args, **options)


_NO_HOOKS = _refusal("find the hooks of a parameter")


@_if_it_works(
    lambda f: (x := _leaf()).register_post_accumulate_grad_hook(id) and id in f(x),  # type: ignore[no-untyped-call]
    _NO_HOOKS,
)
def hooks_after_accumulation(leaf: torch.Tensor) -> Collection[object]:
    """Return the hooks of `register_post_accumulate_grad_hook`. Subclass hooks must be off."""
    hooks = leaf._post_accumulate_grad_hooks
    return hooks.values() if hooks else ()


# Gives the hooks of a leaf's `register_hook`, which are false if none. Subclass hooks must be off.
gradient_hooks: Callable[[torch.Tensor], object] = _if_it_works(
    lambda f: (x := _leaf()).register_hook(abs) and f(x),  # type: ignore[no-untyped-call]
    _NO_HOOKS,
)(attrgetter("_backward_hooks"))


def connect_hooks_after_accumulation(leaf: torch.Tensor) -> None:
    """Have autograd call those hooks, which it no longer does after `torch.utils.swap_tensors`."""
    leaf._post_accumulate_grad_hooks = leaf._post_accumulate_grad_hooks


@functools.cache
def calls_hooks_without_gradient() -> bool:
    """Return whether those hooks are called even if a pass has sent the leaf nothing.

    This runs a backward pass, after which a process with a GPU cannot fork and use autograd. So it
    is not tried at import.
    """

    def trial() -> bool:
        called: list[object] = []
        (x := _leaf()).register_post_accumulate_grad_hook(called.append)  # type: ignore[no-untyped-call]
        with torch.enable_grad():
            total = x.sum()
        total.grad_fn.register_hook(lambda *_: (None,))  # type: ignore[union-attr]
        total.backward()  # type: ignore[no-untyped-call]
        return len(called) == 1 and x.grad is None

    return _works(trial)


@without_subclass_hooks
def remove_hooks_after_accumulation(leaf: torch.Tensor, kind: type) -> None:
    """Take the hooks of class `kind` off `leaf`."""
    hooks: Any = leaf._post_accumulate_grad_hooks if hooks_after_accumulation(leaf) else {}
    for key in [key for key, hook in hooks.items() if type(hook) is kind]:
        del hooks[key]


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let PyTorch's optimizers and clipping take their fast path for tensors of a subclass."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        if isinstance(kinds := _private(f"{module}:_foreach_supported_types"), list):
            kinds.append(kind)


class PlainAsParameter:
    """A mixin for a tensor subclass from which `nn.Parameter(x)` makes an ordinary parameter."""

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:  # which that constructor calls on its result
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]


def has_own_dispatch(x: torch.Tensor) -> bool:
    """Return whether the class of `x` has its own kernels, as a fake or quantized one has."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_hook(kind: type[torch.Tensor]) -> bool:
    """Return whether a subclass of `nn.Parameter` overrides `__torch_function__`."""
    return kind.__torch_function__ is not nn.Parameter.__torch_function__


# Optimizers

# Without any of these, every step is taken to be observed.
_is_profiling = _private("torch._C:_autograd._profiler_enabled", lambda: True)
_hooks_before_all = _private("torch.optim.optimizer:_global_optimizer_pre_hooks", {0: None})
_hooks_after_all = _private("torch.optim.optimizer:_global_optimizer_post_hooks", {0: None})
_hooks_for_others: list[object] = []  # those of `_hooks_before_all` that our optimizers may skip


def before_other_optimizers(hook: Callable[..., None]) -> None:
    """Register a hook before the step of every optimizer, at no cost to our own."""
    _hooks_for_others.append(register_optimizer_step_pre_hook(hook))


def with_step_hooks(step: Callable[..., T]) -> Callable[..., T]:
    """Wrap an optimizer's `step` as PyTorch would, but at no cost while nothing observes it.

    PyTorch's public wrapper takes 0.04 ms, which is a tenth of a short step.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @uncompiled
    @functools.wraps(step)
    def entry(self: torch.optim.Optimizer, *args: Any, **options: Any) -> T:
        is_observed = (
            getattr(self, "_optimizer_step_pre_hooks", True)
            or getattr(self, "_optimizer_step_post_hooks", True)
            or len(_hooks_before_all) > len(_hooks_for_others)
            or _hooks_after_all
            or _is_profiling()
        )
        # PyTorch wraps the `step` of a subclass by itself, and the hooks must run only once.
        if is_observed and inspect.unwrap(type(self).step) is step:
            return observed(self, *args, **options)
        return step(self, *args, **options)

    entry.hooked = True  # type: ignore[attr-defined]
    return entry


def _layout_of(x: Any) -> object:
    if not isinstance(x, torch.Tensor) or x.is_nested:
        return None
    strides = x.stride() if x.layout is torch.strided else None
    return type(x), x.dtype, x.layout, x.device, x.shape, strides, x.is_neg(), x.requires_grad


def _guard_in_python(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    layouts = [*map(_layout_of, tensors)]
    return lambda *given: [*map(_layout_of, given)] == layouts


def _tells_layouts_apart(make_guard: Any) -> bool:
    are_alike = make_guard([x := torch.ones(2, 2, dtype=torch.float32, device="cpu")])
    others = x.T, x[:1], x.double(), x.to("meta"), nn.Parameter(x, False), None
    return are_alike(x + 1) and not any(map(are_alike, others))


@_if_it_works(_tells_layouts_apart, _guard_in_python)
def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a quick test of whether as many arguments are tensors, each like one of these.

    It compares class, type, layout, device, shape, strides and lazy negation, and holds no tensor.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    return guards.check


def is_schedulers_step(step: object) -> bool:
    """Return whether an optimizer's own attribute `step` is the wrapper that a scheduler sets."""
    return hasattr(step, "_wrapped_by_lr_sched") and not hasattr(inspect.unwrap(step), "__self__")  # type: ignore[arg-type]


def change_class(optimizer: torch.optim.Optimizer, kind: type[torch.optim.Optimizer]) -> None:
    """Make one of PyTorch's optimizers a `kind`, and drop or renew what suits only its class."""
    attributes, reference = vars(optimizer), weakref.ref(optimizer)
    unscales = "_step_supports_amp_scaling"  # `GradScaler` leaves that work to such an optimizer.
    if optimizer.defaults.get("fused") and not hasattr(
        torch.optim.SGD([_leaf()], fused=True), unscales
    ):
        raise _unsupported("take over a fused optimizer")
    optimizer.__class__ = kind
    attributes.pop(unscales, None)

    @functools.wraps(kind.step)
    def step(*args: Any, **options: Any) -> Any:
        stepping: Any = reference()
        stepping._opt_called = True
        return kind.step(stepping, *args, **options)

    if "step" in attributes:
        vars(step)["_wrapped_by_lr_sched"], attributes["step"] = True, step


# Modules. `check_modules` has tried all of these out before any table exists.


def own_weight(module: nn.Module) -> nn.Parameter | None:
    """Return a module's parameter `weight`, or None if it has none or computes it."""
    return module._parameters.get("weight")


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's children, which takes any name and any repeats."""
    return module._modules


# The attributes in which a module has its dicts of forward and backward hooks.
CALL_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def call_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that a call of this one module would run, forward and backward."""
    return [hook for name in CALL_HOOKS for hook in getattr(module, name).values()]


def wrap_calls(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wrap a module's `forward`, and also its whole call, which includes its hooks."""
    vars(module).update(forward=wrap(module.forward), _call_impl=wrap(module._call_impl))


def is_added_by_wrapper(parent: nn.Module, name: str) -> bool:
    """Return whether a child is the module that `parent` compiles, checkpoints or replicates."""
    replicates = isinstance(
        parent, nn.parallel.distributed.DistributedDataParallel | nn.DataParallel
    )
    return name in ("_orig_mod", "_checkpoint_wrapped_module") or (replicates and name == "module")


_STATE_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def without_state_hooks(attributes: Mapping[str, Any], ours: Collection[object]) -> dict[str, Any]:
    """Return a module's attributes, without `ours` among its hooks on saving and loading."""
    kept = dict(attributes)
    for name in _STATE_HOOKS:
        hooks = attributes[name].items()
        kept[name] = OrderedDict((k, x) for k, x in hooks if getattr(x, "hook", x) not in ours)
    return kept


def add_first_saving_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Register a hook that changes the module's `state_dict` before any other hook sees it."""
    hooks: Any = module._state_dict_hooks
    hooks["rowsparse"] = hook  # PyTorch's own keys are numbers, which an unpickled hook may have.
    hooks.move_to_end("rowsparse", last=False)


def with_module_versions(state: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Return a `state_dict` that says it is from modules of the versions that `model` has."""
    marked: Any = OrderedDict(state)
    named = model.named_modules(remove_duplicate=False)
    marked._metadata = {name: {"version": module._version} for name, module in named}
    return marked


class ModuleLoading(NamedTuple):
    """One module's turn in `load_state_dict`."""

    state: dict[str, Any]  # which may be changed
    prefix: str
    assigns: bool  # whether the given tensors become the parameters, and are not copied
    missing: list[str]
    errors: list[str]


class ModuleWithState(nn.Module):
    """A module that takes part when it is saved, loaded and converted.

    PyTorch's public hooks would do, but a pickle would then name their functions.
    """

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        """Change a `state_dict` to which the module's own parameters have just been added."""

    def _before_loading(self, loading: ModuleLoading) -> None:
        """Take from a `state_dict` what PyTorch could not load by itself."""

    def _after_conversion(self) -> None:
        """React to `to` or one of its like, which may have put new parameters in place."""

    def _converter(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        """Return the function that `to` or one of its like applies in place of `convert`."""
        return convert

    def _apply(self, fn: Any, *args: Any, **options: Any) -> Self:
        super()._apply(self._converter(fn), *args, **options)  # type: ignore[no-untyped-call]
        self._after_conversion()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._after_saving(destination, prefix)

    def _load_from_state_dict(self, *args: Any, **options: Any) -> None:
        state, prefix, metadata, _, missing, _, errors = args
        assigns = bool(metadata.get("assign_to_params_buffers"))
        self._before_loading(ModuleLoading(state, prefix, assigns, missing, errors))
        super()._load_from_state_dict(*args, **options)


class _TrialModule(ModuleWithState):
    """Records the calls that PyTorch makes of it."""

    seen: list[object]

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        self.seen.append(prefix)

    def _before_loading(self, loading: ModuleLoading) -> None:
        self.seen.append(loading)

    def _after_conversion(self) -> None:
        self.seen.append("converted")


def _modules_call_back() -> bool:
    """Return whether a module is told of saving, loading and conversion as we expect."""
    parent = nn.Sequential(module := _TrialModule())
    module.seen, module.weight = [], nn.Parameter(_leaf())
    add_first_saving_hook(module, lambda *_: module.seen.append("hook"))
    state = parent.state_dict()
    module.seen.append(own_weight(module) is module.weight and children_of(parent) == {"0": module})
    parent.load_state_dict(with_module_versions({}, parent), strict=False, assign=True)
    parent.cpu()
    without_state_hooks(vars(module), [])
    wrap_calls(module, lambda call: call)
    call_hooks(module)
    loading = ModuleLoading({}, "0.", True, list(state), [])
    return module.seen == ["0.", "hook", True, loading, "converted"]


@_if_it_works(lambda _: _modules_call_back(), _refusal("take part in saving and loading a module"))
def check_modules() -> None:
    """Raise if PyTorch would pass a table by when its model is saved, loaded or converted."""


# Distributed training


def _no_ddp_without_ranks() -> None:
    if dist.is_available() and dist.is_initialized():
        raise _unsupported("tell whether DistributedDataParallel is running")


@_if_it_works(lambda f: [f()], _no_ddp_without_ranks)
def running_ddp() -> nn.Module | None:
    """Return the `DistributedDataParallel` whose forward pass is running, if any."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


# Gives the parameters that a wrapper reduces, and whether it expects each gradient to be sparse.
_reduced_by = _private("torch.nn.parallel:DistributedDataParallel._build_params_for_reducer")


def ddp_expects_sparse(wrapper: Any, parameter: torch.Tensor) -> bool | None:
    """Return whether `DistributedDataParallel` needs a sparse gradient, or None if it needs none.

    It asks the first module that holds the parameter.
    """
    if hasattr(wrapper, "reducer"):
        parameters, expected = _reduced_by(wrapper)
        return next((x for p, x in zip(parameters, expected, strict=True) if p is parameter), None)
    return None


def ignored_by_ddp(module: nn.Module) -> set[str]:
    """Return the names of the parameters that `DistributedDataParallel` is told to leave alone."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


@contextmanager
def ddp_ignores(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Make a `DistributedDataParallel` that is built in this block leave `names` alone too."""
    before = ignored_by_ddp(module)
    vars(module)["_ddp_params_and_buffers_to_ignore"] = {*before, *names}
    try:
        yield
    finally:
        vars(module)["_ddp_params_and_buffers_to_ignore"] = before


def check_ignored(wrapper: Any, parameters: Mapping[str, torch.Tensor]) -> None:
    """Raise unless a `DistributedDataParallel` has obeyed `ddp_ignores` for these parameters."""
    reduced = set(_reduced_by(wrapper)[0])
    if parameters.keys() - wrapper.parameters_to_ignore or reduced & set(parameters.values()):
        raise _unsupported("keep DistributedDataParallel from copying and reducing the tables")


def report_no_statistics(wrapper: nn.Module) -> None:
    """Let a `DistributedDataParallel` that has no reducer be asked for its log, as by Lightning."""
    vars(wrapper)["_get_ddp_logging_data"] = dict


def _world() -> Any:
    return _private("torch.distributed.distributed_c10d:_world")


def count_of_groups() -> int:
    """Return the number of this rank's process groups, from which `new_local_group` names one."""
    return len(getattr(_world(), "pg_names", ()))


def new_local_group(ranks: list[int], **options: Any) -> Any:
    """Return a new process group without the other ranks, and keep in step with them.

    Its ranks must agree on `count_of_groups()`. PyTorch 2.16 names the group after a counter of all
    calls of `new_group` instead, and raises that on these ranks alone, so that no later group of
    all ranks would meet. The counter therefore gets a value of our own for this call.
    """
    world = _world()
    counter, world.group_count = getattr(world, "group_count", 0), -count_of_groups()
    try:
        return dist.new_group(ranks, use_local_synchronization=True, **options)
    finally:
        world.group_count = counter


def wrapped_modules() -> list[nn.Module]:
    """Return the living modules to which `fully_shard` or its like has been applied."""
    states = _private("torch.distributed._composable_state:_module_state_mapping")
    return list(states() if callable(states) else states)  # A refusal raises here.


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta | None:
    """Return how long the collectives of `group` wait on `device`, or None if that is not known."""
    try:
        return group._get_backend(device).options._timeout
    except AttributeError:
        return None
