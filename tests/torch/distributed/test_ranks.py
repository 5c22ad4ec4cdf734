"""Runs the checks of `tests.support.ranks` in real processes, over gloo on loopback."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run(folder, size, *checks, killed=False):
    command = [sys.executable, "-m", "tests.support.ranks", folder]
    ranks = [
        subprocess.Popen([*command, str(k), str(size), *checks], cwd=ROOT, env=ENV)
        for k in range(size)
    ]
    try:
        codes = [rank.wait(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [-signal.SIGKILL * killed, *[0] * (size - 1)]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_together_equal_one_process(size, tmp_path):
    checks = "all_reduce training collection tables_only sharded_options unusual_models bad_input"
    run(tmp_path, size, *checks.split(), "norms_of_a_sharded_table")


def test_pytorchs_own_wrapper(tmp_path):
    run(tmp_path, 3, "pytorchs_own_wrapper", "dynamic_tables_refuse")


@pytest.mark.parametrize("size", [1, 4])
def test_all_reduce_by_other_routes(size, tmp_path):
    run(tmp_path, size, "all_reduce" if size > 1 else "training")


def test_a_killed_run_resumes_under_another_number_of_ranks(tmp_path):
    run(tmp_path, 3, "save_and_die", killed=True)
    run(tmp_path, 2, "resume", "a_rank_that_stops_answering")


def test_the_torchrun_example(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    example = ROOT / "examples" / "distributed.py"
    command = [*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", example, tmp_path / "run"]
    lines = subprocess.check_output(command, env=ENV, text=True, timeout=240).splitlines()
    first, *_, last = (float(line.split()[-1]) for line in lines)
    assert last < first / 2
    assert (tmp_path / "run" / ".metadata").exists()
