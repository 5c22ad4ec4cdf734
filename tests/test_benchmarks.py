"""Tests that the GPU benchmark keeps what it has measured when a part of it fails."""

import select
import subprocess
import sys

import pytest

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
