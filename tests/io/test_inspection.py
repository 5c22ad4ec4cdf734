"""Tests that files are listed and verified without being loaded."""

import numpy as np
import pytest
import safetensors.numpy

import rowsparse as rs
from rowsparse.io import params
from rowsparse.io.inspection import list_arrays, verify_arrays
from tests.support.arrays import rows

DENSE, SPARSE = np.ones((2, 3), "float16"), rows({1: [1, 2]}, (9, 2))
OF_DENSE, OF_SPARSE = ("dense", (2, 3), "float16", 12), ("row_sparse", (9, 2), "float32", 16)


@pytest.mark.parametrize("inspect", [list_arrays, verify_arrays])
def test_every_format(inspect, tmp_path):
    rs.save(tmp_path / "ours", {"a": [DENSE, {"b": SPARSE}], "c": rs.asarray(DENSE, "csr")})
    safetensors.numpy.save_file({"a": DENSE}, tmp_path / "other")
    params.write(tmp_path / "params", [SPARSE, DENSE], [])
    of_csr = "csr", (2, 3), "float16", 12 + 8 * 6 + 8 * 3
    for name, expected in {
        "ours": ("rowsparse", True, [("a/0", *OF_DENSE), ("a/1/b", *OF_SPARSE), ("c", *of_csr)]),
        "other": ("safetensors", False, [("a", *OF_DENSE)]),
        "params": ("mxnet", False, [("0", *OF_SPARSE), ("1", *OF_DENSE)]),
    }.items():
        path = tmp_path / name
        assert inspect(path) == expected
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(ValueError, match="truncated"):
            inspect(path)


def test_only_verifying_reads_the_values(tmp_path):
    rs.save(path := tmp_path / "a", {"a": DENSE})
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert list_arrays(path).arrays == [("a", *OF_DENSE)]
    with pytest.raises(ValueError, match="checksum"):
        verify_arrays(path)
