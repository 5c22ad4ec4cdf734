"""Runs each case in each of its layouts: checks it, and measures its time and memory."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from harness import seconds, settings, wanted

from arrays.case import Case, prepared
from arrays.checks import agree, limited_memory, peak_bytes
from arrays.operands import LAYOUTS, Operands

ALLOWANCE = 3e-6  # seconds a call for checks and dispatch, which code written by hand goes without
_TURN = 0.002  # seconds; the harness's usual turn would take hours for this many rows
_SLOW = 0.05  # seconds; a slower call is timed only twice
_SMALLEST_MEASURED = 2e-4  # seconds; a faster call cannot touch enough memory to measure
_MEMORY_NOISE = 8e6  # bytes; resident memory grows by huge pages


@dataclass
class Row:
    case: Case
    layout: str
    ours: float = math.nan
    theirs: float = math.nan
    peer: str = ""
    our_bytes: float = math.nan
    their_bytes: float = math.nan
    problem: str = ""  # an error, or the peer whose result differs

    @property
    def name(self) -> str:
        return f"{self.case.name}, {self.layout}"

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def net_ratio(self) -> float:
        """The ratio after the allowance, which can make a loss a tie but never a win."""
        return self.theirs / max(self.ours - ALLOWANCE, min(self.ours, self.theirs))

    @property
    def wastes_memory(self) -> bool:
        return self.our_bytes > 2 * self.their_bytes + _MEMORY_NOISE


def _once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _time(row: Row, ours: Callable[[], Any], peers: dict[str, Callable[[], Any]]) -> None:
    """Time the sides in turns, but for very slow ones and for peers that are far behind."""
    sides = {"": ours, **peers}
    times = {name: _once(call) for name, call in sides.items()}
    times = {name: min(times[name], _once(call)) for name, call in sides.items()}
    bound = 2.5 * min(times[name] for name in peers) + 1e-4
    again = [x for x in sides if times[x] < _SLOW and (x not in peers or times[x] < bound)]
    medians = seconds([sides[x] for x in again], rounds=3, turn=_TURN, quick_rounds=1)
    times.update(zip(again, medians, strict=True))
    row.ours = times.pop("")
    row.theirs, row.peer = min((value, name) for name, value in times.items())
    if row.ours > _SMALLEST_MEASURED and not settings.quick:
        row.our_bytes = peak_bytes(ours)
        if row.our_bytes > _MEMORY_NOISE:
            row.their_bytes = peak_bytes(peers[row.peer])


def run(case: Case, layout: str, operands: Operands, timed: bool = True) -> Row:
    """Check a case and time it. Whatever goes wrong is recorded in the row."""
    row, peers, side = Row(case, layout), {}, "rowsparse"
    (_, code), *others = case.sides(operands.tensors)
    try:
        with limited_memory(), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            ours = prepared(code, side, operands)
            result = ours()
            for library, code in others:
                side = f"{library} `{code.rpartition('; ')[2]}`"
                peers[side] = prepared(code, library, operands)
                if not agree(result, peers[side]()):
                    row.problem = f"differs from {side}"
            del result
            if timed:
                side = "timing"
                _time(row, ours, peers)
    except Exception as error:
        row.problem = f"{side} raised {type(error).__name__}: {' '.join(str(error).split())[:120]}"
    return row


def run_all(cases: list[Case], timed: bool = True) -> Iterator[Row]:
    for name, layout in LAYOUTS.items():
        operands = Operands(layout)
        for case in cases:
            if name in case.layouts and wanted(Row(case, name).name):
                yield run(case, name, operands, timed)
