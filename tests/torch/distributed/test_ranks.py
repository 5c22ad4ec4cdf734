"""Runs the checks of `tests.support.ranks` in real processes, over gloo."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import rowsparse.torch as rst
from tests.support import jobs
from tests.support.paths import ROOT

ENV = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def run(folder, size, *checks, killed=False, hosts=None):
    command = [sys.executable, "-m", "tests.support.ranks", folder]
    ranks = [
        subprocess.Popen([*host, *command, str(k), str(size), *checks], cwd=ROOT, env=ENV)
        for k, host in enumerate(hosts or [[]] * size)
    ]
    try:
        codes = [rank.wait(timeout=240) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [-signal.SIGKILL * killed, *[0] * (size - 1)]


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_together_equal_one_process(size, tmp_path):
    checks = "all_reduce training tables_only sharded_options unusual_models bad_input"
    orders = "tables_in_different_orders", "collectives_have_one_order_across_groups"
    run(
        tmp_path,
        size,
        *checks.split(),
        "collections_with_shards",
        "shards_refuse_pytorchs_operators",
        "norms_of_a_sharded_table",
        "scalers_with_shards",
        "one_rank_makes_extra_tables",
        *orders,
        "shards_equal_one_process",
        "collectives_do_not_grow_with_the_tables",
        "shard_takes_the_values_of_rank_0",
        "sharded_keys_are_changed_together",
        "shard_refuses_on_every_rank",
        "a_sampled_softmax_over_shards",
        "shards_are_published_together",
    )


def test_pytorchs_own_wrapper(tmp_path):
    run(tmp_path, 3, "pytorchs_own_wrapper", "dynamic_tables_refuse")


@pytest.mark.parametrize("size", [1, 4])
def test_all_reduce_by_other_routes(size, tmp_path):
    run(tmp_path, size, "all_reduce" if size > 1 else "training")


def test_a_killed_run_resumes_under_another_number_of_ranks(tmp_path):
    run(tmp_path, 2, "save_first_steps", "save_until_killed", killed=True)
    rst.load_checkpoint(tmp_path / "killed", table := rst.DynamicEmbedding(64))
    assert len(table.keys()) == 20_000 and len(table(table.keys()).unique()) == 1
    run(tmp_path, 3, "resume_and_save", "save_and_die", killed=True)
    (tmp_path / "store-2").unlink()
    run(tmp_path, 2, "resume", "a_rank_that_stops_answering")
    rst.load_checkpoint(tmp_path / "job", *(last := jobs.start(9)))
    jobs.train(*last, range(10, 15))
    torch.testing.assert_close(jobs.answers(last[0]), jobs.unbroken(15)[1], rtol=1e-6, atol=1e-6)


@pytest.fixture
def hosts():
    """Join two network namespaces by a veth pair, and return the command prefix for each."""

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check).returncode

    names = [f"rowsparse-{os.getpid()}-{k}" for k in range(2)]
    if not shutil.which("ip") or ip(f"netns add {names[0]}", check=False):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for k, name in enumerate(names):
            ip(f"-n {name} address add 192.0.2.{k + 1}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        settings = "GLOO_SOCKET_IFNAME=wire", "RENDEZVOUS=tcp://192.0.2.1:29500"
        yield [["ip", "netns", "exec", name, "env", *settings] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


def test_two_hosts(hosts, tmp_path):
    run(tmp_path, 2, "training", "save_and_die", killed=True, hosts=hosts)
    run(tmp_path, 2, "resume", "a_host_that_vanishes", killed=True, hosts=hosts)
