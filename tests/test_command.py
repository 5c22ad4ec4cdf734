"""Tests `rowsparse inspect`."""

import json
import subprocess
import sys

import numpy as np
import pytest

import rowsparse as rs
from rowsparse import mxnet as mx
from rowsparse.__main__ import main
from tests.support.paths import ROOT


def inspected(capsys, *arguments):
    assert main(["inspect", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def by_name(summary):
    return {x.pop("name"): x for x in summary["arrays"]}


@pytest.fixture
def job(tmp_path):
    rst = pytest.importorskip("rowsparse.torch")
    model = pytest.importorskip("tests.support.published").build()
    rst.save_checkpoint(tmp_path, model, extra=np.ones(2))
    for dtype in ("float32", "float16"):
        rst.publish(model, tmp_path, dtype=dtype)
    rs.save(tmp_path / "arrays", {"a": [rs.RowSparseArray(np.ones((1, 2)), [3], (9, 2))]})
    return tmp_path


def test_a_folder_with_a_checkpoint_and_versions(job, capsys):
    checkpoint, first, second = inspected(capsys, job, "--verify")
    keyed = {"shape": [3, 2], "dtype": "float32", "bytes": 24, "keys": 3}
    assert by_name(checkpoint)["model.keyed.weight"] == by_name(first)["keyed"] == keyed
    assert by_name(second)["fixed"] == {"shape": [3, 2], "dtype": "float16", "bytes": 12}
    assert (checkpoint["format"], first["version"], second["version"]) == (2, 1, 2)
    assert main(["inspect", str(job)]) == 0
    assert "model.keyed.weight 3 x 2 float32 3 24" in " ".join(capsys.readouterr().out.split())


def test_files_of_arrays(tmp_path, capsys):
    rs.save(tmp_path / "ours", {"a": [rs.RowSparseArray(np.ones((1, 2)), [3], (9, 2))]})
    mx.nd.save(str(tmp_path / "theirs"), {"w": mx.nd.ones((2, 3))})
    (ours,), (theirs,) = (inspected(capsys, tmp_path / x, "--verify") for x in ("ours", "theirs"))
    sparse = {"shape": [9, 2], "dtype": "float64", "bytes": 24, "stype": "row_sparse"}
    assert by_name(ours) == {"a/0": sparse} and by_name(theirs)["w"]["shape"] == [2, 3]
    assert ours["checksums"] and not theirs["checksums"]


def test_damage_is_status_1_and_names_the_file(job, capsys):
    for path in (x for x in job.iterdir() if x.stat().st_size):
        good = path.read_bytes()
        for damaged in (good[:-1] + bytes([good[-1] ^ 1]), good[:-1]):
            path.write_bytes(damaged)
            assert main(["inspect", str(path if path.name == "arrays" else job), "--verify"]) == 1
            assert path.name in capsys.readouterr().err
        path.write_bytes(good)
    (job / "empty").mkdir()
    for name in ("empty", "missing"):
        assert main(["inspect", str(job / name)]) == 1 and name in capsys.readouterr().err


def test_it_reads_what_release_0_3_0_stored_without_pytorch():
    code = "import runpy, sys; sys.modules['torch'] = None\n"
    code += "runpy.run_module('rowsparse', run_name='__main__')"
    for name, text in (("checkpoint", "format 1"), ("published-int8", "int8")):
        path = ROOT / "tests/releases/0.3.0" / name
        command = [sys.executable, "-c", code, "inspect", path, "--verify"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert text in result.stdout and "verified" in result.stdout and not result.stderr
