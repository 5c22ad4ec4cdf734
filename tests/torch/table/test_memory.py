"""Tests tables whose rows live in the files of a folder."""

import copy
import ctypes
import errno
import gc
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.table.memory import folder_of
from tests.support.embeddings import step
from tests.support.paths import ROOT
from tests.support.processes import start_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and files")


def files_in(folder):
    """Return the inodes of the files in `folder` that this process maps."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if f"{folder}/" in line}


def collection(folder):
    torch.manual_seed(0)
    return rst.EmbeddingCollection(
        [
            rst.Embedding(50, 3, padding_idx=1, folder=folder),
            rst.EmbeddingBag.from_pretrained(torch.randn(50, 3), False, folder=folder),
            rst.DynamicEmbedding(3, folder=folder),
            rst.DynamicEmbeddingBag(2, capacity=20, folder=folder),
        ]
    )


@linux_only
def test_results_are_those_in_memory_and_files_go_with_their_tables(tmp_path):
    states = []
    for folder in (None, tmp_path / "new"):
        model = collection(folder)
        optimizer = rst.optim.Adagrad(model.parameters(), initial_accumulator_value=0.5)
        for k, ids in enumerate(torch.randint(50, (9, 8, 4))):
            step(model, optimizer, ids)
            if k == 2:
                model, optimizer = pickle.loads(pickle.dumps(copy.deepcopy((model, optimizer))))
            if k == 5:
                model.double().to("cpu").load_state_dict(model.state_dict())
        states.append(copy.deepcopy(model.state_dict()))
    assert_close(*states)
    assert {folder_of(x) for p, state in optimizer.state.items() for x in (p, state["sum"])} == {
        str(folder)
    }
    gc.collect()
    assert len(files_in(folder)) == 8
    del model, optimizer
    gc.collect()
    assert not files_in(folder) and not os.listdir(folder)


def test_bad_folders_and_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for error, options in [
        (TypeError, {"folder": 3}),
        (ValueError, {"folder": "s3://bucket/run"}),
        (OSError, {"folder": tmp_path / "file"}),
    ]:
        for make in (
            lambda **x: rst.Embedding(3, 2, **x),
            lambda **x: rst.DynamicEmbedding(2, **x),
        ):
            with pytest.raises(error):
                make(**options)
    table = rst.Embedding(3, 2, folder=tmp_path, device="meta").to_empty(device="cpu")
    with pytest.raises(ValueError, match="folder"):
        table.share_memory()
    assert folder_of(table.weight) == str(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert folder_of(rst.Embedding(3, 2, folder="~/run").weight) == str(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {"eps": 1e-12}), ("SGD", {"momentum": 0.9, "weight_decay": 0.01})],
)
def test_no_step_writes_a_row_that_was_never_touched(name, options, tmp_path):
    torch.manual_seed(0)
    table, dense = rst.Embedding(4000, 80, folder=tmp_path), torch.nn.Embedding(9, 80)
    address, before = table.weight.data_ptr(), table.weight.detach().clone()
    dense.weight.data.copy_(before[:9])
    for model, library in ((table, rst.optim), (dense, torch.optim)):
        optimizer = getattr(library, name)(model.parameters(), **options)
        for k in range(600):  # enough for the background catch-up to pass every row twice
            step(model, optimizer, torch.tensor([k % 7 if k > 5 else 7]))
    table.eval()
    assert ctypes.string_at(address, before.nbytes)[8 * 320 :] == before[8:].numpy().tobytes()
    assert_close(table.weight[:9], dense.weight, rtol=2e-3, atol=2e-3)


@linux_only
@pytest.mark.parametrize("allowed", range(3))
def test_a_full_disk_leaves_the_table_usable(allowed, tmp_path, monkeypatch):
    tables = [rst.DynamicEmbedding(2, seed=0, folder=folder) for folder in (tmp_path, None)]
    runs = [(table, rst.optim.Adam(table.parameters())) for table in tables]
    for run in runs:
        step(*run, torch.arange(5))
    calls, reserve = iter(range(9)), os.posix_fallocate

    def reserve_or_fail(*args):
        if next(calls) >= allowed:
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(*args)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "posix_fallocate", reserve_or_fail)
        tables[0](torch.arange(99))
    for run in runs:
        step(*run, torch.arange(3, 40))
    assert_close(*(table.state_dict() for table in tables))


@linux_only
def test_a_table_and_its_state_of_four_times_the_memory(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.support.beyond_memory", tmp_path], cwd=ROOT, check=True
    )


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_leaves_its_parents_rows_alone(tmp_path):
    table, keys = rst.DynamicEmbedding(2, capacity=4, folder=tmp_path), torch.arange(4)
    with torch.no_grad():
        rows = table(keys)
        if not (child := os.fork()):
            os._exit(int(not table(keys + 10).any()))
        assert os.waitpid(child, 0)[1] == 0
        assert_close(table(keys), rows)


@linux_only
def test_many_tables_train_with_few_descriptors_and_a_kill_leaves_no_file(tmp_path):
    process = start_python(f"""
        import os, resource, signal, torch, rowsparse.torch as rst
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        tables = [rst.Embedding(4, 2, folder={str(tmp_path)!r}) for _ in range(400)]
        before = tables[-1].weight.detach().clone()
        optimizer = rst.optim.Adam([x.weight for x in tables], lr=1)
        sum(x(torch.arange(4)).sum() for x in tables).backward()
        optimizer.step()
        torch.testing.assert_close(tables[-1].weight.detach(), before - 1)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGKILL, errors
    assert not os.listdir(tmp_path)
