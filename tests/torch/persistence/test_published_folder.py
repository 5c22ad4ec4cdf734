"""Tests a published folder under damage, kills and races, and beside other programs' files."""

import gc
import io
import itertools
import os
import shutil
import sys
from functools import partial
from unittest import mock

import pytest

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.io import holds, published
from tests.support.published import build, exit_code, fill, in_child, numbers_in, value_of

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")

KILLED = 9


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir()}


def unused_files(folder):
    used = {x.name for version in published.list_versions(folder) for x in version.files}
    return set(os.listdir(folder)) - used - {"manifest.json", ".rowsparse.lock"}


def test_a_flipped_bit_at_any_place_is_refused_and_changes_nothing(tmp_path, rng):
    for number in (1, 2):
        rst.publish(fill(build(), number), tmp_path)
    fresh, behind = fill(build(), 0), rst.serve(build(), tmp_path, version=1)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    for path in (first, second, tmp_path / "manifest.json"):
        good = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for place, bit in enumerate(rng.integers(8, size=len(good))):
                os.pwrite(file.fileno(), bytes([good[place] ^ 1 << bit]), place)
                with pytest.raises(ValueError, match=path.name):
                    rst.serve(fresh if path == first else behind, tmp_path)
                os.pwrite(file.fileno(), good[place : place + 1], place)
    assert (value_of(fresh), value_of(behind), rst.version_of(behind)) == (0, 1, 1)
    assert value_of(rst.serve(behind, tmp_path)) == 2


def test_a_damaged_manifest_is_published_over_with_a_later_number(tmp_path):
    rst.publish(model := build(), tmp_path)
    path = tmp_path / "manifest.json"
    for number, damage in enumerate([lambda x: x.replace(b"crc32", b"cRc32"), lambda x: x[:9]], 2):
        path.write_bytes(damage(path.read_bytes()))
        assert rst.publish(model, tmp_path) == number
        assert numbers_in(tmp_path) == [number] and not unused_files(tmp_path)


def test_a_failed_publish_leaves_the_files_of_a_damaged_manifest(tmp_path):
    rst.publish(build(), tmp_path)
    (tmp_path / "manifest.json").write_bytes((tmp_path / "manifest.json").read_bytes() + b"x")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="float16"):
        rst.publish(fill(build(), 1e9), tmp_path, dtype="float16")
    assert contents(tmp_path).items() >= before.items()


def publish_until(operations, model, folder, options):
    """Publish, and exit just before or after the file operation that has this number."""
    count = itertools.count()

    def watch(_, event, function):
        if event.startswith("c_"):
            is_write = isinstance(getattr(function, "__self__", None), io.BufferedWriter)
            names = "open", "mkdir", "fsync", "chmod", "replace", "unlink", "flock"
            if (is_write or function.__name__ in names) and next(count) == operations:
                os._exit(KILLED)

    sys.setprofile(lambda frame, event, x: event != "c_return" and watch(frame, event, x))
    rst.publish(model, folder, **options)


@pytest.mark.parametrize(("versions", "options"), [(0, {}), (1, {}), (2, {"dtype": "float16"})])
def test_a_kill_at_any_file_operation_leaves_the_old_or_the_new(versions, options, tmp_path):
    (start := tmp_path / "start").mkdir()
    model, server, seen = build(), build(), set()
    for number in range(1, 3):  # This also compiles the kernels, before any fork.
        rst.publish(fill(model, number), start if number <= versions else tmp_path / "other")
    fill(model, versions + 1)
    for k in itertools.count():
        folder = shutil.copytree(start, tmp_path / str(k))
        code = exit_code(in_child(partial(publish_until, k, model, folder, options | {"keep": 1})))
        number = 0
        if versions or (folder / "manifest.json").exists():
            number = rst.version_of(rst.serve(server, folder))
            assert value_of(server) == number
        seen.add(number)
        assert rst.publish(model, folder) == number + 1 and not unused_files(folder)
        if code != KILLED:
            break
    assert code == 0 and k > 10 and seen == {versions, versions + 1}


def test_what_killed_publishers_left_is_removed_before_anything_is_written(tmp_path):
    rst.publish(model := build(), tmp_path)

    def die_when_writing():
        with mock.patch("os.fsync", lambda _: os._exit(KILLED)):
            rst.publish(model, tmp_path)

    for _ in range(3):
        assert exit_code(in_child(die_when_writing)) == KILLED
        assert len(unused_files(tmp_path)) == 1


def test_publishers_and_servers_race(tmp_path):
    folder, rounds = tmp_path / "run", 15
    rst.publish(model := fill(build(), 0), folder)
    server = rst.serve(build(), folder)
    assert value_of(server) == 0

    def publish(dtype, sign):
        for k in range(1, rounds + 1):
            number = rst.publish(fill(model, sign * k), folder, dtype=dtype, keep=1)
            with (tmp_path / f"value{number}").open("x") as file:
                file.write(str(sign * k))

    def serve(name):
        seen = {}
        while (number := rst.version_of(rst.serve(server, folder))) <= 2 * rounds:
            assert number >= max(seen, default=0)
            seen[number] = int(value_of(server))
        (tmp_path / name).write_text(" ".join(f"{k}:{x}" for k, x in seen.items() if k > 1))

    servers = [in_child(partial(serve, name)) for name in "ab"]
    publishers = [in_child(partial(publish, *x)) for x in (("float32", 1), ("float16", -1))]
    assert [*map(exit_code, publishers + servers)] == [0] * 4
    values = {f"{k}:{(tmp_path / f'value{k}').read_text()}" for k in range(2, 2 * rounds + 2)}
    assert {x for name in "ab" for x in (tmp_path / name).read_text().split()} <= values
    assert numbers_in(folder) == [2 * rounds + 1] and not unused_files(folder)


def test_files_that_we_did_not_write_are_left_alone(tmp_path):
    names = ["20270102-1-a1b2c3d4.safetensors", f"00000001-0-{'a' * 20}.safetensors", ".lock"]
    for name in [*names, ".0123456789abcdef.draft", f".manifest-{'0' * 20}.draft"]:
        (tmp_path / name).write_text("mine")
    theirs = contents(tmp_path)
    for text in ('{"format": 1, "files": []}', "not JSON", ""):
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(ValueError, match="not from publish"):
            rst.publish(build(), tmp_path)
        assert contents(tmp_path) == theirs | {"manifest.json": text.encode()}
    (tmp_path / "manifest.json").unlink()
    for dtype in ("float32", "int8"):
        rst.publish(build(), tmp_path, dtype=dtype, keep=1)
    assert contents(tmp_path).items() > theirs.items()
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(ValueError, match="not from publish"):
        rst.publish(build(), tmp_path)


def test_a_url_is_refused_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for call in (partial(rst.publish, build()), partial(rst.serve, build()), rs.load_tables):
        with pytest.raises(ValueError, match="URL"):
            call("s3://bucket/run")
        call("~/run")
    assert os.listdir() == ["home"] and numbers_in(tmp_path / "home/run") == [1]


def test_no_file_is_opened_for_writing_unless_it_is_new(tmp_path):
    def publish():
        def note(event, arguments):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                opened.append(arguments)

        opened = []
        sys.addaudithook(note)
        for _ in range(2):
            rst.publish(build(), tmp_path)
        ours = [x for x in opened if str(x[0]).endswith((".safetensors", ".draft", ".json"))]
        assert len(ours) == 4 and all(flags & os.O_EXCL for *_, flags in ours)

    assert exit_code(in_child(publish)) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks of open files")
def test_files_stay_while_a_reader_on_a_network_mount_maps_them(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "is_on_network", lambda _: True)
    rst.publish(build(), tmp_path)
    (first,), tables = tmp_path.glob("*.safetensors"), rs.load_tables(tmp_path)
    rst.publish(build(), tmp_path, dtype="int8", keep=1)
    assert unused_files(tmp_path) == {first.name}
    del tables
    gc.collect()
    rst.publish(build(), tmp_path, dtype="int8", keep=1)
    assert not unused_files(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mounts")
@pytest.mark.parametrize(("kind", "expected"), [("nfs4", True), ("ext4", False)])
def test_a_network_mount_is_known_by_its_type(kind, expected, tmp_path):
    device = tmp_path.stat().st_dev
    line = f"36 35 {os.major(device)}:{os.minor(device)} / /mnt rw shared:1 - {kind} source rw\n"
    with mock.patch("pathlib.Path.read_bytes", return_value=line.encode()):
        assert holds.is_on_network(tmp_path) is expected


def test_verifying_reports_every_byte(tmp_path):
    rst.publish(build(), tmp_path), rst.publish(build(), tmp_path)
    for version in published.list_versions(tmp_path):
        sizes = []
        published.open_version(tmp_path, version.number, progress=sizes.append)
        assert sum(sizes) == sum((tmp_path / x.name).stat().st_size for x in version.files)
