"""Tests `rs.save` and `rs.load`."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rowsparse as rs
from tests.support.arrays import FLOATS, INTEGERS, STORAGES, random_array, rows
from tests.support.assertions import assert_same_bits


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
