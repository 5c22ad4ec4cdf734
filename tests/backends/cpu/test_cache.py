"""Tests the disk cache of compiled kernels."""

import os

from tests.support.processes import ANSWER, WORK, output_of, start_python


def start_with_cache(folder, extra=""):
    return start_python(
        f"{WORK}print(work()){extra}", os.environ | {"ROWSPARSE_CACHE_DIR": str(folder)}
    )


def test_a_cache_that_is_cold_shared_warm_and_damaged(tmp_path):
    assert [output_of(p) for p in [start_with_cache(tmp_path) for _ in range(3)]] == [ANSWER] * 3
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert files
    assert not any(path.suffix for path in files)

    imported = (
        "\nimport sys; print(*{'torch', 'scipy.sparse', 'numba', 'ml_dtypes'} & set(sys.modules))"
    )
    assert output_of(start_with_cache(tmp_path, imported)) == ANSWER

    for k, (path, code) in enumerate(files.items()):
        path.write_bytes([b"", code[:100], code[:-200] + bytes(200)][k % 3])
    assert output_of(start_with_cache(tmp_path)) == ANSWER
    assert all(path.stat().st_size > 100 for path in files)


def test_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()
    assert output_of(start_with_cache(tmp_path / "file" / "cache")) == ANSWER
