"""Builds the stacks of an `EmbeddingCollection`, and saves and loads them table by table."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from rowsparse.backends.interrupts import complete_in_turn
from rowsparse.torch import internals
from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag
from rowsparse.torch.nn.stacked import InStack, class_in_stack
from rowsparse.torch.table.store import flush, is_special


def stack(tables: Mapping[str, Any]) -> tuple[nn.ModuleList, dict[str, InStack]]:
    """Copy the weights of fixed tables that are alike into one stack each.

    Returns the stacks, and each table as a module on its rows in one. The stacks' order is that of
    their first tables, and must stay so: an optimizer's saved state goes by it.
    """
    alike: dict[object, list[Any]] = {}
    first_user: dict[torch.Tensor, Any] = {}
    for module in tables.values():
        weight, limit = module.weight, (module.max_norm, module.norm_type)
        if (first := first_user.get(weight)) is None:
            first_user[weight] = module
            kind = weight.shape[1], weight.dtype, weight.device, weight.requires_grad, _mode(module)
            alike.setdefault((kind, limit, module.scale_grad_by_freq), []).append(module)
        elif limit != (first.max_norm, first.norm_type):
            raise ValueError("tables that share a weight must have one max_norm and norm_type")
    stacks = nn.ModuleList()
    places: dict[torch.Tensor, tuple[Embedding, int]] = {}
    for modules in alike.values():
        stacks.append(whole := _joined(modules))
        places |= {m.weight: (whole, row) for m, row in zip(modules, whole._sections, strict=False)}
    return stacks, {
        name: table_in(*places[module.weight], len(module.weight), _options(module))
        for name, module in tables.items()
    }


def _mode(module: nn.Module) -> str | None:
    return module.mode if isinstance(module, nn.EmbeddingBag) else None


def _options(module: Any) -> dict[str, Any]:
    names = (
        "padding_idx",
        "scale_grad_by_freq",
        *("mode", "include_last_offset") * bool(_mode(module)),
    )
    sparse = getattr(module, "_was_sparse", module.sparse)
    return {"sparse": sparse, **{name: getattr(module, name) for name in names}}


def _joined(modules: Sequence[Any]) -> Embedding:
    first, weights = modules[0], [module.weight for module in modules]
    for weight in weights:
        flush(weight)
    with torch.no_grad():
        values = torch.cat(weights)
    frozen = not first.weight.requires_grad
    whole = Embedding.from_pretrained(values, frozen, None, first.max_norm, first.norm_type)
    return with_sections(whole, [0, *accumulate(map(len, weights))])


def with_sections(whole: Embedding, sections: Sequence[int]) -> Embedding:
    """Make `whole` the stack of tables that have these bounds, and return it."""
    whole._sections = sections
    whole._register()
    return whole


def table_in(whole: Embedding, first_row: int, height: int, options: Mapping[str, Any]) -> InStack:
    """Return the module for some rows of a stack, given the other arguments of its class."""
    kind = EmbeddingBag if "mode" in options else Embedding
    limit: dict[str, Any] = {"max_norm": whole.max_norm, "norm_type": whole.norm_type}
    table: Any = kind(height, whole.weight.shape[1], device="meta", **limit, **options)
    del table.weight
    vars(table).update(_stack_module=whole, _first_row=first_row, training=whole.training)
    table.__class__ = class_in_stack(kind)
    table._register()
    return table


def unstack(tables: Sequence[InStack], copies: bool) -> None:
    """Give tables copies or views of their rows as parameters. Those that shared rows still do."""
    weights: dict[tuple[nn.Module, int, int], nn.Parameter] = {}
    for table in tables:
        if (rows := _place(table)) not in weights:
            whole = table._stack_module.weight
            view = whole.detach()[rows[1] : rows[2]]
            weights[rows] = nn.Parameter(view.clone() if copies else view, whole.requires_grad)
        del table._stack_module, table._first_row
        table.__class__ = type(table).__bases__[1]
        table.weight = weights[rows]  # type: ignore[misc]
        table._remember_description()


def _place(table: InStack) -> tuple[nn.Module, int, int]:
    return table._stack_module, table._first_row, table._first_row + table.num_embeddings


def saved_tables(
    tables: Mapping[str, InStack], saved: Mapping[nn.Module, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return a view of each table's rows, given what a `state_dict` holds for each stack."""
    views = {
        place: _rows_alone(saved[place[0]], *place[1:]) for place in map(_place, tables.values())
    }
    return {name: views[_place(table)] for name, table in tables.items()}


def _rows_alone(whole: torch.Tensor, first: int, stop: int) -> torch.Tensor:
    """Return a view that has a storage of its own size, without which safetensors refuses it."""
    rows = whole[first:stop]
    is_variable = isinstance(whole, nn.Parameter)  # as under `keep_vars`
    if is_variable or is_special(rows) or not (rows.numel() and rows.is_contiguous()):
        return rows
    start = rows.storage_offset() * rows.itemsize
    return rows.new_empty(0).set_(
        rows.untyped_storage()[start : start + rows.nbytes], 0, rows.shape
    )  # type: ignore[call-overload]


@torch.no_grad()
def load_tables(tables: Mapping[str, InStack], loading: internals.Loading) -> dict[nn.Module, Any]:
    """Take the tables out of a `state_dict`, and return each stack's weight with their rows."""
    weights: dict[nn.Module, Any] = {
        table._stack_module: table._stack_module.weight for table in tables.values()
    }
    copies, replaced = [], set()
    for name, table in tables.items():
        (whole, first, stop), key = _place(table), f"{loading.prefix}{name}.weight"
        shape = stop - first, weights[whole].shape[1]
        if (values := loading.state.pop(key, None)) is None:
            loading.missing.append(key)
        elif getattr(values, "shape", None) != shape:
            found = tuple(values.shape) if hasattr(values, "shape") else type(values).__name__
            loading.errors.append(
                f"size mismatch for {key}: the checkpoint has {found}, not {shape}"
            )
        else:
            if loading.assigns and whole not in replaced:
                old, new = weights[whole], values.new_zeros(weights[whole].shape)
                weights[whole] = new if old.is_meta else new.copy_(old)
                replaced.add(whole)
            copies.append(partial(weights[whole].__setitem__, slice(first, stop), values))
    complete_in_turn(copies)
    return weights
