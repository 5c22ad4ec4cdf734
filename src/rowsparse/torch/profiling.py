"""Watches a few training steps, and reports what each table costs and why."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import optimizer as optimizers

from rowsparse.exports import exported_from
from rowsparse.torch import internals
from rowsparse.torch.dense_compat import hook
from rowsparse.torch.dense_compat.gradient import settle
from rowsparse.torch.diagnosis import causes
from rowsparse.torch.diagnosis.causes import Cause
from rowsparse.torch.diagnosis.warning import Line, users_line
from rowsparse.torch.modules.conversion import parameter_names
from rowsparse.torch.modules.table_module import VersionedModule, check_model
from rowsparse.torch.table.store import Store, is_special, store_of, stores_of

_TALL = 10_000  # A parameter with this many rows is reported even if it is not a table.
_LOOKUPS = nn.Embedding, nn.EmbeddingBag, VersionedModule


def _now() -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    return time.perf_counter()


class _Entry:
    """The findings for one parameter.

    A parameter that has not been converted has no store, so its entry serves as its `hook.Owner`.
    """

    def __init__(self, name: str, p: torch.Tensor):
        self.name, self.shape, self.is_converted = name, tuple(p.shape), store_of(p) is not None
        self.is_frozen, self.lock = not p.requires_grad, threading.RLock()
        self.gradient_parts: list[Any] = []  # which stays empty, as do the rules
        self.rules: dict[str, hook.Rule] = {}
        self.rows: list[int] = []  # for each step, the number of rows that had a gradient
        self.unstepped: int | None = None  # that number for a gradient that awaits its step
        self.causes: dict[tuple[Cause, Line | None], None] = {}

    def note(self, cause: Cause, line: Line | None) -> None:
        self.causes[cause, line] = None

    def catch_up_any(self, ids: torch.Tensor) -> None:
        pass

    def flush_for_user(self, cause: Cause | None = None) -> None:
        pass

    def show_gradient(self, weight: torch.Tensor) -> None:
        pass

    def set_gradient(self, weight: torch.Tensor, g: torch.Tensor) -> None:
        weight.grad = g

    def keep_watching(self, weight: torch.Tensor, stays: bool) -> None:
        _release(weight, self)

    def note_use(self, weight: torch.Tensor, node: Any) -> None:
        node.metadata.setdefault(causes.LINE, users_line())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # A copy of the parameter is not profiled.

    def __str__(self) -> str:
        counts = self.rows or ([] if self.unstepped is None else [self.unstepped])
        rows = f"{round(sum(counts) / len(counts)):,} rows a step" if counts else "no gradient"
        state = "converted" if self.is_converted else "not converted"
        text = f"{self.name} ({' x '.join(map(str, self.shape))}): {state}, "
        text += "frozen" if self.is_frozen else rows
        if torch.Size(self.shape).numel() <= causes.SMALL:
            return f"{text}; too small for a dense step to matter"
        if not self.causes:
            return f"{text}; sparse" if counts and self.is_converted else text
        notes = (
            f"{f'at {line} ' if line else ''}{x.reason}. {x.remedy}" for x, line in self.causes
        )
        return f"{text}; dense, because {'. Also '.join(notes)}"


class Report:
    """The result of `profile`. Its text has a line for each table, and then their share of time."""

    def __init__(self, model: nn.Module):
        tables = {internals.own_weight(m) for m in model.modules() if isinstance(m, _LOOKUPS)}
        self._entries = {
            p: _Entry(name or "weight", p)
            for p, name in parameter_names(model).items()
            if not nn.parameter.is_lazy(p) and not is_special(p)
            if p in tables or store_of(p) or (p.ndim and len(p) >= _TALL)
        }
        self._reporters = {x.reporter: x.reporter.seconds for x in stores_of(self._entries)}
        self._start = _now()
        self._end: float | None = None
        self._in_tables = self._in_profile = 0.0  # seconds
        self._began: list[float] = []  # when the running lookups or nodes began

    def __str__(self) -> str:
        total = (self._end or _now()) - self._start - self._in_profile
        in_tables = self._in_tables + self._in_flushes()
        share = min(in_tables / total, 1.0) if total > 0 else 0.0
        bound = f"at most {1 / (1 - share):.1f} times" if share < 0.99 else "many times"
        lines = list(map(str, self._entries.values())) or ["The model has no table."]
        end = f"The tables take about {share:.0%} of the time"
        return "\n".join([*lines, f"{end}, so a step can get {bound} as fast as it is now."])

    def _in_flushes(self) -> float:
        """Return the time so far that was spent in bringing whole tables up to date."""
        return sum(reporter.seconds - before for reporter, before in self._reporters.items())

    def _close(self) -> None:
        self._end = _now()
        self._in_tables += self._in_flushes()
        self._reporters.clear()

    def _watch(self, model: nn.Module, stack: ExitStack) -> None:
        """Register the hooks that measure the model, and have `stack` remove them on exit."""
        for p, entry in self._entries.items():
            if store := store_of(p):
                store.reporter.name = entry.name
                store.reporter.listeners.append(entry.note)
                stack.callback(store.reporter.listeners.remove, entry.note)
                if not store.stays_watched:
                    stack.callback(_stop_watching, p, store)
                store.watch_uses(p)
            elif type(p) is nn.Parameter and hook.ATTRIBUTE not in vars(p):
                vars(p)[hook.ATTRIBUTE] = entry
                hook.watch(p, is_behind=False)
                stack.callback(_release, p, entry)
            if p.requires_grad:
                stack.enter_context(p.register_post_accumulate_grad_hook(self._after_gradient))  # type: ignore[no-untyped-call]
        for module in model.modules():
            if isinstance(module, _LOOKUPS):
                stack.enter_context(module.register_forward_pre_hook(self._begin))
                stack.enter_context(module.register_forward_hook(self._after_lookup))
        stack.enter_context(optimizers.register_optimizer_step_pre_hook(self._before_step))
        stack.enter_context(optimizers.register_optimizer_step_post_hook(self._after_step))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, *_: object) -> None:
        self._began.append(_now())

    def _finish(self, *_: object) -> None:
        if self._began:
            self._in_tables += _now() - self._began.pop()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_lookup(self, module: nn.Module, _: object, result: Any) -> None:
        self._finish()
        if node := getattr(result, "grad_fn", None):
            for timed in _nodes_of_lookup(node):
                timed.register_prehook(self._begin)
                internals.register_blind_hook(timed, self._finish)

    @internals.without_subclass_hooks
    def _after_gradient(self, p: torch.Tensor) -> None:
        start, entry = _now(), self._entries[p]
        if (g := p.grad) is not None:
            entry.unstepped = _count_rows(g)
            if not entry.is_converted:
                uses = [] if g.is_sparse else causes.dense_uses(p)
                for cause, line in uses or [(causes.INDEXING, None)]:
                    entry.note(causes.NOT_CONVERTED if cause is causes.INDEXING else cause, line)
        self._in_profile += _now() - start

    @internals.without_subclass_hooks
    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._begin()
        for p in _stepped(optimizer):
            if (entry := self._entries.get(p)) and entry.unstepped is not None:
                entry.rows.append(entry.unstepped)
                entry.unstepped = None

    @internals.without_subclass_hooks
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Charge the tables with a part of the step's time, in proportion to the values changed."""
        sizes = {p: self._values_changed(p) for p in _stepped(optimizer)}
        share = sum(sizes.get(p, 0) for p in self._entries) / max(sum(sizes.values()), 1)
        if self._began:
            self._in_tables += share * (_now() - self._began.pop())

    def _values_changed(self, p: torch.Tensor) -> int:
        entry, g = self._entries.get(p), p.grad
        if g is not None and g.is_sparse and entry and not entry.causes:
            return internals.coo_values(g).numel()
        return p.numel()


def _stop_watching(p: torch.Tensor, store: Store) -> None:
    store.keep_watching(p, store.stays_watched and bool(store.followers or store.rules))


def _release(p: torch.Tensor, entry: _Entry) -> None:
    if vars(p).get(hook.ATTRIBUTE) is entry:  # It may have been converted meanwhile.
        hook.unwatch(p)
        del vars(p)[hook.ATTRIBUTE]


def _stepped(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _nodes_of_lookup(node: Any) -> list[Any]:
    """Return the nodes from a lookup's result back to those that lead to a parameter."""
    sources = [source for source, _ in node.next_functions if source is not None]
    if any(hasattr(source, "variable") for source in sources):
        return [node]
    return list(dict.fromkeys(x for source in sources for x in _nodes_of_lookup(source)))


def _count_rows(g: torch.Tensor) -> int:
    """Return the number of rows that a sparse gradient stores, or in which a dense one is not 0."""
    if g.is_sparse:
        return len(internals.coo_indices(settle(g))[0].unique())  # type: ignore[no-untyped-call]
    return int(g.to_dense().unsqueeze(-1).flatten(1).any(1).sum())


@exported_from("rowsparse.torch")
@contextmanager
def profile(model: nn.Module) -> Iterator[Report]:
    """Watch the training steps inside a `with` block, and report on the model's tables.

    The model may be converted or not, and no result changes. Run a few steps before the block, so
    that compilation is not timed, and at least three inside it. It silences `DenseStepWarning`.

    Args:
        model: The module that is being trained.

    Returns:
        A context manager that yields the report. `str(report)` has a line for each table and for
        each other parameter of 10,000 rows or more: its name and shape, whether it is converted,
        the rows that get a gradient in a step, and what made it dense, with the line and a remedy.
        It ends with the share of the time that the tables' lookups, gradients and updates take.

    Raises:
        TypeError: On entry, if `model` is not a `torch.nn.Module`.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> model = rst.convert(torch.nn.ModuleDict({"item": torch.nn.Embedding(100_000, 2)}))
        >>> with rst.profile(model) as report:
        ...     model["item"](torch.tensor([7, 3, 7])).sum().backward()
        >>> str(report).splitlines()[0]
        'item.weight (100000 x 2): converted, 2 rows a step; sparse'
    """
    check_model(model)
    report = Report(model)
    with ExitStack() as stack:
        report._watch(model, stack)
        try:
            yield report
        finally:
            report._close()
