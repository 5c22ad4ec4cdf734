"""Tests what `publish` writes, by reading it back with `load_tables` and with safetensors."""

import json
import os
import signal
import time
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.io import published
from tests.support.processes import output_of, start_python

KEYS = (torch.arange(600) - 300) * (2**54 + 3)


def files_of(folder):
    return [folder / x["name"] for x in json.loads((folder / "manifest.json").read_text())["files"]]


def newest(folder):
    return safetensors.numpy.load_file(files_of(folder)[-1])


def size_of(folder):
    return sum(x.stat().st_size for x in folder.iterdir())


def error_of(rows, dtype):
    """Return the largest error that rounding to `dtype` may give each value."""
    if dtype == "int8":
        return np.ptp(rows, axis=-1, keepdims=True) / 510 + 1e-6
    return (abs(rows) + 1e-4) * {"float16": 2**-11, "float32": 0}[dtype]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0), ("float16", 0), ("int8", 0.05)])
def test_every_version_is_within_the_tolerance_of_what_was_trained(dtype, tolerance, tmp_path):
    torch.manual_seed(0)
    dynamic = rst.DynamicEmbedding(5, capacity=300)
    model = rst.EmbeddingCollection(
        {"user": dynamic, "a": nn.Embedding(600, 9), "b": nn.Embedding(600, 9)}, stack=True
    )
    optimizer, lengths = rst.optim.Adam(model.parameters(), lr=0.02), []
    for version in range(40):
        for _ in range(2):
            ids = torch.randint(600, (40 if version % 9 else 200, 3))
            optimizer.zero_grad()
            model(torch.cat([KEYS[ids[:, :1]], ids[:, 1:]], 1)).sin().sum().backward()
            optimizer.step()
        model["user"].remove(KEYS[torch.randint(600, (9,))])
        model["a"].weight.data[version] += 1
        rst.publish(model, tmp_path / "run", dtype=dtype, tolerance=tolerance, keep=1)
        tables = rs.load_tables(tmp_path / "run")
        assert tables["user"].keys().tolist() == sorted(model["user"].keys().tolist())
        for name, ids in (("user", KEYS), ("a", torch.arange(600)), ("b", torch.arange(600))):
            rows = model.eval()[name](ids).detach().numpy()
            assert (abs(tables[name][ids] - rows) <= error_of(rows, dtype) + tolerance).all()
        model.train(), lengths.append(len(files_of(tmp_path / "run")))
        if version % 8 == 7:
            rst.publish(model, tmp_path / str(version), dtype=dtype)
            assert size_of(tmp_path / "run") <= 3.01 * size_of(tmp_path / str(version))
    assert max(lengths) > 2 and lengths.count(1) > 1


def test_a_version_has_only_the_rows_that_changed_by_more_than_the_tolerance(tmp_path):
    table = rst.DynamicEmbedding(2)
    table.insert(range(100), torch.zeros(100, 2))
    rst.publish(table, tmp_path)
    table.remove([7]), table.insert([1, 2, 3, -9], [[0.5, 0], [0, 0.75], [0, np.inf], [0, 0]])
    rst.publish(table, tmp_path, tolerance=0.5)
    assert sorted(newest(tmp_path)["keys/"]) == [-9, 2, 3]
    assert newest(tmp_path)["removed/"].tolist() == [7]
    rst.publish(table, tmp_path, tolerance=0.5)
    assert newest(tmp_path) == {}
    table.insert([1, 7], [[1.0, 0], [2, 2]])  # Small changes add up, and a key returns.
    rst.publish(table, tmp_path, tolerance=0.5)
    assert rs.load_tables(tmp_path)[""][[1, 7, 2**64 - 9]].tolist() == [[1, 0], [2, 2], [0, 0]]
    rst.publish(table, tmp_path, dtype="float16", keep=1)
    assert [x.name for x in tmp_path.glob("*.safetensors")] == [files_of(tmp_path)[0].name]


def test_int8_rows_are_as_the_docs_describe_them(tmp_path):
    rows = torch.tensor([[-1, 0.2, 4.1], [3, 3, 3], [0, 1e-44, 0]])
    rst.publish(rst.Embedding.from_pretrained(rows), tmp_path, dtype="int8")
    stored = newest(tmp_path)["rows/"]
    scale, offset = stored[:, 8:].view(np.float32).T
    assert stored[0, :8].tolist() == [0, 60, 255, 0, 0, 0, 0, 0]
    np.testing.assert_allclose(stored[:, :3] * scale[:, None] + offset[:, None], rows, atol=1e-6)


def test_what_is_refused_publishes_nothing(tmp_path):
    def model(value=0.0, height=4):
        return nn.ModuleDict(
            {"shops": rst.Embedding.from_pretrained(torch.full((height, 2), value))}
        )

    rst.publish(model(), tmp_path)
    (with_nan := model())["top"] = nn.Linear(50, 3)
    with_nan["top"].weight.data[1, 7] = np.nan
    before = {x.name: x.read_bytes() for x in tmp_path.iterdir()}
    for error, match, given, options in [
        (ValueError, "dtype", model(), {"dtype": "int4"}),
        (ValueError, "tolerance", model(), {"tolerance": np.nan}),
        (TypeError, "tolerance", model(), {"tolerance": "1"}),
        (TypeError, "Module", {}, {}),
        (ValueError, "'shops' is 5 rows", model(height=5), {}),
        (ValueError, "dtype", model(), {"dtype": {"shops": "int4"}}),
        (ValueError, r"\['shop'\].*\['shops'\]", model(), {"dtype": {"shop": "int8"}}),
        (ValueError, "keep", model(), {"keep": 0}),
        (TypeError, "keep", model(), {"keep": 1.5}),
        (ValueError, "'shops'.*row of 0 has a NaN", model(np.nan), {}),
        (ValueError, "'shops'.*NaN", model(np.nan), {"dtype": "float16"}),
        (ValueError, "'top.weight'.*NaN", with_nan, {}),
        (ValueError, "'shops'.*int8", model(np.inf), {"dtype": "int8"}),
        (ValueError, "'shops'.*float16", model(1e6), {"dtype": "float16"}),
        (ValueError, "'shops'.*meta", model().to("meta"), {}),
        (ValueError, "'shops' is served", rst.serve(model(), tmp_path), {}),
    ]:
        with pytest.raises(error, match=match):
            rst.publish(given, tmp_path, **options)
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        rst.publish(model(1.0), tmp_path)
    assert {x.name: x.read_bytes() for x in tmp_path.iterdir()} == before
    for error, ids in [(IndexError, 4), (IndexError, [-1]), (TypeError, [0.5]), (TypeError, "a")]:
        with pytest.raises(error):
            rs.load_tables(tmp_path)["shops"][ids]


def test_a_damaged_version_is_refused_and_followed_by_a_whole_one(tmp_path, rng):
    (table := rst.DynamicEmbedding(2))(KEYS)
    for value in range(2):
        table.insert([1], [[value, value]])
        rst.publish(table, tmp_path)
    for path in (tmp_path / "manifest.json", *files_of(tmp_path)):
        good = np.frombuffer(path.read_bytes(), np.uint8)
        flipped = [good ^ (np.arange(len(good)) == k) for k in rng.integers(len(good), size=30)]
        for bad in (*flipped, good[:-1], good[:0], None):
            path.unlink(), bad is None or path.write_bytes(bad.tobytes())
            with pytest.raises(ValueError, match=r"damaged|nothing has been"):
                rs.load_tables(tmp_path)
        path.write_bytes(good.tobytes())
    files_of(tmp_path)[0].unlink()
    rst.publish(table, tmp_path)
    assert rs.load_tables(tmp_path)[""][1].tolist() == [1, 1]


def test_a_reader_whose_files_are_removed_takes_the_next_version(tmp_path):
    table, opening = rst.Embedding(3, 2), published._open
    rst.publish(table, tmp_path)

    def publish_first(*args):
        patch.stop(), table.weight.data.fill_(7)
        rst.publish(table, tmp_path, dtype="float16", keep=1)
        return opening(*args)

    (patch := mock.patch.object(published, "_open", publish_first)).start()
    assert rs.load_tables(tmp_path)[""][2].tolist() == [7, 7]


def test_no_second_copy_is_held_and_no_descriptor(tmp_path):
    table = rst.Embedding(500_000, 64)
    tracemalloc.start()
    for _ in range(2):
        rst.publish(table, tmp_path, dtype="int8")
        table.weight.data[::2] += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.weight.nbytes / 4
    before, tables = len(os.listdir("/dev/fd")), rs.load_tables(tmp_path)
    assert len(os.listdir("/dev/fd")) == before and tables[""][0].shape == (64,)


PUBLISHER = """
    import itertools, torch, rowsparse.torch as rst
    model = torch.nn.ModuleDict({{"a": rst.DynamicEmbedding(64), "b": rst.Embedding(2000, 64)}})
    model["a"](torch.arange(2000))
    for number in itertools.count(1):
        for p in model.parameters():
            p.data[: len(p)] = number
        rst.publish(model, {folder!r})
        number > 1 or print(flush=True)
"""


def test_readers_see_whole_versions_while_the_publisher_runs_stops_and_is_killed(tmp_path, rng):
    def number():
        tables = rs.load_tables(tmp_path)
        (only,) = np.unique([x[np.arange(0, 2000, 7)] for x in tables.values()])
        return only

    publisher, seen = start_python(PUBLISHER.format(folder=str(tmp_path))), []
    try:
        publisher.stdout.readline()
        while len(set(seen)) < 30:
            time.sleep(rng.random() / 100)
            publisher.send_signal(signal.SIGSTOP)  # which leaves the folder as a kill would
            seen.append(number())
            publisher.send_signal(signal.SIGCONT)
            seen += [number(), number()]
            assert publisher.poll() is None
    finally:
        publisher.kill(), publisher.wait()
    assert seen == sorted(seen) and number() >= seen[-1]
    code = f"""
        import sys, rowsparse as rs
        print(rs.load_tables({str(tmp_path)!r})["a"][5][0], "torch" in sys.modules)
    """
    assert output_of(start_python(code)).split() == [str(number()), "False"]
    model = nn.ModuleDict({"a": rst.DynamicEmbedding(64), "b": rst.Embedding(2000, 64)})
    rst.publish(model, tmp_path, keep=1)
    others = tmp_path / "manifest.json", tmp_path / ".rowsparse.lock"
    assert {*tmp_path.iterdir()} == {*files_of(tmp_path), *others}
