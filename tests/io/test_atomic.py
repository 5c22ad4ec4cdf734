"""Tests that a save replaces its file in one step or not at all."""

import errno
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.io import atomic
from tests.support.assertions import assert_close
from tests.support.processes import output_of, start_python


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
    (tmp_path / "a").chmod(0o640)
    rs.save(tmp_path / "a", {})
    assert (tmp_path / "a").stat().st_mode & 0o777 == 0o640


def test_each_file_is_written_once_as_a_mounted_bucket_demands(tmp_path):
    code = f"""
        import os, sys, numpy as np, rowsparse as rs, rowsparse.mxnet as mx

        def bucket(event, args):
            if event in ("open", "os.chmod") and str(args[0]).startswith({str(tmp_path)!r}):
                assert event == "open"
                assert not (args[2] & (os.O_WRONLY | os.O_RDWR) and os.path.exists(args[0]))

        sys.addaudithook(bucket)
        for save, x in 2 * [(rs.save, np.ones(2)), (mx.nd.save, mx.nd.ones(2))]:
            save(path := {str(tmp_path / "a")!r}, dict(x=x))
            print(rs.load(path)["x"].sum())
    """
    assert output_of(start_python(code)).split() == 4 * ["2.0"]


def test_a_sync_may_be_unsupported_but_may_not_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EINVAL, "unsupported")))
    rs.save(tmp_path / "a", {"x": 1})
    atomic.sync_folder(tmp_path)
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.EIO, "lost")))
    for call in (lambda: rs.save(tmp_path / "a", {"x": 2}), lambda: atomic.sync_folder(tmp_path)):
        with pytest.raises(OSError, match="lost"):
            call()
    assert rs.load(tmp_path / "a")["x"] == 1


def test_windows_refusal_to_replace_a_mapped_file_is_explained(tmp_path, monkeypatch):
    rs.save(tmp_path / "a", {"x": np.ones(2)})
    mapped = rs.load(tmp_path / "a", mmap=True)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=PermissionError(13, "denied")))
    with pytest.raises(PermissionError, match="mmap=True, save to another path"):
        rs.save(tmp_path / "a", {"x": 2 * mapped["x"]})
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert_close(rs.load(tmp_path / "a")["x"], [1, 1])
