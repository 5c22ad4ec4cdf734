"""The native call of `native_lookup.py` for features, which each have their own ids and mode."""

import struct
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from rowsparse.backends.bags import ANY_KEY
from rowsparse.backends.cpu import records
from rowsparse.backends.cpu.batch import PER_THREAD
from rowsparse.backends.cpu.index import Kernels
from rowsparse.backends.cpu.memory import address, empty
from rowsparse.backends.cpu.records import ID_ARRAYS, WORD
from rowsparse.dtypes import INT64, DType
from rowsparse.kernels.native_lookup import MOST_ROWS, NativeLookup, NativeRead, PooledRows, Sizes


class PooledFeature(NamedTuple):
    """One feature of a lookup."""

    parameter: int
    table: int  # among those of the parameter
    mode: str | None


class NativeFeatures(NativeLookup):
    """Looks up features, and writes their results one after another. The modes are the features'.

    Attributes:
        widths: The width of each feature.
        first_start: The least `starts` of a `records.FeatureInput`.
    """

    _module, _kernels = "feature_kernels", Kernels("feature_kernels")

    def __init__(
        self, parameters: Sequence[PooledRows], dtype: DType, features: Sequence[PooledFeature]
    ):
        self._own: list[list[tuple[int, PooledFeature]]] = [[] for _ in parameters]
        for place, feature in enumerate(features):
            self._own[feature.parameter].append((place, feature))
        parameters = [  # One mean is enough to give the terms of the whole gradient factors.
            x._replace(mode="mean" if any(y.mode == "mean" for _, y in own) else own[0][1].mode)
            for x, own in zip(parameters, self._own, strict=True)
        ]
        super().__init__(parameters, dtype, sum(len(x.tables) for x in parameters), True)
        self.widths = [parameters[x.parameter].width for x in features]
        self.first_start = len(features) * len(records.FeatureInput._fields)
        self._is_contiguous, self._inputs = True, struct.Struct(f"{self.first_start}q")
        self._features: dict[bool, tuple[int, object]] = {}  # without weights, and with them

    def _describe(self, any_weights: bool) -> tuple[int, object]:
        """Return the address and the owner of the words that `records.Feature` explains."""
        found = []
        for rows, own in zip(self._parameters, self._own, strict=True):
            for place, (_, t, mode) in own:
                table = rows.tables[t]
                skips = table.has_padding and (mode is not None or table.height == ANY_KEY)
                program = self._program(rows, mode or ("sum" if skips else None), False)
                weighted = self._program(rows, mode, True) if any_weights and mode == "sum" else 0
                found.append(
                    records.Feature(place, t, rows.width, program, weighted, skips, mode == "mean")
                )
        words = np.array([0, *accumulate(map(len, self._own)), *chain(*found)], INT64)
        return self._features.setdefault(any_weights, (address(words), words))

    def measure(self, n: int, starts: int, size: int) -> Sizes | None:
        """Return the sizes of a batch, or None if the stages have to take it or would be faster.

        The batch has `n` ids, its last `records.FeatureInput.starts` ends at `starts`, and its
        result has `size` elements.
        """
        if not (0 < n < MOST_ROWS and 0 < size < MOST_ROWS):
            return None
        work, words = n * self._cost, self._words + ID_ARRAYS * n + starts
        sizes = Sizes(n, 0, (words,), work, work >= 2 * PER_THREAD)
        return None if sizes.is_large and not self.pieces(sizes, True, ()) else sizes

    def read(
        self,
        sizes: Sizes,
        inputs: Sequence[int],
        any_weights: bool,
        out: int,
        trains: bool,
        parameters: Sequence[int],
    ) -> NativeRead | None:
        """Do the work of `run`, given the words of each feature's `records.FeatureInput`."""
        n, _, shape, _, is_large = sizes
        plan = (self._plans.get(False) or self._plan(False))[0]
        features = (self._features.get(any_weights) or self._describe(any_weights))[0]
        memory = empty(shape, INT64) if is_large else np.empty(shape, INT64)
        call = -1, 0, is_large, 0, 1, plan, n, 0, features, 0, 0, any_weights, 0, out, trains
        self._pack(memory, 0, *call, *parameters)
        after_ids = self._words - records.BAG_ARRAYS * self._count + ID_ARRAYS * n
        self._inputs.pack_into(memory, WORD * after_ids, *inputs)  # type: ignore[arg-type]
        return self._launch(memory, sizes, 1)
