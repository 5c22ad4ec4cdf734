"""Tests the choice of a version and of its types, and what servers and loaded tables say of it."""

import json
import shutil
import threading
import zlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.io import published
from rowsparse.kernels import stored_rows
from tests.releases import recording
from tests.support.paths import ROOT
from tests.support.published import build, exit_code, fill, in_child, numbers_in, value_of

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


@pytest.mark.parametrize("keep", [1, 2, 5])
def test_the_last_versions_stay_servable_in_any_order(keep, tmp_path, rng):
    model, server = build(), build()
    for number in range(1, 13):
        dtype = {"keyed": "float16"} if number > 6 else "float32"
        assert rst.publish(fill(model, number), tmp_path, dtype=dtype, keep=keep) == number
        kept = list(range(max(number - keep, 0) + 1, number + 1))
        assert numbers_in(tmp_path) == kept
        for k in rng.permutation(kept):
            rst.serve(server, tmp_path, version=k)
            assert value_of(server) == rst.version_of(server) == k
            tables = rs.load_tables(tmp_path, version=k)
            assert tables.version == tables["fixed"][0][0] == k
        used = {x.name for version in published.list_versions(tmp_path) for x in version.files}
        assert {x.name for x in tmp_path.glob("*.safetensors")} == used
    assert rst.version_of(rst.serve(server, tmp_path)) == 12
    for missing in (0, 12 - keep, 13):
        with pytest.raises(ValueError, match=rf"no version {missing}.*\[{kept[0]}.*\]"):
            rst.serve(server, tmp_path, version=missing)
    with pytest.raises(TypeError, match="version"):
        rs.load_tables(tmp_path, version="12")
    assert value_of(server) == rst.version_of(nn.DataParallel(server)) == 12
    with pytest.raises(ValueError, match="no version"):
        rst.version_of(model)


@pytest.mark.both_backends
@pytest.mark.parametrize("kind", [lambda: rst.Embedding(9, 4), lambda: rst.DynamicEmbedding(4)])
def test_tables_of_one_width_can_have_different_types(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_rows, "_UPLOADED_AT_ONCE", 40)
    torch.manual_seed(0)
    model, server = (rst.EmbeddingCollection({x: kind() for x in "abc"}) for _ in range(2))
    expected = model(ids := torch.randint(9, (5, 3))).detach()
    for dtype in ({"a": "int8", "c": "float16"}, {"a": "int8", "b": "float16"}):
        rst.publish(model, tmp_path, dtype=dtype)
        tables = rs.load_tables(tmp_path)
        assert {k: x.dtype for k, x in tables.items()} == dict.fromkeys("abc", "float32") | dtype
        rst.serve(server, tmp_path)
        for _ in range(3):  # A call is bound when it is repeated.
            assert_close(server(ids), expected, atol=0.02, rtol=0)


def test_a_table_with_two_names_has_one_type(tmp_path):
    model = nn.ModuleDict(dict.fromkeys("ab", rst.Embedding(3, 2)))
    with pytest.raises(ValueError, match="one table"):
        rst.publish(model, tmp_path, dtype={"a": "int8", "b": "float16"})
    rst.publish(model, tmp_path, dtype={"b": "int8"})
    assert rs.load_tables(tmp_path)["a"].dtype == np.int8


def test_a_loaded_table_has_a_size_and_members(tmp_path):
    (model := build())["keyed"].insert([-1, 7], torch.zeros(2, 2))
    rst.publish(model, tmp_path)
    model["keyed"].remove([7, 1])
    rst.publish(model, tmp_path)
    tables = rs.load_tables(tmp_path)
    assert isinstance(tables, dict)
    keyed, fixed = tables["keyed"], tables["fixed"]
    assert (len(keyed), keyed.shape, len(fixed), fixed.shape) == (3, (3, 2), 3, (3, 2))
    keys = [-1, 0, 1, np.int8(2), 3, 7, 2**64 - 1, 2**64]
    assert [x for x in keys if x in keyed] == [-1, 0, 2, 2**64 - 1]
    assert [x for x in keys if x in fixed] == [0, 1, 2]
    with pytest.raises(TypeError, match="integer"):
        assert "a" in keyed


def test_a_folder_of_format_1_is_continued_and_at_last_removed(tmp_path):
    folder = shutil.copytree(ROOT / "tests/releases/0.3.0/published-float32", tmp_path / "run")
    old, (model, _) = set(folder.glob("*.safetensors")), recording.job(3)
    rows = rs.load_tables(folder)["0.fixed"][range(24)]
    (theirs := folder / "00000001-0-a1b2c3d4.safetensors").touch()
    assert rst.publish(model, folder) == 3
    assert (rs.load_tables(folder, version=2)["0.fixed"][range(24)] == rows).all()
    assert_close(
        rst.serve(recording.job(4)[0], folder)[0]["fixed"].weight,
        model[0]["fixed"].weight.detach().clone(),
    )
    with mock.patch("os.unlink", side_effect=PermissionError):
        rst.publish(model, folder, dtype="int8", keep=1)
    assert all(x.exists() for x in old)
    rst.publish(model, folder, dtype="int8", keep=1)
    assert theirs.exists() and not any(x.exists() for x in old)


def test_a_long_chain_is_not_parsed_again_but_its_damage_is_noticed(tmp_path):
    table = rst.Embedding(5000, 8)
    for k in range(20):
        table.weight.data[k] += 1
        with mock.patch.object(published, "_open", wraps=published._open) as spy:
            rst.publish(table, tmp_path)
        assert k < 9 or spy.call_count == 1
    files = published.list_versions(tmp_path)[-1].files
    assert len(files) == 20
    with (tmp_path / files[0].name).open("r+b") as file:
        file.seek(-4, 2), file.write(b"oops")
    assert rst.publish(table, tmp_path) == 21 and numbers_in(tmp_path) == [21]
    assert (rs.load_tables(tmp_path)[""][range(5000)] == table.weight.detach().numpy()).all()


def test_a_server_that_was_built_in_inference_mode_serves(tmp_path):
    def whole():
        (model := build())["stacked"] = rst.EmbeddingCollection([nn.Embedding(3, 2)], stack=True)
        return model

    with torch.inference_mode():
        server, frozen = whole(), fill(whole(), 2)
    for number, model in enumerate([fill(whole(), 1), frozen], 1):
        rst.publish(model, tmp_path)
        assert value_of(rst.serve(server, tmp_path)) == number


class Vocabulary(nn.Module):
    def __init__(self, words, refused=None):
        super().__init__()
        self.words, self.refused = words, refused

    def get_extra_state(self):
        return self.words

    def set_extra_state(self, words):
        self.words[:] = words
        if self.refused in words:
            raise KeyError(self.refused)


def test_extra_state_that_is_refused_changes_nothing(tmp_path):
    def worded(word, refused=None):
        (model := build()).update({"a": Vocabulary([word]), "b": Vocabulary([word], refused)})
        return model

    rst.publish(fill(worded("good"), 1), tmp_path), rst.publish(fill(worded("bad"), 2), tmp_path)
    server = fill(worded("own", "bad"), 0)
    for word, value in (("own", 0), ("good", 1)):
        with pytest.raises(KeyError, match="bad"):
            rst.serve(server, tmp_path)
        assert server["a"].words == server["b"].words == [word] and value_of(server) == value
        rst.serve(server, tmp_path, version=1)


def test_sizes_that_could_not_be_served_are_refused(tmp_path):
    with pytest.raises(ValueError, match="extra state"):
        rst.publish(Vocabulary(["a" * 101_000_000]), tmp_path)
    assert rst.publish(rst.DynamicEmbedding(2), tmp_path) == 1
    good = (tmp_path / "manifest.json").read_text()
    for old, new in [(': 2, "h', f': {10**12}, "h'), ("float32", "int4"), ("0000", "../0000")]:
        (fields := json.loads(good.replace(old, new))).pop("crc32")
        fields["crc32"] = f"{zlib.crc32(json.dumps(fields).encode()):08x}"
        (tmp_path / "manifest.json").write_text(json.dumps(fields))
        with pytest.raises(ValueError, match=r"damaged.*(width|dtype|no file)"):
            rs.load_tables(tmp_path)


@pytest.mark.parametrize(
    ("call", "place"),
    [
        ("publish", "rowsparse.torch.persistence.publish._other_state"),
        ("serve", "rowsparse.io.published._verify"),
        ("serve", "rowsparse.torch.persistence.serve.no_fork"),  # The gate is closed by then.
    ],
)
def test_a_child_that_is_forked_during_a_call_works(call, place, tmp_path):
    rst.publish(model := fill(build(), 1), tmp_path)
    server = rst.serve(build(), tmp_path)
    assert value_of(server) == 1
    rst.publish(fill(model, 2), tmp_path)
    arrived, goes_on, stand_in = threading.Event(), threading.Event(), mock.MagicMock()

    def wait(*_):
        patch.stop(), arrived.set(), goes_on.wait()
        return {}, "{}"

    def child():
        assert (value_of(model), value_of(server)) == (2, 1)
        assert value_of(rst.serve(server, tmp_path)) == 2
        assert rst.publish(model, tmp_path / "child") == 1

    stand_in.side_effect = stand_in.__enter__.side_effect = wait
    (patch := mock.patch(place, stand_in)).start()
    arguments = (model, tmp_path / "other") if call == "publish" else (server, tmp_path)
    (thread := threading.Thread(target=getattr(rst, call), args=arguments)).start()
    assert arrived.wait(120)
    process = in_child(child)
    goes_on.set(), thread.join()
    assert exit_code(process) == 0
