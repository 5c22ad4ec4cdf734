"""The only module that uses PyTorch's private names.

Any release of PyTorch may change them. tests/torch/test_internals.py has a test for each name here,
and checks that no other module uses one.
"""

import functools
import inspect
import math
import sys
import traceback
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.optim.optimizer import _foreach_supported_types as _optimizers_foreach_types
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils

from rowsparse.engine.tensor_support import uncompiled

P = ParamSpec("P")
T = TypeVar("T")

# Sparse COO tensors. The public forms of these refuse a tensor that is not marked coalesced.
coo_indices = torch.Tensor._indices
coo_values = torch.Tensor._values
coo_count = torch.Tensor._nnz
set_coalesced = torch.Tensor._coalesced_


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

has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key  # of an operator, for a dispatch key
assert_on_device = torch._assert_async  # checks a one-element tensor without waiting for it
norm_of_each = torch._foreach_norm  # of a list of tensors, as PyTorch's clipping takes them
multiply_all = torch._foreach_mul_  # multiplies a list of tensors in place


# Autograd and tracing

current_backward_pass = torch._C._current_graph_task_id  # a number that no other pass has
is_jit_tracing = torch._C._get_tracing_state
in_func_transform = torch._C._are_functorch_transforms_active  # such as `torch.func.vmap`

outside_transforms = torch._C._DisableFuncTorch  # a context in which those do not apply
will_run = torch._C._will_engine_execute_node  # whether the running backward pass reaches a node

_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def compiler_is_on() -> bool:
    """Return whether `torch.compile` is tracing this call, or would trace those that it makes."""
    return _is_dynamo_tracing() or _frame_callback() is not None


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


# In PyTorch 2.11, the public function is true whenever Dynamo traces it.
_has_flag = hasattr(torch.compiler, "_is_exporting_flag")
is_exporting = _exporting_flag if _has_flag else torch.compiler.is_exporting


_USUAL_GETATTR = nn.Module.__getattr__


def may_be_traced_by_fx() -> bool:
    """Return whether `torch.fx` may be tracing, for which it replaces a method of all modules."""
    return nn.Module.__getattr__ is not _USUAL_GETATTR


def is_compiler_at_work() -> bool:
    """Return whether `torch.compile` is building a graph. In 2.11, `is_compiling` misses that."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def is_faking() -> bool:
    """Return whether a compiler's fake mode is on, in which no tensor's values can be read."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_making_fx() -> bool:
    """Return whether `make_fx` is recording, which refuses tensors of classes that it lacks."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_eager() -> bool:
    """Return True if certainly no compiler, tracer or transform is following this call."""
    return not (
        _is_dynamo_tracing()
        or _frame_callback() is not None
        or _dispatch_modes()
        or forward_ad._current_level >= 0
        or in_func_transform()
        or is_jit_tracing()
        or nn.Module.__getattr__ is not _USUAL_GETATTR
        or is_exporting()
    )


def is_transformed() -> bool:
    """Return whether a tracer or a transform has to see every operator on a tensor."""
    if _dispatch_modes() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        return True  # as in `make_fx`
    return forward_ad._current_level >= 0 or in_func_transform() or bool(is_jit_tracing())


@contextmanager
def autograd_inside_an_operator() -> Iterator[None]:
    """Let autograd record the calls in this block, which is in the body of a custom operator."""
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        yield


def keeping_version(x: torch.Tensor) -> AbstractContextManager[None]:
    """Return a context in which a write to `x` does not count as one for autograd."""
    if x.is_inference():
        return nullcontext()
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(x)


def in_forward_mode() -> bool:
    """Return whether forward-mode autograd is on."""
    return forward_ad._current_level >= 0


def accumulates_gradients() -> bool:
    """Return whether the running pass is a whole `backward`, and not `torch.autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]


keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph  # as under `retain_graph`


def run_last(node: Any) -> None:
    """Have autograd run `node` only when no other node is ready.

    It takes the newest ready node first, so this makes `node` as old as any can be.
    """
    node._set_sequence_nr(0)


@torch.inference_mode(False)
@torch.enable_grad()
def reserve_last_place() -> None:
    """Use up this thread's oldest node of autograd, which would tie with those of `run_last`.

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
        raise _unsupported("order the backward pass, as sharded tables need")


def _unsupported(task: str) -> RuntimeError:
    return RuntimeError(
        f"under PyTorch {torch.__version__}, rowsparse cannot {task}; "
        "upgrade rowsparse, or use an earlier PyTorch"
    )


def roots_of_backward_passes() -> list[Any]:
    """Return the nodes at which the running backward passes have started, in any thread.

    Autograd does not tell, so they are read from the arguments of its entry point.
    """
    outputs = []
    for frame in sys._current_frames().values():
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code is torch.autograd.graph._engine_run_backward.__code__:
                outputs += caller.f_locals.get("t_outputs", ())
    nodes = (x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in outputs)
    return [node for node in nodes if node is not None]


def result_shapes(node: Any) -> list[list[int]]:
    """Return the shapes of the dense results whose gradients a node of autograd takes."""
    return [x.shape for x in node._input_metadata if not x.is_nested_tensor]


def order_of(node: Any) -> object:
    """Return the constant exponent of a power's node, or the order of a norm's, or None."""
    names = ("_saved_exponent",) if node.name() == "PowBackward0" else ("_saved_ord", "_saved_p")
    return next((getattr(node, name) for name in names if hasattr(node, name)), None)


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Have autograd call `callback` at the end of the running backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Memory

is_view = torch.Tensor._is_view


def base_of(x: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that `x` is a view of, if autograd knows of one."""
    return x._base


def without_transforms(x: torch.Tensor) -> torch.Tensor:
    """Return the tensor that `torch.func` has wrapped as `x`, or `x` if it is no wrapper."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def version(x: torch.Tensor) -> int:
    """Return a number that every in-place operator on `x` raises."""
    return x._version


def was_written(x: torch.Tensor) -> bool:
    """Return whether an in-place operator has ever changed `x`."""
    return not x.is_inference() and x._version > 0


def _references(x: torch.Tensor) -> int:
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)


_REFERENCES_WHEN_ALONE = _references(torch.empty(1, device="cpu"))


def other_holders(x: torch.Tensor) -> int:
    """Return how many other tensors, arrays and storage objects hold the memory of `x`.

    The result means nothing unless `COUNTS_HOLDERS` is true.
    """
    return _references(x) - _REFERENCES_WHEN_ALONE


def _counts_holders() -> bool:
    """Return whether `other_holders` sees each kind of holder come and go."""
    x = torch.empty(2, dtype=torch.uint8, device="cpu")
    counts, holders = [other_holders(x)], []
    for make in (lambda: x[1:], x.detach, x.untyped_storage):
        holders.append(make())
        counts.append(other_holders(x))
    holders.clear()
    return [*counts, other_holders(x)] == [0, 1, 2, 3, 0]


COUNTS_HOLDERS = _counts_holders()


# Tensor subclasses

# A context that does what `without_subclass_hooks` does. It is for autograd's callbacks, after
# which PyTorch restores the setting even if Ctrl-C has kept the block from doing so.
subclass_hooks_off = torch._C.DisableTorchFunctionSubclass


def without_subclass_hooks(f: Callable[P, T]) -> Callable[P, T]:
    """Make PyTorch ignore the `__torch_function__` of tensor subclasses while `f` runs."""

    @functools.wraps(f)
    def call(*args: P.args, **options: P.kwargs) -> T:
        guard = torch._C.DisableTorchFunctionSubclass()
        try:
            with guard:
                return f(*args, **options)
        except KeyboardInterrupt:  # which may have come just before the block's own exit
            guard.__exit__(None, None, None)
            raise

    return call


def call_without_subclass_hooks(
    f: Callable[..., T], args: Sequence[object], options: Mapping[str, object]
) -> T:
    """Call `f` as `without_subclass_hooks` would, in a way that `torch.compile` can trace."""
    with torch._C.DisableTorchFunctionSubclass():
        return f(*args, **options)


def hooks_after_accumulation(leaf: torch.Tensor) -> Collection[object]:
    """Return the hooks of `register_post_accumulate_grad_hook`. Subclass hooks must be off."""
    hooks = leaf._post_accumulate_grad_hooks
    return hooks.values() if hooks else ()


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """Return whether `register_hook` has been used on `leaf`. Subclass hooks must be off."""
    return bool(leaf._backward_hooks)


@without_subclass_hooks
def remove_hooks_after_accumulation(leaf: torch.Tensor, kind: type) -> None:
    """Take the hooks of class `kind` off `leaf`."""
    hooks = leaf._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if type(hook) is kind]:
        del hooks[key]


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let PyTorch's optimizers and clipping take their fast path for tensors of a subclass."""
    _optimizers_foreach_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


def has_own_dispatch(x: torch.Tensor) -> bool:
    """Return whether the class of `x` has its own kernels, as a fake or quantized one has."""
    return type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_own_hook(kind: type[torch.Tensor]) -> bool:
    """Return whether a subclass of `nn.Parameter` overrides `__torch_function__`."""
    return kind.__torch_function__ is not torch._C._disabled_torch_function_impl


def is_parameter_constructor(frame: FrameType | None) -> bool:
    """Return whether `frame` is `nn.Parameter(x)`, which wants `x.detach()` to keep the class."""
    return frame is not None and frame.f_code is nn.Parameter.__new__.__code__


def is_norm_clipping(frame: FrameType) -> bool:
    """Return whether `frame` is in PyTorch's own `clip_grad_norm_`."""
    in_module = frame.f_globals is vars(nn.utils.clip_grad)
    return in_module and frame.f_code.co_qualname.startswith("clip_grad_norm_")


def is_plain_unscaling(frame: FrameType) -> bool:
    """Return whether `frame` is where a plain `GradScaler` looks for overflow on its rank alone."""
    if frame.f_code is not torch.amp.GradScaler._unscale_grads_.__code__:
        return False
    kind = type(frame.f_locals["self"])  # A subclass may ask the other ranks afterwards.
    return kind.__name__ == "GradScaler" and kind.__module__.startswith("torch.")


# Optimizers


def with_step_hooks(step: Callable[..., T]) -> Callable[..., T]:
    """Wrap an optimizer's `step` as PyTorch would, but at no cost while nothing observes it."""
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @uncompiled
    @functools.wraps(step)
    def entry(self: torch.optim.Optimizer, *args: Any, **options: Any) -> T:
        is_observed = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        # PyTorch wraps the `step` of a subclass by itself, and the hooks must run only once.
        if is_observed and inspect.unwrap(type(self).step) is step:
            return observed(self, *args, **options)
        return step(self, *args, **options)

    entry.hooked = True  # type: ignore[attr-defined]
    return entry


def guard_for(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a quick test of whether its arguments are as many tensors, each like one of these.

    It compares class, type, layout, device, shape, strides and lazy negation, and holds no tensor.
    """
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    classes = [*map(type, tensors)]
    return lambda *given: [*map(type, given)] == classes and guards.check(*given)


def is_schedulers_step(step: object) -> bool:
    """Return whether an optimizer's own attribute `step` is the wrapper that a scheduler sets."""
    return hasattr(step, "_wrapped_by_lr_sched") and not hasattr(inspect.unwrap(step), "__self__")  # type: ignore[arg-type]


def change_class(optimizer: torch.optim.Optimizer, kind: type[torch.optim.Optimizer]) -> None:
    """Make one of PyTorch's optimizers a `kind`, and drop or renew what suits only its class."""
    attributes, reference = vars(optimizer), weakref.ref(optimizer)
    optimizer.__class__ = kind
    attributes.pop("_step_supports_amp_scaling", None)  # with which `GradScaler` would not unscale

    @functools.wraps(kind.step)
    def step(*args: Any, **options: Any) -> Any:
        stepping: Any = reference()
        stepping._opt_called = True
        return kind.step(stepping, *args, **options)

    if "step" in attributes:
        vars(step)["_wrapped_by_lr_sched"], attributes["step"] = True, step


# Modules


def own_weight(module: nn.Module) -> nn.Parameter | None:
    """Return a module's parameter `weight`, or None if it has none or computes it."""
    return module._parameters.get("weight")


def children_of(module: nn.Module) -> dict[str, Any]:
    """Return the dict that holds a module's children, which takes any name and any repeats."""
    return module._modules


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


class Loading(NamedTuple):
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

    def _before_loading(self, loading: Loading) -> None:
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
        self._before_loading(Loading(state, prefix, assigns, missing, errors))
        super()._load_from_state_dict(*args, **options)


# Distributed training


def tensors_in(result: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a module's result, as `DistributedDataParallel` finds them."""
    yield from nn.parallel.distributed._find_tensors(result)  # type: ignore[no-untyped-call]


def running_ddp() -> nn.Module | None:
    """Return the `DistributedDataParallel` whose forward pass is running, if any."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def ddp_expects_sparse(wrapper: Any, parameter: torch.Tensor) -> bool | None:
    """Return whether `DistributedDataParallel` needs a sparse gradient, or None if it needs none.

    It asks the first module that holds the parameter.
    """
    if hasattr(wrapper, "reducer"):
        parameters, expected = wrapper._build_params_for_reducer()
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
    reduced = set(wrapper._build_params_for_reducer()[0])
    if parameters.keys() - wrapper.parameters_to_ignore or reduced & set(parameters.values()):
        raise _unsupported("keep DistributedDataParallel from copying and reducing the tables")


def report_no_statistics(wrapper: nn.Module) -> None:
    """Let a `DistributedDataParallel` that has no reducer be asked for its log, as by Lightning."""
    vars(wrapper)["_get_ddp_logging_data"] = dict


def inputs_on(
    device: torch.device, inputs: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a module's arguments on `device`, moved as `DistributedDataParallel` moves them."""
    if not inputs and not options:
        return inputs, options
    move = vars(nn.parallel.distributed)["_to_kwargs"]
    moved_inputs, moved_options = move(inputs, options, device, False)
    return moved_inputs[0], moved_options[0]


def timeout_of(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """Return how long the collectives of `group` wait on `device`."""
    return group._get_backend(device).options._timeout
