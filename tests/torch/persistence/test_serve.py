"""Tests served models against the ones that were published."""

import copy
import threading
import time
from collections import OrderedDict
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse as rs
import rowsparse.torch as rst
from rowsparse.io import published
from tests.support import jobs

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")

KINDS = {
    "rows": lambda: rst.Embedding(9, 3, padding_idx=2),
    "limited": lambda: rst.Embedding(9, 1, max_norm=0.5, scale_grad_by_freq=True),
    "sum": lambda: rst.EmbeddingBag(9, 3, mode="sum", padding_idx=2),
    "mean": lambda: rst.EmbeddingBag(9, 3, padding_idx=-1, include_last_offset=True),
    "max": lambda: rst.EmbeddingBag(9, 33, mode="max"),
    "keys": lambda: rst.DynamicEmbedding(3, padding_idx=2),
    "key sum": lambda: rst.DynamicEmbeddingBag(3, mode="sum"),
    "key mean": lambda: rst.DynamicEmbeddingBag(3, padding_idx=2),
}
IDS = torch.tensor([[2, 8, 0], [7, 7, 2]])
CALLS = [
    (IDS,),
    (IDS[:, :1].int(),),
    (IDS[:0],),
    (IDS[0, 0],),
    (IDS.ravel(), torch.tensor([0, 1, 1, 5])),
    (IDS.ravel(), torch.tensor([0, 9])),
    (IDS, None, torch.arange(6.0).view(2, 3)),
    (torch.nested.nested_tensor_from_jagged(IDS.ravel(), torch.tensor([0, 1, 6])),),
    (IDS + 1,),
    (IDS.float(),),
    ([1],),
]


def outcome(module, arguments):
    try:
        result = module(*arguments)
    except Exception as error:
        return repr(error)
    return result.values() if result.is_nested else result


def assert_same_outcomes(served, trained, calls, atol=1e-6):
    for arguments in calls * 3:  # A call is bound when it is repeated.
        ours, theirs = outcome(served, arguments), outcome(trained, arguments)
        if isinstance(ours, str) or isinstance(theirs, str):
            assert ours == theirs
        else:
            assert_close(ours, theirs, atol=atol, rtol=0)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-5), ("float16", 0.02), ("int8", 0.1)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_table_keeps_its_calls_and_errors(kind, dtype, atol, tmp_path):
    torch.manual_seed(0)
    trained, served = KINDS[kind](), KINDS[kind]()
    for ids in ([[0, 1, 2]], [[8]]):
        with torch.no_grad():
            trained.train()(torch.tensor(ids))
            trained.weight[-1] += 1
        rst.publish(trained, tmp_path, dtype=dtype)
        assert rst.serve(served, tmp_path) is served and not served.training
        assert_same_outcomes(served, trained.eval(), CALLS, atol)


def collection(stack=True):
    tables = {"a": nn.EmbeddingBag(9, 3, mode="sum"), "b": KINDS["key sum"](), "c": KINDS["sum"]()}
    return rst.EmbeddingCollection(
        {**tables, "d": tables["a"], "e": nn.Embedding(8, 2)}, stack=stack
    )


@pytest.mark.both_backends
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_collection_keeps_its_calls_and_errors(dtype, tmp_path):
    torch.manual_seed(0)
    trained, ids = collection(False), torch.randint(8, (4, 5))
    with torch.device("meta" if ids.is_cpu else ids.device):  # Meta tables are served on the CPU.
        served = collection()
    offsets = torch.tensor([0, 2, 2, 3, 5, 5, 8, 9, 10, 11, 12])
    calls = [(ids,), (ids + 1,), (ids[:, :4],), (ids.ravel()[:12], offsets), (ids, None, ids / 8)]
    for part in (ids[:2], ids[2:3]):
        trained.train()(part)
        trained["c"].weight.data[1] += 1
        rst.publish(trained, tmp_path, dtype=dtype)
        rst.serve(served, tmp_path)
        assert_same_outcomes(served, trained.eval(), calls[: 5 if dtype == "int8" else 1], 0.03)
    for mode in ("max", "sum"):
        served["a"].mode = served["d"].mode = trained["a"].mode = mode
        assert_same_outcomes(served, trained, calls[3:4], 0.03)
    weights = [(ids / 8).requires_grad_() for _ in range(2)]
    for model, x in zip((served, trained), weights, strict=True):
        model(ids, None, x).sum().backward()
    assert_close(weights[0].grad, weights[1].grad, atol=0.05, rtol=0)
    assert_close(served["e"](IDS % 8), trained["e"](IDS % 8), atol=0.01, rtol=0)


class Job(jobs.Job):
    def __init__(self):
        super().__init__()
        self.register_buffer("unsaved", torch.arange(3.0), persistent=False)
        self.mixed = rst.EmbeddingCollection([self.tied, rst.Embedding(40, 1)], stack=False)
        self.float()

    def get_extra_state(self):
        return {"vocabulary": ["a"]}

    def set_extra_state(self, state):
        self.vocabulary = state["vocabulary"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_whole_model_follows_its_training(device, tmp_path):
    with torch.device(device):
        served = Job()
    optimizer = rst.optim.AdamW((model := Job()).parameters(), lr=0.05)
    for step in range(3):
        jobs.train(model, optimizer, [step])
        model.unsaved += 1
        rst.publish(torch.compile(model), tmp_path)
        with mock.patch.object(published, "_open", wraps=published._open) as spy:
            rst.serve(rst.serve(served, tmp_path), tmp_path)
        assert spy.call_count == 1
        assert_close(jobs.answers(served), jobs.answers(model))
        assert_close(served.mixed(IDS[:, :2]), model.mixed(IDS[:, :2]))
        assert_close(served.tiny.weight.clone(), model.tiny.weight)
    assert served.head.weight is served.tied.weight
    assert served.unsaved.tolist() == [3, 4, 5] and served.vocabulary == ["a"]
    assert sorted(rs.load_tables(tmp_path))[:2] == ["features.big", "features.item"]
    (new := Job()).load_state_dict(served.state_dict())
    assert_close(jobs.answers(new), jobs.answers(model))
    assert_close(jobs.answers(torch.compile(served, backend="eager")), jobs.answers(model))


def test_a_served_table_is_read_only(tmp_path):
    rst.publish(collection(), tmp_path)
    served = rst.serve(collection(), tmp_path)
    assert not list(served.parameters()) and "ServedDynamicEmbeddingBag" in repr(served)
    for edit in (
        lambda: served["b"].insert([1], torch.ones(1, 3)),
        lambda: served["b"].expire(0),
        lambda: served["a"].weight.data.zero_(),
        lambda: served["b"].weight[0].zero_(),
        lambda: nn.init.normal_(served["a"].weight),
        lambda: served["a"].weight.__setitem__(0, 1),
        lambda: served.load_state_dict(collection().state_dict()),
    ):
        with pytest.raises(RuntimeError, match="read-only"):
            edit()
    assert not served.train()["b"](IDS).any() and not len(served["b"].keys())
    for refused in (copy.deepcopy, rst.revert):
        with pytest.raises(TypeError, match=r"(?i)served"):
            refused(served)
    with pytest.raises(NotImplementedError, match="exported"):
        torch.export.export(served["a"], (IDS,), strict=False)


def test_what_does_not_match_or_is_damaged_changes_nothing(tmp_path):
    def build(table=None, width=2, name="items"):
        return nn.Sequential(
            OrderedDict({name: table or rst.Embedding(9, 2), "top": nn.Linear(2, width)})
        )

    with pytest.raises(ValueError, match="nothing has been published"):
        rst.serve(build(), tmp_path)
    rst.publish(build(), tmp_path)
    served = rst.serve(build(), tmp_path)
    misfits = [
        build(x) for x in (rst.Embedding(10, 2), rst.DynamicEmbedding(2), nn.Embedding(9, 2))
    ]
    for match, model in [
        *(("'items'", x) for x in misfits),
        ("'other'", build(name="other")),
        ("top.weight", build(width=3)),
        ("damaged", served),
    ]:
        if model is served:
            rst.publish(build(), tmp_path)
            max(tmp_path.glob("*.safetensors")).write_bytes(b"")
        before, was_training = model(IDS), model.training
        with pytest.raises(ValueError, match=match):
            rst.serve(model, tmp_path)
        assert torch.equal(model(IDS), before) and model.training is was_training


def test_each_call_in_other_threads_sees_one_version(tmp_path):
    class Model(rst.EmbeddingCollection):
        def __init__(self):
            super().__init__({"a": rst.DynamicEmbedding(2), "b": rst.Embedding(9, 2)})
            self.top = nn.Linear(1, 2)
            self.register_forward_hook(lambda self, _, rows: torch.cat([rows, self.top.bias]))

        def forward(self, ids):
            rows = self["a"](ids)
            time.sleep(0.001)
            return torch.cat([rows.ravel(), super().forward(ids[:, None].expand(-1, 2)).ravel()])

    def call():
        while not stop.is_set():
            seen.add(tuple(served(IDS[0]).unique().tolist()))

    model, served, stop, seen = Model(), Model(), threading.Event(), set()
    model(IDS[0])
    threads = [threading.Thread(target=call) for _ in range(2)]
    try:
        for number in range(20):
            for p in model.parameters():
                p.data[: len(p)] = number
            rst.publish(model, tmp_path), rst.serve(served, tmp_path)
            for thread in () if number else threads:
                thread.start()
        assert all(thread.is_alive() for thread in threads)
    finally:
        stop.set()
    assert len(seen) > 1 and {len(x) for x in seen.copy()} == {1}


def test_what_serve_could_not_fill_is_refused_first(tmp_path):
    rst.publish(Job(), tmp_path)
    for change, match in [
        (lambda m: setattr(m, "eye", torch.eye(2, device="meta")), "'eye'"),
        (lambda m: setattr(m.top, "kept", [m.tiny.weight]), "'top.kept'"),
        (lambda m: setattr(m, "scale", torch.tensor(1)), "'scale' is torch.int64"),
        (lambda m: setattr(m, "set_extra_state", lambda _: int("refused")), "refused"),
    ]:
        change(model := Job())
        before = jobs.answers(model)
        with pytest.raises(ValueError, match=match):
            rst.serve(model, tmp_path)
        assert torch.equal(jobs.answers(model), before)
