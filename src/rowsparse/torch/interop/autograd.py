"""Makes an operator, or a whole fused function, one node of PyTorch's autograd."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch

from rowsparse.arrays.base import Array
from rowsparse.arrays.types import CSR, DENSE, NUMBER, ROW_SPARSE, TRANSPOSED, ArrayType
from rowsparse.backends import backend, running_on
from rowsparse.dtypes import FLOATS
from rowsparse.engine import fallback
from rowsparse.engine.calls import current_call
from rowsparse.engine.dispatch import apply, array_operand, plan_for, type_of
from rowsparse.engine.graph import Node
from rowsparse.engine.operator import Operator
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.engine.tracing import Trace, Tracer, untraced
from rowsparse.ops.retain import RESTRICT
from rowsparse.ops.shape import expand, transpose
from rowsparse.ops.storage import asarray, with_type
from rowsparse.torch.interop.accumulation import GradientAccumulator, accumulator_of
from rowsparse.torch.interop.sparse import values_of, with_values
from rowsparse.torch.interop.views import tensor_of, view_of
from rowsparse.transforms.aliasing import copy_if_aliased
from rowsparse.transforms.compiled_graph import CompiledGraph, Differentiated
from rowsparse.transforms.tape import TapeTracer


class AutogradTracer(Tracer):
    """An array whose values are those of `tensor`, which requires a gradient."""

    __slots__ = ("tensor", "value")

    def __init__(self, value: Array, tensor: torch.Tensor):
        self._trace, self._type = _AUTOGRAD, type_of(value)
        self.value, self.tensor = value, tensor

    def _concrete(self, purpose: str) -> Array:
        return self.value

    def _untraced(self) -> Array:
        return self.value


@lru_cache(maxsize=4096)
def _one_step(op: Operator, *types: ArrayType) -> CompiledGraph:
    inputs = tuple(map(Node, types))
    return CompiledGraph(inputs, [Node(op.infer(*types), op, inputs)])


class _Autograd(Trace):
    """Always open, and outside every other trace."""

    def __init__(self) -> None:
        self.level, self.open = -1, True

    def process(self, op: Operator, args: Sequence[Array]) -> Array:
        types = [type_of(x) for x in args]
        if warning := plan_for(op, *types).warning:
            fallback.warn(warning)
        return _one_step(op, *types)(args)[0]

    def process_graph(self, graph: CompiledGraph, args: Sequence[Array]) -> list[Array]:
        values = [x.value if isinstance(x, AutogradTracer) else x for x in args]
        if not torch.is_grad_enabled():
            return graph(values)
        # Autograd follows a sparse array's stored values, so only they get a gradient.
        local = {
            i: x._type.stype != DENSE for i, x in enumerate(args) if isinstance(x, AutogradTracer)
        }
        count, passes = len(graph.outputs), graph.differentiated(local, _Passes)
        to_tables = passes.to_tables
        while len(passes.forward.outputs) > len(graph.outputs):  # for second derivatives,
            graph = passes.forward  # what is kept for the backward pass must be a result
            passes = graph.differentiated(local, _Passes)
        results = copy_if_aliased(passes.forward(values), values)
        if passes.live:
            accumulators = {
                i: accumulator_of(args[i].tensor) for i in to_tables if args[i].tensor.is_leaf
            }
            inputs = [accumulators[i].token if i in accumulators else args[i].tensor for i in local]
            tensors = _CompiledFunction.apply((passes, args, results, accumulators), *inputs)  # type: ignore[no-untyped-call]
            for k, tensor in zip(passes.live, tensors, strict=True):
                results[k] = AutogradTracer(results[k], tensor)
        return results[:count]


_AUTOGRAD = _Autograd()


class _Passes(Differentiated):
    def finish(self, gradients: list[Array], variables: list[TapeTracer]) -> list[Array]:
        with fallback.no_fallback_warnings():
            return [
                g if g is None else _fitted(g, x.value)
                for g, x in zip(gradients, variables, strict=True)
            ]

    @cached_property
    def live(self) -> list[int]:
        """The results that have a gradient."""
        pairs = enumerate(zip(self.flags, self.forward.outputs, strict=False))
        return [
            k
            for k, (flag, y) in pairs
            if flag is not None and y.type.dtype in FLOATS and y.type.stype != NUMBER
        ]

    @cached_property
    def _whole(self) -> tuple[CompiledGraph, list[bool]] | None:
        """The backward pass with every head. If there is none, it is for `backward` to say so."""
        outputs = enumerate(self.forward.outputs[: len(self.flags)])
        try:
            return self.backward_graph(
                tuple(y.type if k in self.live else None for k, y in outputs)
            )
        except TypeError:
            return None

    @cached_property
    def to_tables(self) -> list[int]:
        """The dense inputs whose gradient is row-sparse."""
        if self._whole is None:
            return []
        graph, found = self._whole
        inputs = [i for i, exists in zip(self.local, found, strict=True) if exists]
        pairs = zip(inputs, graph.outputs, strict=True)
        return [i for i, g in pairs if g.type.stype == ROW_SPARSE and not self.local[i]]

    @cached_property
    def read(self) -> list[int]:
        """The inputs and results that the backward pass reads. Others may be changed in place."""
        reads = self._whole[0].schedule.reads if self._whole else ()
        return [
            k for k, x in enumerate([*self.forward.inputs, *self.forward.outputs]) if x in reads
        ]


def _fitted(g: Array, x: Array) -> Array:
    """A gradient in the shape and type of `x`, and with its pattern if it is sparse."""
    if x._type.stype == TRANSPOSED:
        return transpose(_fitted(transpose(g), transpose(x)))
    g = array_operand(g, "g")
    if x._type.stype != DENSE:
        return with_type(apply(RESTRICT, g, x), x.dtype)
    g = asarray(g, DENSE) if type_of(g).stype == CSR else g
    return expand(with_type(g, x.dtype), x.shape)


def _tensor_behind(x: Array) -> torch.Tensor | None:
    if isinstance(x, AutogradTracer):
        return x.tensor
    context = current_call()
    while context:
        if context.tensor_arguments and id(x) in context.tensor_arguments.sources:
            return values_of(context.tensor_arguments.sources[id(x)])
        context = context.outer
    return None


def _operand(like: Array, tensor: torch.Tensor) -> Array:
    view = with_values(like, view_of(tensor))
    return (
        AutogradTracer(view, tensor) if tensor.requires_grad and torch.is_grad_enabled() else view
    )


def _emptied(x: Array) -> Array:
    """What `with_values` needs of `x`."""
    return with_values(untraced(x), None)


def _snapshot(x: Array, budget: int) -> Array:
    """Autograd cannot guard NumPy's arrays, so ids and those within `budget` are copied."""
    if (
        not budget
        or isinstance(x, int | float)
        or (x.dtype in FLOATS and values_of(x).size > budget)
    ):
        return x
    return with_values(x, values_of(x).copy())


class _CompiledFunction(torch.autograd.Function):
    """The forward pass has run by now. Tensors are saved through autograd, which guards them."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.passes, args, results, ctx.accumulators = call
        passes, everything = ctx.passes, [*args, *results]
        outputs = {len(args) + k: tensor_of(values_of(results[k])) for k in passes.live}
        tensors = {
            k: outputs[k] if k in outputs else _tensor_behind(everything[k]) for k in passes.read
        }
        ctx.saved = [k for k, tensor in tensors.items() if tensor is not None]
        ctx.save_for_backward(*(tensors[k] for k in ctx.saved))
        budget = sum(x.numel() for x in outputs.values())
        ctx.values = [
            _snapshot(x, budget * (k < len(args)))
            if k in tensors and tensors[k] is None
            else _emptied(x)
            for k, x in enumerate(everything)
        ]
        ctx.backend = backend()
        ctx.set_materialize_grads(False)
        return tuple(outputs.values())

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[Any, ...]:
        passes, values = ctx.passes, list(ctx.values)
        heads: list[Array] = [None] * len(passes.flags)
        with running_on(ctx.backend):
            for k, head in zip(passes.live, given, strict=True):
                if head is not None:
                    like = values[len(passes.forward.inputs) + k]
                    heads[k] = _operand(like, head.to_dense().contiguous())
            for k, tensor in zip(ctx.saved, ctx.saved_tensors, strict=True):
                values[k] = _operand(values[k], tensor)
            gradients = copy_if_aliased(passes.backward(values, heads), [*values, *heads])
            pairs = zip(passes.local.items(), gradients, strict=True)
            return None, *(
                _delivered(g, ctx.accumulators.get(i), sparse) for (i, sparse), g in pairs
            )


def _delivered(
    g: Array, accumulator: GradientAccumulator | None, sparse: bool
) -> torch.Tensor | None:
    """Only a leaf gets a sparse gradient, since most of PyTorch's own functions refuse one."""
    if accumulator:
        accumulator.add(g)
    if accumulator or g is None:
        return None
    g = g if sparse else asarray(g, DENSE)
    return g.tensor if isinstance(g, AutogradTracer) else tensor_of(values_of(g))
