"""Tests a checkpoint's folder, in both formats, under damage, kills, races and strangers' files."""

import io
import itertools
import os
import pickle
import shutil
import sys
import zlib
from collections import defaultdict, deque
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import rowsparse.torch as rst
from rowsparse.io import checkpoint_folder, tensors
from rowsparse.io.atomic import LOCK
from rowsparse.io.checkpoint_folder import INDEX
from tests.support.paths import ROOT
from tests.support.published import build, exit_code, fill, in_child, value_of

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")

KILLED = 9
# Release 0.3.0 wrote the first for `fill(build(), 1)`, and the second for `Noted`, after one step.
FIRST = ROOT / "tests/releases/0.3.0/small-checkpoint"
WITH_VALUES = ROOT / "tests/releases/0.3.0/checkpoint-with-values"


def save(folder, value):
    rst.save_checkpoint(folder, fill(build(), value), extra=value)


def loaded(folder, model=None):
    """Return the one number that a checkpoint's values have."""
    extra = rst.load_checkpoint(folder, model := model or fill(build(), 0)).extra
    assert extra in (None, value_of(model))
    return value_of(model)


def start(form, folder):
    """Return a folder with a checkpoint of ones in this format, or with none for format 0."""
    if form == 1:
        return shutil.copytree(FIRST, folder)
    save(folder, 1) if form else folder.mkdir()
    return folder


def names_in(folder):
    return {x.name.partition("-")[0] for x in folder.iterdir()}, len(os.listdir(folder))


TIDY = {"checkpoint", "rowsparse", LOCK}, 3


@pytest.mark.parametrize("form", [1, 2])
def test_a_flipped_bit_at_any_place_is_refused_or_does_not_matter(form, tmp_path, rng):
    folder, model = start(form, tmp_path / "run"), fill(build(), 0)
    for path in (x for x in folder.rglob("*") if x.is_file()):
        good = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for place, bit in enumerate(rng.integers(8, size=len(good))):
                if form == 1 and good[max(place - 2, 0) : place + 3] == b"ZZZZZ":  # padding
                    continue
                os.pwrite(file.fileno(), bytes([good[place] ^ 1 << bit]), place)
                try:
                    assert (loaded(folder, model), form) == (1, 1)
                    fill(model, 0)
                except ValueError as error:
                    assert path.name in str(error) and not any(map(torch.any, model.parameters()))
                os.pwrite(file.fileno(), good[place : place + 1], place)
    assert loaded(folder) == 1


def test_each_block_that_is_loaded_is_checked_and_no_other(tmp_path, monkeypatch):
    for module in (tensors, checkpoint_folder):
        monkeypatch.setattr(module, "BLOCK", 64)
    table, new = rst.Embedding(50, 3), rst.Embedding(50, 3)
    table(torch.arange(50)).sin().sum().backward()
    (optimizer := rst.optim.Adam(table.parameters())).step()
    rst.save_checkpoint(tmp_path, table, optimizer)
    (path,), refused = tmp_path.glob("*.safetensors"), []
    good = path.read_bytes()
    for place in range(0, len(good), 37):
        path.write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        with pytest.raises(ValueError, match=path.name):
            rst.load_checkpoint(tmp_path, new, rst.optim.Adam(new.parameters()))
        try:
            rst.load_checkpoint(tmp_path, new := rst.Embedding(50, 3))
            assert torch.equal(new.weight, table.weight)
        except ValueError:
            refused.append(place)
    assert 600 < 37 * len(refused) < len(good) - 600


@pytest.mark.parametrize("form", [1, 2])
def test_a_missing_or_short_file_is_named(form, tmp_path):
    folder = start(form, tmp_path / "run")
    (path,) = (x for x in folder.rglob("*") if x.suffix in (".distcp", ".safetensors"))
    for damage in (partial(os.truncate, path, 900), partial(os.truncate, path, 0), path.unlink):
        damage()
        with pytest.raises(ValueError, match=path.name):
            loaded(folder)


def save_until(operations, folder):
    """Save, and exit just before the file operation that has this number."""
    count, model = itertools.count(), fill(build(), 2)

    def watch(_, event, function):
        if event == "c_call":
            is_write = isinstance(getattr(function, "__self__", None), io.BufferedWriter)
            names = "open", "mkdir", "fsync", "replace", "unlink", "rmdir", "flock"
            if (is_write or function.__name__ in names) and next(count) == operations:
                os._exit(KILLED)

    sys.setprofile(watch)
    rst.save_checkpoint(folder, model)


@pytest.mark.parametrize("form", [0, 1, 2])
def test_a_kill_at_any_file_operation_leaves_the_old_or_the_new(form, tmp_path):
    seen = []
    for k in itertools.count():
        folder = start(form, tmp_path / str(k))
        code = exit_code(in_child(partial(save_until, k, folder)))
        seen.append(loaded(folder) if form or (folder / INDEX).exists() else 1)
        save(folder, 3)
        assert loaded(folder) == 3 and names_in(folder) == TIDY
        if code != KILLED:
            break
    assert code == 0 and k > 10 and seen == sorted(seen) and set(seen) == {1, 2}


def test_what_killed_saves_left_is_removed_before_anything_is_written(tmp_path):
    folder = start(1, tmp_path / "run")
    shutil.copytree(next(folder.glob("parts-*")), folder / f"parts-{'0' * 16}")

    def die_when_writing():
        with mock.patch("os.fsync", lambda _: os._exit(KILLED)):
            save(folder, 2)

    for _ in range(3):
        assert exit_code(in_child(die_when_writing)) == KILLED
        assert names_in(folder) == ({".metadata", "parts", "checkpoint", LOCK}, 4)
    assert loaded(folder) == 1


@pytest.mark.parametrize("form", [1, 2])
def test_a_save_at_any_moment_of_a_load_leaves_it_whole(form, tmp_path):
    def load_with_a_save_at(moment, folder):
        count, model = itertools.count(), fill(build(), 0)

        def watch(_, event, function):
            names = "open", "read", "readinto", "stat", "fstat"
            if event == "c_call" and function.__name__ in names and next(count) == moment:
                save(folder, 2)

        sys.setprofile(watch)
        try:
            return loaded(folder, model), next(count) > moment
        finally:
            sys.setprofile(None)

    seen = []
    for k in itertools.count():
        value, has_saved = load_with_a_save_at(k, start(form, tmp_path / str(k)))
        seen.append(value)
        if not has_saved:
            break
    assert seen == sorted(seen, reverse=True) and set(seen[:-1]) == {1, 2}


def test_savers_and_loaders_race(tmp_path):
    folder = start(1, tmp_path / "run")

    def save_often(sign):
        for k in range(2, 30):
            save(folder, sign * k)

    def load_often():
        while abs(loaded(folder)) < 29:
            pass

    loaded(folder)  # which compiles the kernels, before any fork
    work = load_often, load_often, partial(save_often, 1), partial(save_often, -1)
    assert [*map(exit_code, [*map(in_child, work)])] == [0] * 4
    assert abs(loaded(folder)) == 29 and names_in(folder) == TIDY


def test_files_that_we_did_not_write_are_left_alone(tmp_path):
    names = [".metadata", ".lock", f"checkpoint-{'a' * 20}-0.safetensors", "checkpoint-1.json"]
    theirs = [tmp_path / x for x in (*names, f"parts-{'0' * 16}/notes", "__0_0.distcp")]
    for path in [*theirs, tmp_path / INDEX]:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    with pytest.raises(ValueError, match="not from save_checkpoint"):
        save(tmp_path, 1)
    (tmp_path / INDEX).unlink()
    for value in (1, 2):
        save(tmp_path, value)
    (tmp_path / INDEX).write_text("damaged")
    save(tmp_path, 3)
    assert loaded(tmp_path) == 3 and {x.read_text() for x in theirs} == {"mine"}


def test_the_newer_format_counts_only_until_an_older_release_saves_over_it(tmp_path):
    save(tmp_path, 2)
    assert loaded(shutil.copytree(FIRST, tmp_path, dirs_exist_ok=True)) == 1
    save(tmp_path, 3)
    assert loaded(tmp_path) == 3 and names_in(tmp_path) == TIDY


def test_a_later_format_is_neither_loaded_nor_replaced(tmp_path, monkeypatch):
    save(tmp_path, 1)
    monkeypatch.setattr(checkpoint_folder, "FORMAT", 1.5)
    for call in (partial(save, value=2), loaded):
        with pytest.raises(ValueError, match="later release"):
            call(tmp_path)
    assert names_in(tmp_path) == TIDY


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for call in (partial(save, value=1), loaded):
        with pytest.raises(ValueError, match="URL"):
            call("s3://bucket/run")
        call("~/run")
    assert os.listdir() == ["home"] and loaded(tmp_path / "home/run") == 1


def replace_metadata(folder, change):
    data = change((folder / ".metadata").read_bytes()[:-4])
    (folder / ".metadata").write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))


class Call:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_pickle_in_a_folder_runs_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    replace_metadata(folder := start(1, tmp_path / "run"), lambda _: pickle.dumps(Call()))
    with pytest.raises(ValueError, match="mkdir"):
        loaded(folder)
    torch.save({"objects": Call()}, header := io.BytesIO())
    folder = start(1, tmp_path / "header")
    with (
        mock.patch("rowsparse.io.first_checkpoints._Archive.repacked", lambda _: header.getvalue()),
        pytest.raises(ValueError, match="mkdir"),
    ):
        loaded(folder)
    assert not os.path.exists("ran")


def test_format_1_from_python_3_13_loads(tmp_path):
    def rename(data):
        assert data.count(b"\x8c\x07pathlib") == 1 and data[2] == pickle.FRAME[0]
        return data[:2] + data[11:].replace(b"\x8c\x07pathlib", b"\x8c\x0epathlib._local")

    replace_metadata(folder := start(1, tmp_path / "run"), rename)
    assert loaded(folder) == 1


class Noted(torch.nn.Module):
    """Has values of many kinds as its extra state, and a parameter outside it in its optimizer."""

    def __init__(self):
        super().__init__()
        self.weight, self.note = torch.nn.Parameter(torch.ones(1)), None
        self.optimizer = torch.optim.Adam([self.weight, torch.nn.Parameter(torch.ones(2))])

    def get_extra_state(self):
        return [
            *(
                np.float64(0.5),
                np.arange(6).reshape(2, 3).T,
                np.array(["2020"], "M8[D]"),
                Path("a"),
            ),
            *(
                np.ones(2, [("a", ">i4"), ("b", "f4", 2)]),
                np.array([1, "a"], object),
                np.ones((0, 2)),
            ),
            *(deque([np.ones(1)], 3), defaultdict(list, a=[1]), range(3), frozenset([1]), b""),
            *(2**3000, torch.eye(2).to_sparse(), torch.float16, slice(2)),
        ]

    def set_extra_state(self, note):
        self.note = note


def test_format_1_with_values_of_many_kinds_loads():
    rst.load_checkpoint(WITH_VALUES, model := Noted(), model.optimizer)
    assert repr(model.note) == repr(model.get_extra_state())
    assert [x["exp_avg"].shape for x in model.optimizer.state.values()] == [(1,), (2,)]
