"""Tests the benchmarks' own checks, and that they keep their rows when a part of them fails."""

import importlib
import select
import subprocess
import sys
from pathlib import Path

import pytest

import rowsparse as rs
from benchmarks.harness import rows_printed_by


@pytest.mark.parametrize(
    ("end", "limit", "failure"),
    [
        ("pass", 60, ""),
        ("os._exit(3)", 60, "failed with status 3"),
        ("signal.pause()", 0.5, "ran out of time"),
    ],
)
def test_rows_outlive_their_process(end, limit, failure, monkeypatch):
    communicate = subprocess.Popen.communicate

    def after_the_first_output(process, *args, **options):
        """Start the time limit only once the process has printed, however slowly it starts."""
        select.select([process.stdout], [], [])
        return communicate(process, *args, **options)

    monkeypatch.setattr(subprocess.Popen, "communicate", after_the_first_output)
    code = f"""import os, signal; print('noise\\n["a", "1"]', flush=True); {end}"""
    rows, found = rows_printed_by([sys.executable, "-S", "-c", code], limit)
    assert (rows, found) == ([["a", "1"]], failure)


@pytest.fixture
def arrays(monkeypatch):
    """The section `arrays`, imported as `run.py` imports it."""
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("arrays")


def run_small(arrays, case):
    operands = arrays.operands.Operands(arrays.operands.LAYOUTS["small"])
    return arrays.timing.run(case, "small", operands, timed=False)


def test_every_public_name_has_a_case(arrays):
    assert arrays.surface.uncovered(arrays.CASES) == []


def test_a_name_without_a_case_stops_the_benchmark(arrays, monkeypatch):
    monkeypatch.setattr(rs, "__all__", [*rs.__all__, "sinh"])
    monkeypatch.setattr(rs.CSRArray, "trace", lambda self: 0, raising=False)
    monkeypatch.setattr(rs.RowSparseArray, "__mod__", lambda self, other: 0, raising=False)
    with pytest.raises(SystemExit, match=r"CSRArray\.trace.*RowSparseArray\.__mod__.*rs\.sinh"):
        arrays.measured()


@pytest.mark.parametrize("name", ["A + B", "R + Q", "R * 2", "A[rows]", "d/dv A @ v", "R[:100]"])
def test_small_cases_agree_with_their_peers(arrays, name):
    (case,) = (case for case in arrays.CASES if case.name == name)
    assert case.peers and run_small(arrays, case).problem == ""


@pytest.mark.parametrize(
    ("ours", "library", "peer", "problem"),
    [
        ("A + B", "SciPy", "A + 1.1 * B", "differs"),
        ("A", "SciPy", "B", "differs"),
        ("R", "NumPy", "Rows(Rd, Ri + 1)", "differs"),
        ("R * 2", "PyTorch", "Rd * 3", "differs"),
        ("X", "NumPy", "X * np.nan", "differs"),
        ("np.empty(2**50)", "NumPy", "X", "MemoryError"),
    ],
)
def test_a_wrong_or_failing_case_becomes_a_row(arrays, ours, library, peer, problem):
    row = run_small(arrays, arrays.case.Case(ours, ours, [(library, peer)], ["small"], None))
    assert problem in row.problem
    assert row.problem in arrays.report.text([row])
