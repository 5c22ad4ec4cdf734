"""Makes an operator, or a whole fused function, one node of PyTorch's autograd.

A tensor that needs a gradient enters a call as an `AutogradTracer`. Whatever is applied to it runs
as a compiled graph, whose compiled backward pass is the node's.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeAlias

import torch

from rowsparse.arrays.base import Array, BaseArray, Operand
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, TRANSPOSES, ArrayType
from rowsparse.backends import CurrentBackend, backend, running_on
from rowsparse.backends.dense import DENSE_ARRAYS
from rowsparse.engine import fallback
from rowsparse.engine.calls import current_call
from rowsparse.engine.dispatch import apply, array_operand, plan_for, type_of
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Trace, Tracer
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.shape import expand, transpose
from rowsparse.ops.storage import asarray, with_type
from rowsparse.torch.autograd.accumulation import GradientAccumulator, add_use
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.autograd.sparse_arrays import values_of, with_values
from rowsparse.torch.views import tensor_of, unhooked_views_of
from rowsparse.transforms.aliasing import copy_if_aliased, copy_of
from rowsparse.transforms.compiled_graph import CompiledGraph, Differentiated, graph_of_operator
from rowsparse.transforms.tape import TapeTracer


class AutogradTracer(Tracer):
    """An array that PyTorch's autograd follows.

    Attributes:
        value: The array on the current backend, dense or sparse.
        tensor: The stored values of `value`, as a tensor that requires a gradient.
    """

    __slots__ = ("tensor", "value")

    def __init__(self, value: ConcreteArray, tensor: torch.Tensor):
        self._trace, self._type = _AUTOGRAD, type_of(value)
        self.value, self.tensor = value, tensor

    def _concrete(self, purpose: str) -> ConcreteArray:
        return self.value

    def _untraced(self) -> ConcreteArray:
        return self.value


class _AutogradTrace(Trace):
    """The one trace of all autograd tracers. It is always open, and outside every other trace."""

    def __init__(self) -> None:
        self.level, self.open = -1, True

    def process(self, op: Operator, args: Sequence[Operand]) -> Array:
        graph, warning = _graph_and_warning(op, *map(type_of, args))
        if warning:
            fallback.warn(warning)
        return self.process_graph(graph, args)[0]  # type: ignore[return-value]

    def process_graph(self, graph: CompiledGraph, args: Sequence[Operand]) -> Sequence[Operand]:
        values, local, inputs = list(args), {}, []
        for i, x in enumerate(args):
            if type(x) is AutogradTracer:
                # Autograd follows a sparse array's stored values, so only they get a gradient.
                values[i], local[i] = x.value, x._type.stype != DENSE
                inputs.append(x.tensor)
        if not torch.is_grad_enabled():
            return graph(values)
        passes = graph.differentiated(local, _AutogradPasses).with_all_results
        results: list[Any] = copy_if_aliased(passes.forward.schedule(values), values)
        if passes.differentiable_results:
            tensors = _GraphFunction.apply((passes, args, values, results), *inputs)  # type: ignore[no-untyped-call]
            for n, k in enumerate(passes.differentiable_results):
                results[k] = AutogradTracer(results[k], tensors[n])
        return results[: len(graph.outputs)]


_AUTOGRAD = _AutogradTrace()


@lru_cache(maxsize=4096)
def _graph_and_warning(op: Operator, *types: ArrayType) -> tuple[CompiledGraph, str | None]:
    warning = plan_for(op, *types).warning
    return graph_of_operator(op, *types), warning


class _AutogradPasses(Differentiated):
    """A graph's forward and backward passes, with gradients in the form that autograd needs."""

    def finish(
        self, gradients: list[Array | None], variables: list[TapeTracer]
    ) -> list[Array | None]:
        with fallback.no_fallback_warnings():
            return [
                g if g is None else _fit_gradient(g, x.value)
                for g, x in zip(gradients, variables, strict=True)
            ]

    @cached_property
    def with_all_results(self) -> "_AutogradPasses":
        """The passes that give as outputs all that they keep, which second derivatives need."""
        if len(self.forward.outputs) == len(self.flags):
            return self
        return self.forward.differentiated(self.local, _AutogradPasses).with_all_results

    @cached_property
    def sparse_positions(self) -> list[int]:
        """The positions of the sparse arrays among the inputs and then the results."""
        nodes = [*self.forward.inputs, *self.forward.outputs]
        return [k for k, x in enumerate(nodes) if x.type.stype not in (DENSE, NUMBER)]

    @cached_property
    def inputs_with_row_sparse_gradient(self) -> list[int]:
        """The positions of the dense inputs whose gradient is row-sparse."""
        if self._full_backward is None:
            return []
        graph, found = self._full_backward
        inputs = [i for i, exists in zip(self.local, found, strict=True) if exists]
        pairs = zip(inputs, graph.outputs, strict=True)
        return [i for i, g in pairs if g.type.stype == ROW_SPARSE and not self.local[i]]


def _fit_gradient(g: Array, x: Operand) -> Array:
    """Return the gradient `g` in the shape and type of `x`, and with its pattern if it has one."""
    shape, dtype, stype = type_of(x)
    if stype in TRANSPOSES:
        assert isinstance(x, BaseArray)
        return transpose(_fit_gradient(transpose(g), transpose(x)))
    g = array_operand(g, "g")
    if stype != DENSE:
        return with_type(apply(RESTRICT, g, x), dtype)
    g = asarray(g, DENSE) if type_of(g).stype == CSR else g
    return expand(with_type(g, dtype), shape)


def _tensor_behind(x: Operand) -> torch.Tensor | None:
    """Return the tensor whose values `x` views, if it is traced or a running call was given it."""
    if isinstance(x, AutogradTracer):
        return x.tensor
    context = current_call()
    while context:
        if context.tensor_arguments and id(x) in context.tensor_arguments.sources:
            return values_of(context.tensor_arguments.sources[id(x)])
        context = context.outer
    return None


_Leaves: TypeAlias = dict[int, torch.Tensor]  # the leaves that get a sparse gradient, by position
# A forward pass that has run: the passes, the arguments, their untraced values and the results.
_FinishedCall: TypeAlias = tuple[_AutogradPasses, Sequence[Any], list[Operand], list[Operand]]


class _GraphContext(FunctionContext, Protocol):
    """What `_GraphFunction` keeps for its backward pass."""

    kept: tuple[
        _AutogradPasses,
        list[Any],  # the inputs and then the results, most of them without values
        list[int],  # the place among those of each of `saved_tensors`
        _Leaves,
        dict[torch.Tensor, GradientAccumulator],
        CurrentBackend,
    ]


class _GraphFunction(torch.autograd.Function):
    """The autograd node of a compiled graph, which is made after the forward pass has run.

    Tensors are saved through autograd, which raises if they are changed before the backward pass.
    """

    @staticmethod
    def forward(
        ctx: _GraphContext, call: _FinishedCall, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        passes, args, values, results = call
        leaves: _Leaves = {}
        accumulators = {}
        for i in passes.inputs_with_row_sparse_gradient:
            if (x := args[i].tensor).is_leaf:
                leaves[i] = x
                if x not in accumulators:
                    accumulators[x] = add_use(ctx, x)
        count, everything, outputs = len(args), values + results, {}
        for k in passes.differentiable_results:
            outputs[count + k] = tensor_of(values_of(results[k]))
        # Of what the backward pass does not read, only the pattern of a sparse array is kept.
        kept: list[Any] = [None] * len(everything)
        for k in passes.sparse_positions:
            kept[k] = with_values(everything[k], None)
        saved = {}
        for k in passes.read_by_backward:
            tensor = _tensor_behind(args[k]) if k < count else outputs.get(k)
            if tensor is not None:
                saved[k] = tensor
            else:  # Autograd cannot notice a change in an argument that is no tensor.
                kept[k] = copy_of(everything[k]) if k < count else everything[k]
        ctx.save_for_backward(*saved.values())
        ctx.kept = passes, kept, list(saved), leaves, accumulators, backend()
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    @uncompiled
    def backward(
        ctx: _GraphContext, *given: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        passes, kept, saved_positions, leaves, accumulators, device = ctx.kept
        # The heads follow the inputs and the results. What stays None is never read.
        count, values = len(kept), kept + [None] * len(passes.flags)
        places, tensors = list(saved_positions), list(ctx.saved_tensors)
        for n, k in enumerate(passes.differentiable_results):
            if (head := given[n]) is not None:
                values[count + k] = kept[len(passes.forward.inputs) + k]  # for its pattern
                places.append(count + k)
                tensors.append(head.to_dense().contiguous())
        with running_on(device):
            is_recorded = torch.is_grad_enabled()
            # The forward pass has caught up the rows that are read.
            for n, view in enumerate(unhooked_views_of(tensors)):
                k, tensor = places[n], tensors[n]
                x = view if values[k] is None else with_values(values[k], view)
                values[k] = AutogradTracer(x, tensor) if is_recorded and tensor.requires_grad else x
            gradients = copy_if_aliased(passes.backward(values[:count], values[count:]), values)
            # Only a leaf gets a sparse gradient, since most of PyTorch's functions refuse one.
            results, found = {}, {}
            for n, (i, local) in enumerate(passes.local.items()):
                g = found[i] = gradients[n]
                results[i] = None if g is None or i in leaves else _dense_tensor(g, local)
            for leaf, accumulator in accumulators.items():
                inputs = [i for i, x in leaves.items() if x is leaf]
                parts = [g for i in inputs if (g := found[i]) is not None]
                results[inputs[0]] = accumulator.gradient(ctx, parts)
            return None, *results.values()


def _dense_tensor(g: Array, sparse_input: bool) -> torch.Tensor:
    """Return an input's gradient as a dense tensor: for a sparse input, that of its values."""
    if isinstance(g, DENSE_ARRAYS):
        return tensor_of(g)
    g = g if sparse_input else asarray(g, DENSE)
    return g.tensor if isinstance(g, AutogradTracer) else tensor_of(values_of(g))
