"""Every recorded case and saved file, through MXNet's spellings."""

import json
import os
import struct
import subprocess

import numpy as np
import pytest
from helpers import TOLERANCE, assert_close, assert_same_bits, fallbacks, stored
from recorded import FOLDER, array, cases

import rowsparse as rs
import rowsparse.mxnet as mx

CASES = cases(*sorted(path.stem for path in FOLDER.glob("*.jsonl")))
FILES = sorted((FOLDER / "params").glob("*.params"))


def nd(record):
    x = array(record)
    return mx.nd.array(x, dtype=x.dtype)


def find(family, name):
    return getattr(family._internal if name.startswith("_") else family, name)


def check(x, record, pattern=True):
    expected = array(record)
    assert (x.stype, x.shape) == (record["stype"], expected.shape)
    assert_close(x.asnumpy(), expected, tolerance=TOLERANCE.get(expected.dtype))
    if pattern:
        np.testing.assert_array_equal(stored(x._value), stored(expected))


def test_all_are_here():
    assert (len(CASES), len(FILES)) == (1301, 11)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(case):
    name, inputs, gradients = case["op"], list(map(nd, case["inputs"])), case.get("in_grads")
    with fallbacks():
        if "grad_req" in case:
            variables = [mx.sym.Variable(f"x{k}", stype=x.stype) for k, x in enumerate(inputs)]
            buffers = list(map(nd, case["grad_init"]))
            symbol = find(mx.sym, name)(*variables, **case["params"])
            executor = symbol.bind(mx.cpu(), inputs, buffers, case["grad_req"])
            (out,) = executor.forward(is_train=True)
            executor.backward([nd(case["out_grad"])])
        elif gradients:
            for x, record in zip(inputs, gradients, strict=True):
                if record:
                    x.attach_grad(stype=record["stype"])
            with mx.autograd.record():
                out = find(mx.nd, name)(*inputs, **case["params"])
            out.backward(nd(case["out_grad"]))
            buffers = [x.grad for x in inputs]
        else:
            target = inputs[0] if "outputs" in case else None
            out = find(mx.nd, name)(*inputs, out=target, **case["params"])
    check(out, case["output"])
    wide = name == "multi_sum_sq" and inputs[0].dtype == np.float64
    assert out.dtype == np.dtype("float64" if wide else case["output"]["dtype"])
    for state, record in zip(inputs[2:], case.get("outputs", ()), strict=False):
        check(state, record)
    for k, record in enumerate(gradients or ()):
        if record:
            check(buffers[k], record)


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
