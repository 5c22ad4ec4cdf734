"""Runs Python code in a fresh interpreter."""

import subprocess
import sys
import textwrap

# A program whose `work()` is large enough to use several threads, and what that call returns.
WORK = """
import numpy as np, rowsparse as rs
def work():
    x = rs.RowSparseArray(np.ones((40_000, 16), "float32"), np.arange(40_000) // 2, (10**9, 16))
    return int(rs.square_sum(x))
"""
ANSWER = str(20_000 * 16 * 4)


def start_python(code, env=None):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        out, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out.strip()
