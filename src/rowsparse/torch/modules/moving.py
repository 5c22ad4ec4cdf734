"""Moves the tables of an existing model into the files of a folder."""

from collections.abc import Mapping, Sequence

import torch

from rowsparse.backends.interrupts import complete
from rowsparse.torch import internals
from rowsparse.torch.table.memory import fill_file, folder_of, new_rows
from rowsparse.torch.table.store import Store, store_of


@internals.without_subclass_hooks
def move_to_folder(
    tables: Mapping[torch.Tensor, str], others: Sequence[torch.Tensor], folder: str
) -> None:
    """Give each table a file, and move the state of its optimizers there too.

    Every file for rows is reserved before any table moves. Each table is valid at every moment.

    Args:
        tables: The parameters, each with what a message calls it.
        others: Further tensors. One that is a table's very rows moves with them, and so stays tied.
        folder: An absolute path.
    """
    by_storage: dict[int, list[torch.Tensor]] = {}
    for x in dict.fromkeys([*tables, *others]):
        if _is_in_memory(x) and x.numel():
            by_storage.setdefault(x.untyped_storage().data_ptr(), []).append(x)
    ties: list[list[torch.Tensor]] = []
    moving: set[torch.Tensor] = set()
    for p, title in tables.items():
        if not _is_in_memory(p):
            raise ValueError(
                f"only a plain tensor on the CPU can move to a folder, but {title} is a "
                f"{type(p).__name__} on {p.device}"
            )
        if p.numel() and p not in moving and folder_of(p) != folder:
            ties.append(_tied_to(p, by_storage[p.untyped_storage().data_ptr()], title))
            moving.update(ties[-1])
    files = [new_rows(p.shape, p.dtype, p.device, folder) for p, *_ in ties]
    for tied in ties:
        _move(tied, files.pop(0))
    for p in tables:
        if store := store_of(p):
            for optimizer in list(store.followers):
                store.move_state_beside(p, optimizer)


def _is_in_memory(x: torch.Tensor) -> bool:
    is_special = torch.nn.parameter.is_lazy(x) or internals.has_own_dispatch(x) or x.is_nested
    return not is_special and x.is_cpu and x.layout is torch.strided


def _span(x: torch.Tensor) -> tuple[int, int]:
    """Return the address of the first element of `x`, and that after its last."""
    last = sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def _tied_to(p: torch.Tensor, neighbours: list[torch.Tensor], title: str) -> list[torch.Tensor]:
    """Return those tensors of its storage that are the rows of `p`. Raise if one is only a part."""
    first, stop = _span(p)
    tied = [x for x in neighbours if max(_span(x)[0], first) < min(_span(x)[1], stop)]
    if not all(x.is_set_to(p) and x.dtype == p.dtype for x in tied):
        raise ValueError(
            f"{title} shares memory with a tensor of another shape or layout, which would not "
            "follow it into the folder; give one of the two a copy"
        )
    return tied


def _move(tied: list[torch.Tensor], rows: torch.Tensor) -> None:
    """Fill `rows` from the tensors, which all have the same memory, and make it theirs."""
    store = store_of(tied[0]) or Store()
    with store.lock:
        store.flush()
        fill_file(rows, tied[0])

        def swap() -> None:
            for x in tied:
                with torch.inference_mode(x.is_inference()):  # which the new memory must match
                    empty = torch.empty(0, dtype=x.dtype, device=x.device)
                    x.data = empty.set_(rows.untyped_storage(), 0, rows.shape, rows.stride())
            store.source = None

        complete(swap)
