"""Hands the tensors of a lookup by features to the native call, as `native.py` does for others."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, repeat
from operator import is_, mul
from typing import Any

import torch

from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.memory import empty
from rowsparse.dtypes import DType
from rowsparse.kernels.native_features import NativeFeatures, PooledFeature
from rowsparse.kernels.native_lookup import NativeRead, PooledRows
from rowsparse.torch import internals
from rowsparse.torch.lookup.batch import as_factors, as_ids
from rowsparse.torch.lookup.features import FeatureBatch, Input, Packed
from rowsparse.torch.lookup.plan import LookupPlan
from rowsparse.torch.views import tensor_of

# For each word of a `records.FeatureInput`, its places in a list of such records.
_ALL: Any = records.FeatureInput._make(
    slice(k, None, len(records.FeatureInput._fields)) for k in records.places(records.FeatureInput)
)


class FeatureCall:
    """The `Call` for a lookup by features. Their results follow one another in its own."""

    def __init__(self, plan: LookupPlan, parameters: Sequence[PooledRows], dtype: DType):
        where = {y.place: (k, t) for k, x in enumerate(parameters) for t, y in enumerate(x.tables)}
        features = [PooledFeature(*where[x.table], x.mode) for x in plan.description.features]
        self._call = call = NativeFeatures(parameters, dtype, features)
        self._modes = [x.mode for x in features]
        self._frozen = [f for f, x in enumerate(features) if not parameters[x.parameter].trains]
        self._width = call.widths[0] if len(set(call.widths)) == 1 else 0
        self._last_sizes: list[int] = []
        # For ids alone in shapes that keep coming: a test for those, and the records for them.
        self._known: tuple[Callable[..., bool], list[int]] | None = None

    def run(
        self, parameters: Sequence[int], trains: bool, batch: FeatureBatch, *_: None
    ) -> tuple[torch.Tensor, NativeRead] | None:
        """Return the result and the finished call, or None for the stages."""
        call, inputs, kept = self._call, batch.inputs, list[torch.Tensor]()
        words = self._of_packed(inputs, kept) if type(inputs) is Packed else self._of(inputs, kept)
        if words is None:
            return None
        counts = words[_ALL.bags]
        *words[_ALL.out], size = accumulate(map(mul, counts, call.widths), initial=0)
        *words[_ALL.starts], end = accumulate([n + 1 for n in counts], initial=call.first_start)
        if (sizes := call.measure(sum(words[_ALL.n]), end, size)) is None:
            return None
        shape = (size // self._width, self._width) if self._width else (size,)
        out = tensor_of(empty(shape, call.dtype))
        batch.counts, batch.widths = counts, call.widths
        batch.frozen = self._frozen if trains else ()
        read = call.read(sizes, words, any(words[_ALL.weights]), out.data_ptr(), trains, parameters)
        return None if read is None else (out, read)

    def _of(self, inputs: Sequence[Input], kept: list[torch.Tensor]) -> list[int] | None:
        """Do `_of_each`, or if the ids are like the last ones, only read their addresses."""
        ids, offsets, weights, _ = zip(*inputs, strict=True)
        are_alone = all(map(is_, offsets + weights, repeat(None)))
        if not (are_alone and {*map(type, ids)} == {torch.Tensor}):
            return self._of_each(inputs, kept)
        if (known := self._known) and known[0](*ids):
            (words := known[1].copy())[_ALL.ids] = addresses = [*map(torch.Tensor.data_ptr, ids)]
            if all(addresses):
                return words
        if (found := self._of_each(inputs, kept)) is not None:
            if found[_ALL.n] == self._last_sizes and all(map(is_, ids, kept)):
                self._known = internals.guard_for(ids), found.copy()
            self._last_sizes = found[_ALL.n]
        return found

    def _of_each(self, inputs: Sequence[Input], kept: list[torch.Tensor]) -> list[int] | None:
        """Return the features' records, or None for the stages. `kept` gets what they point to."""
        words: list[int] = []
        for (given, offsets, weights, has_end), mode in zip(inputs, self._modes):  # noqa: B905
            if (ids := as_ids(given)) is None:
                return None
            kept.append(ids)
            bags = n = ids.numel()
            bounds = count = factors = factor_size = 0
            if offsets is not None:
                if (offsets := as_ids(offsets)) is None or not ids.ndim == offsets.ndim == 1:
                    return None
                if not (bounds := offsets.data_ptr()) or not (count := offsets.numel()):
                    return None
                kept.append(offsets)
                bags = count - has_end
            elif mode:
                if len(shape := ids.shape) != 2:
                    return None
                bags = shape[0]
            if weights is not None:
                weights = as_factors(weights)
                if weights is None or mode != "sum" or weights.shape != ids.shape:
                    return None
                kept.append(weights)
                factors, factor_size = weights.data_ptr(), weights.itemsize
            if not (address := ids.data_ptr()) and n:
                return None
            words += address, n, bounds, count, 0, bags, factors, factor_size, 0, 0
        return words

    def _of_packed(self, packed: Packed, kept: list[torch.Tensor]) -> list[int] | None:
        """Do `_of_each` without making a tensor for each feature."""
        ids, offsets, factors, size = as_ids(packed.ids), as_ids(packed.offsets), 0, 0
        if ids is None or offsets is None or not (address := ids.data_ptr()):
            return None
        kept += ids, offsets
        if packed.weights is not None:
            if (weights := as_factors(packed.weights)) is None or {*self._modes} != {"sum"}:
                return None
            kept.append(weights)
            factors, size = weights.data_ptr(), weights.itemsize
        words, bounds, word = list[int](), offsets.data_ptr(), records.WORD
        for mode, (bag, last), (first, stop) in zip(  # noqa: B905
            self._modes, pairwise(packed.firsts), pairwise(packed.bounds)
        ):
            n, count = stop - first, last - bag if mode else 0
            words += address + word * first, n, bounds + word * bag, count, first
            words += count if mode else n, factors + size * first, size, 0, 0
        return words
