"""Tests `rs.save` and `rs.load`."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rowsparse as rs
import rowsparse.mxnet as mx
from rowsparse.io import checksums
from rowsparse.io.tensors import Draft, Streamed
from tests.support.arrays import FLOATS, INTEGERS, STORAGES, random_array, rows
from tests.support.assertions import assert_same_bits
from tests.support.processes import output_of, start_python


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
        ({}, {"rowsparse.version": None}, "no format version"),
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
    del parts[1][checksums.KEY]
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


def test_another_programs_file_and_a_memory_map(tmp_path):
    arrays = {"a": np.arange(6.0).reshape(2, 3), "empty": np.zeros((0, 2), "int8")}
    safetensors.numpy.save_file(arrays, path := tmp_path / "file")
    for mmap in (True, False):
        np.testing.assert_equal(loaded := rs.load(path, mmap=mmap), arrays)
        loaded["a"][0] = 9
    rs.save(path, {"x": rs.asarray(arrays["a"], "csr") > 3})
    assert rs.load(path, mmap=True)["x"].todense().sum() == 2


def test_a_header_that_would_not_load_is_refused(tmp_path, monkeypatch):
    rs.save(path := tmp_path / "file", {"x": 1})
    monkeypatch.setattr("rowsparse.io.tensors.MOST_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="header"):
        rs.save(path, {"x" * 1000: 1})
    with pytest.raises(ValueError, match="Unicode"):
        rs.save(path, {"\ud800": 1})
    assert list(rs.load(path)) == ["x"]


def test_a_draft_refuses_what_the_library_would():
    x = Streamed(np.dtype("int8"), (0,), ())
    for arguments in [({"__metadata__": x}, {}), ({"x": x}, {"a": 1}), ({}, {"a": "\ud800"})]:
        with pytest.raises(ValueError, match="metadata"):
            Draft(*arguments)


def write_tensor(path, code, shape, data):
    header = json.dumps({"x": {"dtype": code, "shape": shape, "data_offsets": [0, len(data)]}})
    path.write_bytes((128).to_bytes(8, "little") + header.encode().ljust(128) + data)


@pytest.mark.parametrize("mmap", [False, True])
def test_types_that_only_other_programs_write(mmap, tmp_path):
    pytest.importorskip("safetensors", "0.8")  # Earlier releases do not know all of these.
    for code, dtype in {
        "C64": np.complex64,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }.items():
        x = np.array([[0.5, 1], [2, 8]]).astype(dtype)
        write_tensor(tmp_path / code, code, x.shape, x.tobytes())
        np.testing.assert_array_equal(rs.load(tmp_path / code, mmap)["x"], x, strict=True)
    write_tensor(tmp_path / "four", "F4", [2, 2], bytes([0x21, 0xF4]))
    assert rs.load(tmp_path / "four", mmap)["x"].astype(float).tolist() == [[0.5, 1], [2, -6]]
    write_tensor(tmp_path / "six", "F6_E2M3", [4], bytes(3))
    with pytest.raises(ValueError, match="unsupported type F6_E2M3"):
        rs.load(tmp_path / "six", mmap)


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_file_of_torch_save_is_named(is_zip, protocol, tmp_path):
    torch, path = pytest.importorskip("torch"), tmp_path / "model.pt"
    torch.save(torch.ones(2), path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    for load in (rs.load, mx.nd.load):
        with pytest.raises(ValueError, match=r"file of torch\.save; open it with torch\.load"):
            load(path)


@pytest.mark.parametrize("library", [rs, mx.nd], ids=["rs", "mx.nd"])
def test_urls_are_refused_and_the_home_folder_is_found(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    arrays = {"x": np.ones(2) if library is rs else mx.nd.ones(2)}
    for call in (library.load, lambda path: library.save(path, arrays)):
        with pytest.raises(ValueError, match="URL"):
            call("s3://bucket/run")
    library.save("~/run", arrays)
    assert list(library.load("~/run")) == ["x"]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_large_files_take_only_the_memory_that_is_used(tmp_path):
    pytest.importorskip("torch")
    code = f"""
        import resource, numpy as np, torch, rowsparse as rs, rowsparse.torch as rst

        def peak():
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) >> 10 for line in status if "VmHWM" in line)

        def train(table):
            ids = np.arange(0, len(table), 20_000)
            rs.optim.Adagrad([table]).step([rs.retain(table, ids)])
            module = rst.convert(torch.nn.Embedding.from_pretrained(torch.from_numpy(table), False))
            module(torch.from_numpy(ids)).sum().backward()
            rst.optim.Adagrad(module.parameters()).step()

        train(np.ones((1, 64), "float32"))
        before = peak()
        train(rs.load({str(tmp_path / "file")!r}, mmap=True)["table"])
        mapped = peak()
        rs.load({str(tmp_path / "file")!r})
        print(mapped - before, peak() - before)
        rs.backends.cpu.recycling.idle.clear()
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 20, -1))
        try:
            rs.load({str(tmp_path / "file")!r})
        except MemoryError:
            print(1)
    """
    rs.save(tmp_path / "file", {"table": np.ones((500_000, 64), "float32")})  # 122 MiB
    mapped, read, refused = map(int, output_of(start_python(code)).split())
    assert mapped < 70 and read < 160 and refused
