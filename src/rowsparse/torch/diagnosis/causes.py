"""The causes of a dense step with their remedies, and how each is recognized."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from rowsparse.torch import internals
from rowsparse.torch.diagnosis.warning import DenseStepWarning, Line, users_line

SMALL = 1 << 17  # Up to this many values in a table, a dense step is no slower than a sparse one.
LINE = "rowsparse line"  # the key in a node's metadata for the line that made it

# The nodes of autograd that pick rows, that view some rows or columns, and that are linear.
_PICKS = ("Index", "IndexSelect", "Embedding", "EmbeddingBag", "Gather", "_LookupNode")
_SLICES = ("Slice", "Select")
_LINEAR = ("Sum", "Mean", "Add", "Sub", "Mul", "Div", "Stack", "View", "Squeeze", "ToCopy")


class Cause(NamedTuple):
    """Why a step is dense, and what to do about it."""

    reason: str
    remedy: str


SCORES = Cause(
    "every row is scored, as by a full softmax or a tied output layer",
    "Score a sample of the rows with rst.SampledSoftmaxLoss, or untie the layer",
)
SQUARED_PENALTY = Cause(
    "the loss has the squared norm of the whole table",
    "Use the optimizer's weight_decay, or penalize only the rows that were looked up",
)
PENALTY = Cause(
    "the loss has a penalty on the whole table",
    "Penalize only the rows that were looked up",
)
PROPAGATION = Cause(
    "every row is propagated over a graph",
    "Sample each batch's neighbours, and look up only the nodes of that subgraph",
)
COMPUTED_FIRST = Cause(
    "the whole table is transformed before rows are picked from the result",
    "Look the rows up first, and transform only those",
)
INDEXING = Cause(
    "the weight is indexed, which is sparse only for a tensor of ids under an optimizer of "
    "rst.optim; and not with max_norm, scale_grad_by_freq, create_graph or tensor hooks, nor in a "
    "process group without our DistributedDataParallel",
    "Use rst.optim, or look the ids up in an rst.Embedding or rst.EmbeddingBag itself",
)
COMPILED = Cause(
    "a compiled function indexes the weight or uses the whole table",
    "Run rst.profile without torch.compile to find the use",
)
DATA_PARALLEL = Cause(
    "nn.DataParallel copies the whole table to each GPU, and sums the copies' gradients",
    "Start a process for each GPU, as torchrun does, and use rst.distributed."
    "DistributedDataParallel; or show the program one GPU with CUDA_VISIBLE_DEVICES",
)
OTHER_USE = Cause(
    "the loss uses the whole table", "Look up only the rows that the loss needs, if it allows that"
)
EDIT = Cause(
    "an edit has given most rows a gradient", "Edit only the stored rows, as in grad.values()"
)
DATA = Cause(
    ".data is taken at every step, which has to bring every row up to date",
    "Leave .data out: write w.device or w.shape, or w[0] under torch.no_grad(). If the line is a "
    "library's, override the method that has it. If it applies a constraint, use max_norm",
)
WHOLE_READ = Cause(
    "the whole table or its state is read or written at every step",
    "For a constraint, use max_norm, or apply it only to the rows that were looked up. Log, save "
    "or average less often",
)
NOT_CONVERTED = Cause(
    "it has not been converted",
    "Call rst.convert on the model, or on the parameter if that is bare, and use rst.optim",
)
EVAL = Cause(
    "eval() is called at every step, which brings every row up to date",
    "Call eval() less often, or only on the layers that need it; a fixed table reads the same in "
    "both modes",
)


class Reporter:
    """Tells the user why one table's steps are dense.

    Attributes:
        name: The table's name in the model that was last converted or profiled.
        listeners: The running profiles, which are told of every dense step in place of a warning.
        shape: The table's shape when it was last seen.
        seconds: The time that bringing every row up to date for the user's code has taken.
    """

    def __init__(self) -> None:
        self.name = ""
        self.listeners: list[Callable[[Cause, Line | None], None]] = []
        self.shape, self.seconds = torch.Size(), 0.0
        self._warned: set[Cause | str] = set()

    def report(self, cause: Cause, line: Line | None = None) -> None:
        """Report a dense step, at the calling line unless another is given."""
        line = line or users_line()
        for listener in self.listeners:
            listener(cause, line)
        if not self.listeners and self.shape.numel() > SMALL and cause not in self._warned:
            self._warned.add(cause)
            shape, place = " x ".join(map(str, self.shape)), f" at {line}" if line else ""
            table = f"table {self.name!r} ({shape})" if self.name else f"a table of {shape}"
            message = f"a step of {table} is dense, because{place} {cause.reason}. {cause.remedy}"
            origin = line or Line("rowsparse", 0, "rowsparse")
            warnings.warn_explicit(message, DenseStepWarning, *origin)

    def report_dense_gradient(self, weight: torch.Tensor) -> None:
        """Report the use that made a gradient dense. Call this once autograd has stored that."""
        self.shape = weight.shape
        if self.listeners or (self.shape.numel() > SMALL and "gradient" not in self._warned):
            for cause, line in dense_uses(weight)[: None if self.listeners else 1]:
                self._warned.update([] if self.listeners else ["gradient"])
                self.report(cause, line)


def _roots_of_backward_passes() -> list[Any]:
    """Return the nodes at which the running backward passes have started, in any thread.

    Autograd has no API for that, so they are read from the frames of its `backward` and `grad`.
    """
    entries = {torch.autograd.backward.__code__: "tensors", torch.autograd.grad.__code__: "outputs"}
    outputs: list[Any] = []
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code in entries:
                given = frame.f_locals[entries[frame.f_code]]
                outputs += given if type(given) in (tuple, list) else [given]
    nodes = (x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in outputs)
    return [node for node in nodes if node is not None]


def dense_uses(weight: torch.Tensor) -> list[tuple[Cause, Line | None]]:
    """Return the cause and line of each dense use of `weight` in the running backward pass."""
    with suppress(Exception):  # A change to PyTorch's graph costs the diagnosis, but not the run.
        return _uses_in_graph(weight)
    return [(OTHER_USE, None)]


def _uses_in_graph(weight: torch.Tensor) -> list[tuple[Cause, Line | None]]:
    """Search autograd's graph for dense uses, and pass over nodes that are marked `is_sparse`."""
    users: dict[Any, list[Any]] = {}  # for each node of autograd, those that take its result
    waiting = _roots_of_backward_passes()
    seen = set(waiting)
    while waiting:
        for source, _ in (node := waiting.pop()).next_functions:
            if source is not None:
                users.setdefault(source, []).append(node)
                waiting += [] if source in seen else [source]
                seen.add(source)
    own = [node for node in users if getattr(node, "variable", None) is weight]
    uses = [use for node in own for use in users[node] if not getattr(use, "is_sparse", False)]
    found: dict[tuple[Cause, Line | None], None] = {}
    for use in dict.fromkeys(uses):
        nodes = list(_while_tall(use, users, len(weight)))
        line = next((node.metadata[LINE] for node in nodes if LINE in node.metadata), None)
        found[_cause(nodes, users, len(weight)), line] = None
    ordered = sorted(found, key=lambda use: use[0] is INDEXING)  # Indexing goes last.
    return ordered if own else [(OTHER_USE, None)]


def _result_shape(node: Any) -> Sequence[int]:
    return next(iter(internals.result_shapes(node)), ())


def _while_tall(use: Any, users: dict[Any, list[Any]], height: int) -> Iterator[Any]:
    """Yield `use` and the nodes after it, up to those whose results are smaller than a column."""
    nodes = [use]
    for node in nodes:
        yield node
        if torch.Size(_result_shape(node)).numel() >= height and not _is_scoring(node, height):
            nodes += [user for user in users.get(node, ()) if user not in nodes]


def _is(node: Any, *names: str) -> bool:
    return node.name().partition("Backward")[0] in names


def _is_scoring(node: Any, height: int) -> bool:
    """Return whether a node's result has a score for each row of the table, along its last axis."""
    is_product = _is(node, "Mm", "Addmm", "Bmm", "Mv", "Cdist", "EuclideanDist")
    return is_product and _result_shape(node)[-1] >= height - 1  # Padding may have been cut off.


def _propagates(node: Any) -> bool:
    """Return whether a node sums rows over the edges of a graph."""
    if _is(node, "Mm") and (right := node.next_functions[1][0]) and not node.next_functions[0][0]:
        return _result_shape(right) == _result_shape(node)  # a constant square matrix times rows
    return _is(node, "SparseAddmm", "SparseMmReduceImpl", "IndexAdd", "ScatterAdd", "ScatterReduce")


def _cause(nodes: Sequence[Any], users: dict[Any, list[Any]], height: int) -> Cause:
    """Classify a dense use of a table, given the nodes that `_while_tall` yields for it."""
    picks = [_is(node, *_PICKS, *_SLICES) for node in nodes]
    if _is(nodes[0], "CompiledFunction"):
        return COMPILED
    if _is(nodes[0], "Broadcast"):
        return DATA_PARALLEL
    if any(map(_propagates, nodes)):
        return PROPAGATION
    if any(_is_scoring(node, height) for node in nodes):
        return SCORES
    if _is(next((x for x in nodes if not _is(x, *_SLICES)), nodes[0]), *_PICKS, *_SLICES):
        return INDEXING
    if any(picks[1:]):
        return COMPUTED_FIRST
    products = (
        x for x in nodes if _is(x, "Mm", "Addmm", "Bmm", "LogSoftmax", "Softmax", "Logsumexp")
    )
    if any(_is(x, "Logsumexp") or max(_result_shape(x)) >= height - 1 for x in products):
        return SCORES
    if torch.Size(_result_shape(nodes[-1])).numel() != 1:
        return INDEXING if picks[0] else OTHER_USE
    return SQUARED_PENALTY if _is_squared_norm(nodes, users) else PENALTY


def _is_squared_norm(nodes: Sequence[Any], users: dict[Any, list[Any]]) -> bool:
    """Return whether nodes sum the squares of a table, directly or by squaring its 2-norm."""
    first = nodes[0]
    is_norm = _is(first, "LinalgVectorNorm", "Norm") and internals.order_of(first) == 2
    squares = users.get(first, []) if is_norm else [first]
    later = [user for node in squares for user in users.get(node, ())]
    for node in later:
        later += [user for user in users.get(node, ()) if user not in later]
    is_linear = all(_is(node, *_LINEAR) and not _squares(node) for node in later)
    return bool(squares) and all(map(_squares, squares)) and is_linear


def _squares(node: Any) -> bool:
    if _is(node, "Mul"):
        return node.next_functions[0] == node.next_functions[1]
    return _is(node, "Pow") and internals.order_of(node) == 2
