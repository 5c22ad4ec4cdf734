"""Tests arrays in scratch files, and maps on systems that lack a feature."""

import errno
import mmap
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from rowsparse.backends.cpu import mapping
from rowsparse.dtypes import INT64

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's calls")


def holds_in_a_child(check):
    if not (child := os.fork()):
        try:
            os._exit(int(not check()))
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_each_forked_generation_keeps_its_own_writes(platform, tmp_path, monkeypatch):
    mapping._libc()
    monkeypatch.setattr(mapping, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(mapping, "_scratch_maps", type(mapping._scratch_maps)())
    x = mapping.zeros_in_folder((2,), INT64, str(tmp_path / "rows"))
    x[:] = 1
    (tmp_path / "rows").rmdir()

    def grandchild():
        x[1] += 1
        return x.tolist() == [7, 2]

    def child():
        x[0] = 7
        return holds_in_a_child(grandchild) and x.tolist() == [7, 1]

    assert holds_in_a_child(child) and x.tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(0, 2), (3, 2)])
@pytest.mark.parametrize("platform", ["linux", "darwin", "win32"])
def test_a_freed_array_leaves_nothing(platform, shape, tmp_path, monkeypatch):
    mapping._libc()
    monkeypatch.setattr(mapping, "sys", SimpleNamespace(platform=platform))
    descriptors = len(os.listdir("/proc/self/fd"))
    x = mapping.zeros_in_folder(shape, INT64, str(tmp_path))
    x += 1
    assert x.shape == shape and x.all() and not os.listdir(tmp_path)
    del x
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_file_is_reserved_after_copy_on_write_is_turned_off(tmp_path, monkeypatch):
    requests = []

    def ioctl(file, request, flags):
        requests.append((flags.value, os.fstat(file.fileno()).st_size))
        flags.value = 0x84  # compressed, and without access times

    monkeypatch.setattr(mapping.fcntl, "ioctl", ioctl)
    with open(tmp_path / "a", "wb") as file:
        mapping._reserve(file, 1 << 16)
    assert requests[-1] == (0x800080, 0)
    assert (tmp_path / "a").stat().st_blocks * 512 >= 1 << 16


def test_linux_without_huge_pages(monkeypatch):
    class Refusing(mmap.mmap):
        def madvise(self, advice):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(mmap, "mmap", Refusing)
    assert not np.any(mapping.zeros_on_demand((9,), INT64)) and not mapping.own_zeros(1 << 16).any()
