"""Tests the checksums in the files of `rs.save`."""

import io
import json
import os
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rowsparse as rs
from rowsparse.io import checksums
from rowsparse.io.inspection import verify_arrays
from tests.support.arrays import rows
from tests.support.assertions import assert_same_bits
from tests.support.processes import output_of, start_python


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(checksums, "PIECE", 64)
    monkeypatch.setattr(checksums, "get_num_threads", lambda: 3)


def flip(path, place, bit=0):
    with path.open("r+b") as file:
        file.seek(place)
        byte = file.read(1)[0]
        file.seek(place)
        file.write(bytes([byte ^ 1 << bit]))


def test_a_flipped_bit_gives_the_right_values_or_an_error(tmp_path):
    rs.save(
        path := tmp_path / "a", arrays := {"w": np.ones((1, 2), "f4"), "g": rows({1: [3]}, (9, 1))}
    )
    for place, bit in np.ndindex(path.stat().st_size, 8):
        flip(path, place, bit)
        with suppress(ValueError):
            loaded = rs.load(path)
            assert list(loaded) == list(arrays)
            for name, x in arrays.items():
                assert_same_bits(loaded[name], x)
        flip(path, place, bit)


def test_a_memory_map_checks_the_indices_and_not_the_values(tmp_path):
    rs.save(path := tmp_path / "a", {"g": rows({4: [3]}, (9, 1))})
    flip(path, path.read_bytes().rindex(np.float32(3).tobytes()))
    assert rs.load(path, mmap=True)["g"].indices.tolist() == [4]
    with pytest.raises(ValueError, match="'g/data' does not match its checksum"):
        verify_arrays(path)
    flip(path, path.read_bytes().rindex(np.int64(4).tobytes()))
    with pytest.raises(ValueError, match="'g/indices' does not match its checksum"):
        rs.load(path, mmap=True)


@pytest.mark.parametrize("has_preadv", [True, False])
def test_every_piece_of_any_layout(has_preadv, small_pieces, rng, tmp_path, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    x = rng.random((3, 5, 11))
    arrays = {"x": x, "t": x.T, "cut": x[::-1, 1:, ::2], "same": np.broadcast_to(x[0, 0, 0], 20)}
    rs.save(path := tmp_path / "a", arrays)
    np.testing.assert_equal(rs.load(path), arrays)
    np.testing.assert_equal(safetensors.numpy.load_file(path), arrays)
    size = path.stat().st_size
    for place in range(size - sum(x.nbytes for x in arrays.values()), size, 61):
        flip(path, place)
        for read in (rs.load, verify_arrays):
            with pytest.raises(ValueError, match="checksum"):
                read(path)
        flip(path, place)


def test_the_format_is_the_documented_one(tmp_path):
    rs.save(path := tmp_path / "a", {"b": (b := np.ones(2**21 + 1, "u1")), "a": (a := np.ones(1))})
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    header = [metadata["rowsparse.layout"], [["a", "F64", [1]], ["b", "U8", [len(b)]]]]
    parts = json.dumps(header, separators=(",", ":")).encode(), a, b[:-1], b[-1:]
    assert metadata["rowsparse.crc32"] == "".join(f"{zlib.crc32(x):08x}" for x in parts)
    assert metadata["rowsparse.version"] == "1"


def test_a_bucket_gets_the_same_file_from_start_to_end(small_pieces, tmp_path, monkeypatch):
    class InOrder(io.BufferedWriter):
        seek = None

    rs.save(tmp_path / "disk", arrays := {"b": np.arange(99), "a": np.ones(3, "u1")})
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "can_rewrite", lambda file: False)
        patch.setattr(Path, "open", lambda path, mode: InOrder(io.FileIO(path, mode)))
        rs.save(tmp_path / "bucket", arrays)
    assert (tmp_path / "bucket").read_bytes() == (tmp_path / "disk").read_bytes()


@pytest.mark.parametrize("one_pass", [True, False])
def test_an_array_may_change_during_a_save(one_pass, small_pieces, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "can_rewrite", lambda file: one_pass)
    x, checksum = np.zeros(100), checksums._checksum

    def sum_and_train(data):
        result = checksum(data)
        x[:] += 1
        return result

    monkeypatch.setattr(checksums, "_checksum", sum_and_train)
    rs.save(tmp_path / "a", {"x": x})
    assert rs.load(tmp_path / "a")["x"].min() > 0


def test_saving_and_verifying_hold_no_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "PIECE", 1 << 16)
    rs.save(path := tmp_path / "a", {"x": 1})
    x = np.ones((1024, 1024))
    tracemalloc.start()
    try:
        rs.save(path, {"x": x, "t": x.T})
        verify_arrays(path)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_save_while_the_interpreter_exits(tmp_path):
    code = f"""
        import atexit, numpy as np, rowsparse as rs
        rs.set_num_threads(2)
        atexit.register(rs.save, {str(tmp_path / "a")!r}, dict(x=np.ones(1 << 20)))
    """
    output_of(start_python(code))
    assert rs.load(tmp_path / "a")["x"].all()
