"""The `explain` function, which reports how a function would be fused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rowsparse.arrays.base import Result
from rowsparse.arrays.types import CSR, DENSE, NUMBER, TRANSPOSES, ArrayType, Shape, array_type
from rowsparse.dtypes import DType
from rowsparse.engine import tree
from rowsparse.engine.calls import public
from rowsparse.engine.graph import Node
from rowsparse.exports import named_in_pickles
from rowsparse.transforms.fusion import Fused
from rowsparse.transforms.symbolic import Argument, Signatures


@named_in_pickles
class Step(NamedTuple):
    """One operator call in an `Explanation`, with the type of its result."""

    op: str
    args: tuple[str, ...]  # "%k" is the result of step k
    shape: Shape
    dtype: DType
    stype: str
    dispatch: str  # "dense", "sparse" or "fallback"
    # The kernels that compute it, counted from 1. A view or arithmetic on scalars has none.
    kernels: tuple[int, ...]


@named_in_pickles
@dataclass(frozen=True, repr=False)
class Explanation:
    """A report of the steps and kernels that `fuse(f)` would run. It prints as a table."""

    steps: list[Step]
    result: Any  # an `ArrayType` in the place of each array that `f` returns
    kernel_count: int
    fallbacks: list[str]  # the text of each `StorageFallbackWarning`

    def __repr__(self) -> str:
        rows = [("", "step", "shape", "dtype", "storage", "dispatch", "kernel")]
        for k, (op, args, shape, dtype, stype, dispatch, kernels) in enumerate(self.steps):
            call, where = f"{op}({', '.join(args)})", ", ".join(map(str, kernels)) or "-"
            rows.append((f"%{k}", call, str(shape), str(dtype), stype, dispatch, where))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        count = f"{self.kernel_count} kernel{'s' * (self.kernel_count != 1)}"
        return "\n".join([*lines, count, *self.fallbacks])


def _user_type(t: ArrayType) -> ArrayType:
    """Return `t` as users see it, where a Python number is dense and a lazy transpose is CSR."""
    stype = CSR if t.stype in TRANSPOSES else DENSE if t.stype == NUMBER else t.stype
    return array_type(t.shape, t.dtype, stype)


@public
def explain(f: Callable[..., Result], *args: Argument, **options: Argument) -> Explanation:
    """Report the type, storage and kernel of each step of `fuse(f)(*args)`, and compute nothing.

    Args:
        f: A function that `fuse` would accept.
        *args: Its positional arguments. Any array among them may be given as an `ArrayType`.
        **options: Its keyword arguments, in which the same is allowed.

    Returns:
        A report that prints as a table. Its attributes are `steps`, `result` (the result's types),
        `kernel_count` and `fallbacks` (the text of each `StorageFallbackWarning`).

    Raises:
        TypeError: If `f` is not callable, or needs an array's values while it is traced.

    Example:
        >>> import rowsparse as rs
        >>> x = rs.ArrayType((1000, 8), "float32", "row_sparse")
        >>> report = rs.explain(lambda x: rs.tanh(x * x), x)
        >>> [step.op for step in report.steps], report.kernel_count, report.result.stype
        (['multiply', 'tanh'], 1, 'row_sparse')
    """
    if not callable(f):
        raise TypeError(f"f must be a function, not {f!r}")
    fused, _ = Signatures(f, Fused, abstract=True)(args, options)
    graph, compiled = fused.graph, fused.compiled
    names = {
        **dict(zip(graph.inputs, graph.names, strict=True)),
        **{
            n: repr(x) if n.type.stype == NUMBER else "constant" for n, x in graph.constants.items()
        },
        **{node: f"%{k}" for k, node in enumerate(compiled.steps)},
    }
    kernels = [launch.steps for launch in compiled.schedule.launches if launch.passes]

    def describe(node: Node) -> Step:
        assert node.op
        sparse = any(_user_type(t).stype != DENSE for t in (node.type, *node.types))
        dispatch = "fallback" if node in graph.warnings else "sparse" if sparse else "dense"
        where = tuple(k for k, steps in enumerate(kernels, 1) if node in steps)
        arguments = tuple(names[arg] for arg in node.args)
        return Step(node.op.name, arguments, *_user_type(node.type), dispatch, where)

    result = tree.unflatten(graph.structure, [_user_type(y.type) for y in graph.outputs])
    return Explanation(list(map(describe, compiled.steps)), result, len(kernels), fused.warnings)
