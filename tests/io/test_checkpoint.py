"""`rs.save` and `rs.load`."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import (
    BF16,
    FLOATS,
    INTEGERS,
    STORAGES,
    assert_close,
    assert_same_bits,
    random_array,
    rows,
    start_python,
)

import rowsparse as rs

VERSION_1 = Path(__file__).parent / "files" / "version-1.safetensors"


def test_every_storage_and_type(rng, tmp_path):
    arrays = {
        f"{storage} {dtype} {density}": random_array(rng, (6, 4), storage, dtype, density)
        for storage in STORAGES
        for dtype in FLOATS + INTEGERS
        for density in (0, 0.5)
    }
    arrays |= {
        "scalar": np.array(1.5),
        "no width": np.ones((3, 0)),
        "fortran": np.asfortranarray(rng.random((3, 4))),
        "strided": np.arange(10)[::-3],
        "x": rows({1: [1]}, (2, 1)),
        "x/data": np.ones(2),
        "__metadata__": np.array([True]),
        "é\n": random_array(rng, (3, 5), "csr").T,
    }
    rs.save(tmp_path / "a", arrays)
    loaded = rs.load(str(tmp_path / "a"))
    assert list(loaded) == list(arrays)
    for name, x in arrays.items():
        assert_same_bits(loaded[name], x)
    assert loaded["fortran"].flags.writeable


def test_nesting_and_huge_shapes(tmp_path):
    huge = rows({2**62: [1]}, (2**63 - 1, 1))
    rs.save(tmp_path / "a", {"a": {"b": [huge, np.ones(1)], "none": {}}, "epoch": 3, "c": [1, 2]})
    loaded = rs.load(tmp_path / "a")
    assert (loaded["a"]["b"][0].shape, *loaded["a"]["b"][0].indices) == (huge.shape, 2**62)
    assert (loaded["a"]["none"], loaded["epoch"], loaded["c"].tolist()) == ({}, 3, [1, 2])


def test_a_version_1_file_opens_and_resumes():
    saved = rs.load(VERSION_1)
    assert_same_bits(saved["rows"], rows({0: [1, 2], 2: [3, 4]}, (3, 2), BF16))
    assert_same_bits(saved["csr"], rs.asarray(np.array([[0, 5], [6, 0]], np.int8), "csr"))
    # Each optimizer has taken the step {0: 1} at lr 0.1, from weights of zero.
    expected = {
        "SGD": -0.29,
        "Adagrad": -0.1 - 0.1 / 2**0.5,
        "RowwiseAdagrad": -0.1 - 0.1 / 2**0.5,
        "Adam": -0.2,
        "AdamW": -0.1999,
        "Ftrl": -(2 + (2**0.5 - 1) / 2) / (10 + 10 * 2**0.5),
    }
    for name, weight in expected.items():
        params = saved[name]["params"]
        optimizer = getattr(rs.optim, name)(params)
        optimizer.load_state_dict(saved[name]["state"])
        optimizer.step([rows({0: [1]}, (2, 1))])
        assert_close(params[0], [[weight], [0]])


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    rs.save(tmp_path / "a", {"x": np.ones(2)})
    for bad in [{"x": np.ones(2), "y": "text"}, {1: np.ones(2)}, [np.ones(2)]]:
        with pytest.raises(TypeError):
            rs.save(tmp_path / "a", bad)
    with pytest.raises(FileNotFoundError, match="no folder"):
        rs.save(tmp_path / "missing" / "a", {})
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert_close(rs.load(tmp_path / "a")["x"], [1, 1])


@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"])
def test_a_save_that_is_killed_or_runs_out_of_room(action, tmp_path):
    rs.save(tmp_path / "a", {"x": np.ones(2)})
    process = start_python(f"""
        import resource, signal, numpy as np, rowsparse as rs
        signal.signal(signal.SIGXFSZ, signal.{action})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        rs.save({str(tmp_path / "a")!r}, {{"x": np.zeros(10**6)}})
    """)
    errors = process.communicate()[1]
    assert process.returncode == -signal.SIGXFSZ if action == "SIG_DFL" else "OSError" in errors
    assert_close(rs.load(tmp_path / "a")["x"], [1, 1])


def test_a_file_has_the_usual_permissions(tmp_path):
    rs.save(tmp_path / "a", {})
    (tmp_path / "b").touch()
    assert (tmp_path / "a").stat().st_mode == (tmp_path / "b").stat().st_mode


def test_every_truncation_is_an_error(tmp_path):
    rs.save(tmp_path / "a", {"x": rows({1: [1]}, (2, 1))})
    whole = (tmp_path / "a").read_bytes()
    for size in range(len(whole)):
        (tmp_path / "a").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            rs.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("tensors", "metadata", "text"),
    [
        ({"x/indices": np.array([0, 3])}, {}, "out of range"),
        ({"x/indices": np.array([2, 0])}, {}, "not sorted"),
        ({"x/indices": np.array([0])}, {}, "shape"),
        ({"x/data": None}, {}, "missing"),
        ({"y": np.ones(1)}, {}, "'y'"),
        ({}, {"rowsparse.version": "2"}, "version 2"),
        ({}, {"rowsparse.version": None}, "did not write it"),
        ({}, {"rowsparse.layout": "{"}, "cannot be loaded"),
        ({}, {"rowsparse.layout": json.dumps({"dict": {"x": {"stype": "coo"}}})}, "coo"),
        ({}, {"rowsparse.layout": json.dumps({"dict": 3})}, "cannot be loaded"),
    ],
)
def test_inconsistent_files(tensors, metadata, text, tmp_path):
    path = tmp_path / "a"
    rs.save(path, {"x": rows({0: [1], 2: [1]}, (3, 1))})
    with safetensors.safe_open(path, "numpy") as file:
        parts = safetensors.numpy.load_file(path) | tensors, file.metadata() | metadata
    tensors, metadata = ({k: v for k, v in part.items() if v is not None} for part in parts)
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=text):
        rs.load(path)


def test_nested_lists_keep_their_structure(tmp_path):
    x = rs.RowSparseArray([1.0], [1], 3)
    layers = [(np.ones((2, 3)), np.ones(3, bool)), (np.ones(2, "f4"), np.ones(2, int))]
    rs.save(tmp_path / "a", {"layers": layers, "sparse": [[x]], "none": [], "numbers": [[1, 2]]})
    loaded = rs.load(tmp_path / "a")
    for saved, pair in zip(layers, loaded["layers"], strict=True):
        assert [(a.dtype, a.shape) for a in pair] == [(a.dtype, a.shape) for a in saved]
    assert loaded["sparse"][0][0].indices.tolist() == [1]
    assert (loaded["none"], loaded["numbers"].shape) == ([], (1, 2))
