"""Runs the checks of `tests.support.ranks` in real processes, over gloo."""

import os
import shutil
import subprocess

import pytest
import torch

import rowsparse.torch as rst
from tests.support import capacities, fully_sharded, jobs
from tests.support.rank_processes import Ranks

CHECKS = [
    "all_reduce",
    "training",
    "tables_only",
    "sharded_options",
    "unusual_models",
    "bad_input",
    "collections_with_shards",
    "features_with_shards",
    "shards_refuse_pytorchs_operators",
    "norms_of_a_sharded_table",
    "scalers_with_shards",
    "one_rank_makes_extra_tables",
    "tables_in_different_orders",
    "collectives_have_one_order_across_groups",
    "shards_equal_one_process",
    "collectives_do_not_grow_with_the_tables",
    "shard_takes_the_values_of_rank_0",
    "sharded_keys_are_changed_together",
    "shards_evict_as_one_process",
    "shards_make_room_together",
    "shard_refuses_on_every_rank",
    "a_sampled_softmax_over_shards",
    "shards_are_published_together",
    "top_k_over_shards",
    "checkpoints_of_a_changed_model",
    "the_kind_of_table_in_the_guide_works_everywhere",
    "hooks_of_a_share",
    "initializers_of_a_share",
    "buffers_beside_tables",
    "ranks_at_different_steps",
    "fsdp_equals_one_process",
]


@pytest.fixture(scope="module")
def ranks():
    """Return the groups of two and of three ranks, which the tests share."""
    groups = {size: Ranks(size) for size in (2, 3)}
    yield groups
    for group in groups.values():
        group.close()


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_together_equal_one_process(size, check, ranks, tmp_path):
    ranks[size].run(check, tmp_path)


@pytest.mark.parametrize(
    "check", ["every_use_of_a_share", "a_share_stays_guarded", "pytorchs_optimizers_on_a_share"]
)
def test_a_share_is_never_taken_for_the_table(check, ranks, tmp_path):
    ranks[2].run(check, tmp_path)


def test_our_wrapper_on_groups_of_some_ranks_or_in_another_order(ranks, tmp_path):
    ranks[3].run("wrappers_on_other_groups", tmp_path)


@pytest.mark.parametrize("check", ["pytorchs_own_wrapper", "dynamic_tables_refuse"])
def test_pytorchs_own_wrapper(check, ranks, tmp_path):
    ranks[3].run(check, tmp_path)


@pytest.mark.parametrize(
    ("size", "check"), [(1, "training"), (4, "all_reduce"), (2, "save_and_end")]
)
def test_all_reduce_by_other_routes_and_a_clean_exit(size, check, tmp_path):
    (group := Ranks(size)).run(check, tmp_path)
    codes, logs = group.close()
    assert codes == [0] * size, logs


def test_a_killed_run_resumes_under_another_number_of_ranks(ranks, tmp_path):
    ranks[2].run("save_first_steps", tmp_path)
    ranks[2].run("save_until_killed", tmp_path, killed=True)
    rst.load_checkpoint(tmp_path / "killed", table := rst.DynamicEmbedding(64))
    assert len(table.keys()) == 20_000 and len(table(table.keys()).unique()) == 1
    ranks[3].run("resume_and_save", tmp_path)
    ranks[3].run("save_and_die", tmp_path, killed=True)
    ranks[2].run("resume", tmp_path)
    ranks[2].run("a_rank_that_stops_answering", tmp_path)
    rst.load_checkpoint(tmp_path / "job", *(last := jobs.start(9)))
    jobs.train(*last, range(10, 15))
    torch.testing.assert_close(jobs.answers(last[0]), jobs.unbroken(15)[1], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "check",
    [
        "fsdp_equals_pytorch",
        "fsdp_in_other_layouts",
        "fsdp_state_dicts",
        "fsdp_and_tables_that_skip_a_step",
    ],
)
def test_fsdp_off_the_usual_path(check, ranks, tmp_path):
    ranks[3].run(check, tmp_path)


@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")  # about the tied table
def test_fsdp_resumes_under_another_number_of_ranks_and_alone(ranks, tmp_path):
    ranks[2].run("fsdp_saves_first_steps", tmp_path)
    ranks[3].run("fsdp_resumes_and_publishes", tmp_path)
    for kind, error in (("RowwiseAdam", 1e-9), ("Muon", 0.01)):  # Muon computes in bfloat16.
        rst.load_checkpoint(tmp_path / kind, *(last := fully_sharded.start(False, kind, seed=2)))
        fully_sharded.train(*last, range(4, 6))
        ours, expected = fully_sharded.answers(last[0]), fully_sharded.unbroken(6, kind)[1]
        torch.testing.assert_close(ours, expected, rtol=error, atol=error)


def test_a_full_table_keeps_its_order_under_other_numbers_of_ranks(ranks, tmp_path):
    ranks[2].run("fill_and_save", tmp_path)
    ranks[3].run("resume_full_and_save", tmp_path)
    rst.load_checkpoint(tmp_path / "full", table := rst.DynamicEmbedding(1, capacity=100))
    (new := rst.DynamicEmbedding(1, capacity=100)).load_state_dict(table.state_dict())
    capacities.assert_evicts_in_order(new, capacities.ORDER[10:110])


@pytest.fixture
def hosts():
    """Join two network namespaces by a veth pair, and return ranks of which each has one."""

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
        prefixes = [["ip", "netns", "exec", x, "env", "GLOO_SOCKET_IFNAME=wire"] for x in names]
        yield (group := Ranks(2, prefixes, "tcp://192.0.2.1:29500"))
        group.close()
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


def test_two_hosts(hosts, tmp_path):
    hosts.run("training", tmp_path)
    hosts.run("save_and_die", tmp_path, killed=True)
    hosts.run("resume", tmp_path)
    hosts.run("a_host_that_vanishes", tmp_path, killed=True)
