"""Converts between row-sparse arrays and the COO tensors that PyTorch holds as gradients."""

from collections.abc import MutableMapping, Sequence

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rowsparse.arrays.pattern import Pattern
from rowsparse.arrays.row_sparse import RowSparseArray, row_sparse
from rowsparse.backends import CPU, backend, running_on
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.ops.add_n import add_n
from rowsparse.torch import internals
from rowsparse.torch.views import backend_for, tensor_of, view_of

# The pattern and height of each gradient that we made on a GPU, by the storage of its ids.
_known_patterns: MutableMapping[torch.UntypedStorage, tuple[Pattern, int]] = WeakIdKeyDictionary()


def coo_of(pattern: Pattern, values: torch.Tensor, height: int) -> torch.Tensor:
    """Return a coalesced COO tensor that takes over `values`.

    It has a copy of the pattern's ids, since PyTorch may change them.
    """
    ids = tensor_of(pattern.indices.copy()[None])
    if backend() is not CPU:
        _known_patterns[ids.untyped_storage()] = pattern, height
    return internals.coo_tensor(ids, values, (height, *values.shape[1:]))


def known_pattern(ids: torch.Tensor, height: int) -> Pattern | None:
    """Return the pattern for the indices of a gradient on a GPU, if we made it for that height."""
    pattern, its_height = _known_patterns.get(ids.untyped_storage(), (None, None))
    return pattern if pattern and its_height == height and ids.shape == (1, pattern.count) else None


def assert_unchanged(known: Sequence[tuple[torch.Tensor, Pattern]]) -> None:
    """Assert on the GPU that ids still equal their patterns, without waiting for the device."""
    for device in {ids.device for ids, _ in known}:
        pairs = [(ids, tensor_of(x.indices)) for ids, x in known if ids.device == device]
        given, made = zip(*pairs, strict=True)
        same = given[0] == made[0] if len(pairs) == 1 else torch.cat(given, 1) == torch.cat(made)
        internals.assert_on_device(
            same.all(), "a gradient's ids were changed in place; make a new tensor"
        )


def rows_of(g: torch.Tensor) -> RowSparseArray:
    """Return a COO tensor with one sparse dimension as a row-sparse array, with its ids checked.

    The array shares the tensor's values, unless they have to be sorted or summed.
    """
    ids, values = internals.coo_indices(g), view_of(internals.coo_values(g))
    if backend() is not CPU and (pattern := known_pattern(ids, len(g))):
        assert_unchanged([(ids, pattern)])
        return row_sparse(values, pattern, len(g))
    return RowSparseArray(values, view_of(ids[0]), g.shape)


@uncompiled
def sum_of(*gradients: torch.Tensor) -> torch.Tensor:
    """Return the coalesced sum of COO tensors of rows, in memory of its own."""
    with running_on(backend_for(gradients[0], "a gradient")):
        total = add_n([rows_of(g) for g in gradients])
        return coo_of(total._pattern, tensor_of(total._data), total.shape[0])
