"""Makes an operator, or a whole fused function, one node of PyTorch's autograd.

A tensor that needs a gradient enters a call as an `AutogradTracer`. Whatever is applied to it runs
as a compiled graph, whose compiled backward pass is the node's.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol, TypeAlias

import torch

from rowsparse.arrays.base import Array, BaseArray, Operand
from rowsparse.arrays.sparse import ConcreteArray
from rowsparse.arrays.types import CSR, DENSE, ROW_SPARSE, TRANSPOSES
from rowsparse.backends import CurrentBackend, backend, running_on
from rowsparse.engine import fallback
from rowsparse.engine.calls import current_call
from rowsparse.engine.dispatch import apply, array_operand, plan_for, type_of
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Trace, Tracer, untraced
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.shape import expand, transpose
from rowsparse.ops.storage import asarray, with_type
from rowsparse.torch.autograd.accumulation import GradientAccumulator, add_use
from rowsparse.torch.autograd.function_context import FunctionContext
from rowsparse.torch.autograd.sparse_arrays import values_of, with_values
from rowsparse.torch.views import tensor_of, unhooked_view_of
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
        types = [type_of(x) for x in args]
        if warning := plan_for(op, *types).warning:
            fallback.warn(warning)
        return graph_of_operator(op, *types)(args)[0]

    def process_graph(self, graph: CompiledGraph, args: Sequence[Operand]) -> Sequence[Operand]:
        values = [x.value if isinstance(x, AutogradTracer) else x for x in args]
        if not torch.is_grad_enabled():
            return graph(values)
        traced = {i: x for i, x in enumerate(args) if isinstance(x, AutogradTracer)}
        # Autograd follows a sparse array's stored values, so only they get a gradient.
        local = {i: x._type.stype != DENSE for i, x in traced.items()}
        count, passes = len(graph.outputs), graph.differentiated(local, _AutogradPasses)
        row_sparse_inputs = passes.inputs_with_row_sparse_gradient
        # For second derivatives, whatever is kept for the backward pass must be a result too.
        while len(passes.forward.outputs) > len(graph.outputs):
            graph = passes.forward
            passes = graph.differentiated(local, _AutogradPasses)
        results = copy_if_aliased(passes.forward(values), values)
        if passes.differentiable_results:
            leaves = {i: x for i in row_sparse_inputs if (x := traced[i].tensor).is_leaf}
            inputs = [x.tensor for x in traced.values()]
            tensors = _GraphFunction.apply((passes, args, results, leaves), *inputs)  # type: ignore[no-untyped-call]
            for k, tensor in zip(passes.differentiable_results, tensors, strict=True):
                results[k] = AutogradTracer(results[k], tensor)
        return results[:count]


_AUTOGRAD = _AutogradTrace()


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


def _refilled(like: Operand | None, tensor: torch.Tensor) -> Array:
    """Return an operand with the pattern of `like` and the values `tensor`, traced if needed."""
    view = with_values(like, unhooked_view_of(tensor))  # the forward pass caught its rows up
    return (
        AutogradTracer(view, tensor) if tensor.requires_grad and torch.is_grad_enabled() else view
    )


_Leaves: TypeAlias = dict[int, torch.Tensor]  # the leaves that get a sparse gradient, by position
# A forward pass that has run: the passes, the arguments, the results and the leaves.
_FinishedCall: TypeAlias = tuple[_AutogradPasses, Sequence[Operand], list[Array], _Leaves]


class _GraphContext(FunctionContext, Protocol):
    """What `_GraphFunction` keeps for its backward pass."""

    passes: _AutogradPasses
    leaves: _Leaves
    accumulators: dict[torch.Tensor, GradientAccumulator]
    values: list[Operand | None]  # the inputs and then the results, most of them without values
    saved_positions: list[int]  # the place in `values` of each of `saved_tensors`
    backend: CurrentBackend


class _GraphFunction(torch.autograd.Function):
    """The autograd node of a compiled graph, which is made after the forward pass has run.

    Tensors are saved through autograd, which raises if they are changed before the backward pass.
    """

    @staticmethod
    def forward(
        ctx: _GraphContext, call: _FinishedCall, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.passes, args, results, ctx.leaves = call
        ctx.accumulators = {x: add_use(ctx, x) for x in dict.fromkeys(ctx.leaves.values())}
        passes, everything = ctx.passes, [*args, *results]
        outputs = {
            len(args) + k: tensor_of(values_of(results[k])) for k in passes.differentiable_results
        }
        tensors = {
            k: tensor
            for k in passes.read_by_backward
            if (tensor := outputs[k] if k in outputs else _tensor_behind(everything[k])) is not None
        }
        ctx.saved_positions = list(tensors)
        ctx.save_for_backward(*tensors.values())
        # Of what the backward pass does not read, only the pattern of a sparse array is kept.
        values: list[Operand | None] = [with_values(untraced(x), None) for x in everything]
        for k in passes.read_by_backward:
            if k not in tensors:
                # Autograd cannot notice a change in an argument that is no tensor.
                values[k] = copy_of(everything[k]) if k < len(args) else everything[k]
        ctx.values, ctx.backend = values, backend()
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    @uncompiled
    def backward(
        ctx: _GraphContext, *given: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        passes, values = ctx.passes, list(ctx.values)
        heads: list[Array | None] = [None] * len(passes.flags)
        with running_on(ctx.backend):
            for k, head in zip(passes.differentiable_results, given, strict=True):
                if head is not None:
                    like = values[len(passes.forward.inputs) + k]
                    heads[k] = _refilled(like, head.to_dense().contiguous())
            for k, tensor in zip(ctx.saved_positions, ctx.saved_tensors, strict=True):
                values[k] = _refilled(values[k], tensor)
            # What is still None in `values` is never read.
            gradients = passes.backward(values, heads)  # type: ignore[arg-type]
            gradients = copy_if_aliased(gradients, [*values, *heads])
            found = dict(zip(passes.local, gradients, strict=True))
            # Only a leaf gets a sparse gradient, since most of PyTorch's functions refuse one.
            results = {
                i: _dense_tensor(g, passes.local[i])
                for i, g in found.items()
                if i not in ctx.leaves
            }
            for leaf, accumulator in ctx.accumulators.items():
                inputs = [i for i, x in ctx.leaves.items() if x is leaf]
                parts = [g for i in inputs if (g := found[i]) is not None]
                results[inputs[0]] = accumulator.gradient(ctx, parts)
            return None, *map(results.get, found)


def _dense_tensor(g: Array | None, sparse_input: bool) -> torch.Tensor | None:
    """Return an input's gradient as a dense tensor: for a sparse input, that of its values."""
    if g is None:
        return None
    g = g if sparse_input else asarray(g, DENSE)
    return g.tensor if isinstance(g, AutogradTracer) else tensor_of(values_of(g))
