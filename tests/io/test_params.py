"""Tests reading and writing MXNet's `.params` files."""

import json
import os
import struct
import subprocess

import numpy as np
import pytest

import rowsparse as rs
import rowsparse.mxnet as mx
from tests.support.assertions import assert_same_bits
from tests.support.conformance import FILES, array
from tests.support.spellings import RECORDED


def contents(loaded):
    return list(loaded.values()) if isinstance(loaded, dict) else loaded


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_saved_file(path, tmp_path):
    expected, loaded = json.loads(path.with_suffix(".json").read_text()), mx.nd.load(path)
    assert (list(loaded) if isinstance(loaded, dict) else None) == expected["names"]
    for x, ours, record in zip(
        contents(loaded), rs.load(path).values(), expected["arrays"], strict=True
    ):
        assert_same_bits(x._value, array(record))
        assert_same_bits(ours, array(record))
    mx.nd.save(tmp_path / "again", loaded)
    if path.stem != "version3":
        assert (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    "start",
    [struct.pack("<III", 2, 1, 2), struct.pack("<Iiqq", 0xF993FAC8, 2, 1, 2)],
    ids=["version 0", "version 1"],
)
def test_old_versions_and_placeholders(start, tmp_path):
    values, placeholder = struct.pack("<iiiff", 1, 0, 0, 1.5, 2.5), struct.pack("<I", 0)
    (tmp_path / "a").write_bytes(
        struct.pack("<QQQ", 0x112, 0, 2) + placeholder + start + values + bytes(8)
    )
    nothing, x = mx.nd.load(tmp_path / "a")
    assert (nothing, x.asnumpy().tolist()) == (None, [[1.5, 2.5]])


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_damaged_file_raises_or_gives_sound_arrays(path, rng, tmp_path):
    whole, damaged = path.read_bytes(), tmp_path / "damaged"
    for size in rng.integers(len(whole), size=40):
        damaged.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            mx.nd.load(damaged)
    for _ in range(400):
        data, place = bytearray(whole), 4 * rng.integers(len(whole) // 4)
        word = [rng.integers(16), rng.integers(2**32), 2**32 - 1, 2**31 - 1][rng.integers(4)]
        data[place : place + 4] = struct.pack("<I", word)
        damaged.write_bytes(data)
        try:
            arrays = [x._value for x in contents(mx.nd.load(damaged)) if x is not None]
        except ValueError as error:
            assert "cannot be loaded: " in str(error)
        else:
            assert sum(x.nbytes for x in arrays) < len(whole)
            for x in arrays:
                if hasattr(x, "stype"):
                    assert ((x.indices >= 0) & (x.indices < x.shape[x.stype == "csr"])).all()


@pytest.mark.skipif("MXNET_PYTHON" not in os.environ, reason="needs an interpreter with MXNet")
def test_real_mxnet_opens_our_files(tmp_path):
    dense = mx.nd.array([[0, 0], [1, 2], [0, 3]])
    arrays = {
        f"größe {stype} {dtype} {scale}": (dense * scale).astype(dtype).tostype(stype)
        for stype in ("default", "row_sparse", "csr")
        for dtype in ("float16", "float32", "float64", "int32", "int64", "uint8")
        for scale in (0, 1)
    }
    mx.nd.save(tmp_path / "ours", arrays)
    code = """import json, sys, mxnet
arrays = mxnet.nd.load(sys.argv[1])
print(json.dumps({k: [x.stype, x.asnumpy().tolist()] for k, x in arrays.items()}))"""
    seen = subprocess.check_output([os.environ["MXNET_PYTHON"], "-c", code, tmp_path / "ours"])
    assert json.loads(seen) == {k: [x.stype, x.asnumpy().tolist()] for k, x in arrays.items()}


def test_zeros_without_an_indptr_and_mxnet_2(tmp_path):
    path = RECORDED.with_name("square_of_zeros.params")
    for mmap in (False, True):
        assert rs.load(path, mmap=mmap)["0"].todense().tolist() == [[0, 0, 0]] * 2
    np.savez(tmp_path / "new.npz", x=np.ones(2))
    with pytest.raises(ValueError, match="npz archive, as MXNet 2"):
        rs.load(tmp_path / "new.npz")
