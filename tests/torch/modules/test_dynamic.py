"""Tests the dynamic tables, against a dict of keys and a dense table with a row for each."""

import copy
import io
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from rowsparse.torch.table.store import Store
from tests.support.copies import through_a_pickle

pytestmark = pytest.mark.filterwarnings(
    "ignore::rowsparse.torch.DenseStepWarning", "error:.*the loss"
)

KEYS = torch.tensor([0, -1, 1, 2**63 - 1, -(2**63), *(k << 50 for k in range(1, 36))])
OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.1, "eps": 1e-2}),
    ("AdamW", {"eps": 1e-12}),
    ("Adagrad", {"initial_accumulator_value": 0.5}),
]
batches = st.lists(st.integers(0, len(KEYS) - 1), max_size=9)


class Twins(RuleBasedStateMachine):
    """The dense twin has a row for each of `KEYS`, which is reset when that key is admitted."""

    @initialize(
        capacity=st.sampled_from([None, 8, 20]),
        min_count=st.integers(1, 3),
        choice=st.sampled_from(OPTIMIZERS),
        eviction=st.sampled_from(["lru", "lfu"]),
        padding=st.sampled_from([None, 1]),
    )
    def start(self, capacity, min_count, choice, eviction, padding):
        self.eviction, self.padding, self.lookups, self.last_lookup = eviction, padding, 0, {}
        self.capacity, self.min_count, self.choice = capacity, min_count, choice
        self.ours, self.optimizer = self.build()
        self.first = rst.DynamicEmbedding(3, dtype=torch.float64, seed=0)(KEYS).detach()
        self.weight = nn.Parameter(torch.zeros_like(self.first))
        self.reference = getattr(torch.optim, choice[0])([self.weight], lr=0.05, **choice[1])
        self.known, self.counts = {}, {}  # `known` is in the order of last use.

    def build(self):
        limits = {"capacity": self.capacity, "min_count": self.min_count, "eviction": self.eviction}
        limits["padding_idx"] = self.padding and int(KEYS[self.padding])
        seed = None if hasattr(self, "ours") else 0  # A table that resumes takes it from the state.
        table = rst.DynamicEmbedding(3, dtype=torch.float64, seed=seed, **limits)
        name, options = self.choice
        return table, getattr(rst.optim, name)(table.parameters(), lr=0.05, **options)

    def admit(self, batch, needed):
        """Do to the twin what a training lookup does, or return False if there is no room."""
        batch = [k for k in batch if k != self.padding]
        counts = {k: self.counts.get(k, 0) + batch.count(k) for k in batch}
        new = [k for k in counts if k not in self.known and counts[k] >= self.min_count]
        if not self.add(new, batch, needed):
            return False
        self.lookups += 1
        self.counts.update(counts), self.last_lookup.update(dict.fromkeys(batch, self.lookups))
        self.reset(new, self.first[new])
        return True

    def add(self, new, batch, needed):
        surplus = max(len(self.known) + len(new) - (self.capacity or len(KEYS)), 0)
        order = sorted(self.known, key=self.counts.get) if self.eviction == "lfu" else self.known
        evicted = [k for k in order if k not in needed and k not in batch][:surplus]
        if len(evicted) < surplus:
            return False
        self.forget(evicted)
        for k in batch:
            if k in new or self.known.pop(k, False):
                self.known.pop(k, None)
                self.known[k] = True
        return True

    def reset(self, ids, rows):
        self.weight.data[ids] = rows
        for name, x in self.reference.state[self.weight].items():
            if name != "step":
                x[ids] = self.choice[1].get("initial_accumulator_value", 0)

    def forget(self, gone):
        for k in gone:
            self.known.pop(k, None), self.counts.pop(k, None)

    def expected(self, batch):
        return self.weight[batch] * torch.tensor([k in self.known for k in batch]).view(-1, 1)

    @rule(passes=st.lists(st.lists(batches, min_size=1, max_size=2), min_size=1, max_size=2))
    def step(self, passes):
        needed, self.weight.grad = set(), torch.zeros_like(self.weight)
        for number, lookups in enumerate(passes):
            results = [(self.ours(KEYS[:0]), self.expected([]))]
            self.lookups += 1
            for batch in lookups:
                if self.admit(batch, needed):
                    results.append((self.ours(KEYS[batch]), self.expected(batch)))
                    needed |= self.known.keys() & set(batch)
                else:
                    with pytest.raises(RuntimeError, match="capacity"):
                        self.ours(KEYS[batch])
            if not number:  # The last step's gradient was still there during the lookups.
                self.optimizer.zero_grad()
            self.outputs = [torch.cat(side) for side in zip(*results, strict=True)]
            assert_close(*self.outputs, rtol=1e-5, atol=1e-5)
            for out in self.outputs:
                out.sin().sum().backward()
        rst.clip_grad_norm_(self.ours.parameters(), 2.0)
        nn.utils.clip_grad_norm_(self.weight, 2.0)
        self.optimizer.step(), self.reference.step()

    @rule(batch=batches)
    def remove(self, batch):
        self.ours.remove(KEYS[batch]), self.forget(batch)

    @rule(batch=batches)
    def insert(self, batch):
        batch = [k for k in batch if k != self.padding][:8]
        rows = torch.arange(3.0 * len(batch)).view(-1, 3).cos().double()
        self.ours.insert(KEYS[batch], rows)
        assert self.add({*batch} - {*self.known}, batch, ())
        for k, row in zip(batch, rows, strict=True):
            self.reset(k, row), self.counts.setdefault(k, 0)
            self.last_lookup[k] = self.lookups

    @rule(unused_for=st.integers(0, 9))
    def expire(self, unused_for):
        gone = [k for k in self.counts if self.last_lookup[k] <= self.lookups - unused_for]
        expected = KEYS[[k for k in gone if k in self.known]]
        assert sorted(self.ours.expire(unused_for).tolist()) == sorted(expected.tolist())
        self.forget(gone)

    @rule()
    def resume_from_a_folder(self):
        with tempfile.TemporaryDirectory() as folder:
            rst.save_checkpoint(folder, self.ours, self.optimizer)
            self.ours, self.optimizer = self.build()
            rst.load_checkpoint(folder, self.ours, self.optimizer)

    @rule()
    def evaluate(self):
        assert sorted(self.ours.keys().tolist()) == sorted(KEYS[list(self.known)].tolist())
        assert_close(self.ours.eval()(KEYS), self.expected(range(len(KEYS))), rtol=1e-5, atol=1e-5)
        self.ours.train()

    @rule(order=st.sampled_from([1, -1]), used=batches)
    def resume(self, order, used):
        torch.save([self.ours.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        self.ours, self.optimizer = parts = self.build()
        self.ours(KEYS[used[:8] * 3]).sum().backward()
        self.optimizer.step()
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for part, state in list(zip(parts, saved, strict=True))[::order]:
            part.load_state_dict(state)

    @rule(clone=st.sampled_from([copy.deepcopy, through_a_pickle]))
    def go_on_with_a_copy(self, clone):
        self.optimizer, self.ours = clone((self.optimizer, self.ours))

    def teardown(self):
        if hasattr(self, "known"):
            self.evaluate()


TestTwins = Twins.TestCase
TestTwins.settings = settings(
    max_examples=60, stateful_step_count=30, deadline=None, derandomize=True, database=None
)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_end", [False, True])
def test_bags_count_a_key_without_a_row_as_zeros(mode, has_end):
    ours = rst.DynamicEmbeddingBag(3, mode=mode, include_last_offset=has_end, min_count=2)
    ids, offsets = torch.tensor([0, 1, 0, 2, 2, 3]), torch.tensor([0, 2, 2, 6][: 3 + has_end])
    weights = torch.rand(6, requires_grad=True) if mode == "sum" else None
    out = ours(KEYS[ids], offsets, weights)
    rows = rst.DynamicEmbedding(3, seed=ours.seed)(KEYS[:4]).detach()
    rows = rows * torch.tensor([[1], [0], [1], [0]])
    theirs = nn.EmbeddingBag.from_pretrained(rows, False, mode=mode, include_last_offset=has_end)
    assert_close(out, expected := theirs(ids, offsets, weights))
    found, wanted = (
        torch.autograd.grad(y.sin().sum(), [m.weight, *[weights] * (mode == "sum")])
        for y, m in ((out, ours), (expected, theirs))
    )
    assert_close([found[0].values(), *found[1:]], [wanted[0][[0, 2]], *wanted[1:]])


@pytest.mark.parametrize("name", rst.optim.__all__)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_optimizer_follows_growth_and_eviction(name, dtype):
    table = rst.DynamicEmbedding(2, capacity=30, dtype=dtype)
    optimizer = getattr(rst.optim, name)(table.parameters(), lr=0.1)
    with pytest.warns() if name in ("Lamb", "Lars") else torch.enable_grad():
        for keys in torch.cat([KEYS, KEYS[:5]]).split(5):
            optimizer.zero_grad()
            (out := table(keys)).sum().backward()
            optimizer.step()
    assert_close(out, rst.DynamicEmbedding(2, dtype=dtype, seed=table.seed)(KEYS[:5]))
    assert len(table.keys()) == 30 and len(table.weight) == 31


def test_a_retained_graph_keeps_its_rows_and_a_removed_key_its_gradient_away():
    table = rst.DynamicEmbedding(1, capacity=2)
    optimizer, loss = rst.optim.SGD(table.parameters(), lr=1), table(KEYS[:2]).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="capacity=2"):
        table(KEYS[2:3])
    table.remove([0])
    before = table(KEYS[1:3]).detach()
    loss.backward()
    optimizer.step()
    assert_close(before - table(KEYS[1:3]), torch.tensor([[2.0], [0.0]]))


def test_counts_are_bounded_and_the_oldest_are_forgotten():
    table = rst.DynamicEmbedding(1, capacity=10, min_count=2)
    for keys in torch.arange(20_000).split(500):
        table(keys)
    assert table.state_dict()["candidate_keys"].tolist() == list(range(20_000 - 1024, 20_000))
    assert table._key_index.candidates.map.nbytes < 100_000
    assert table(torch.tensor([0, 19_999])).ravel().bool().tolist() == [False, True]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_lookup_counts_nothing(reentrant):
    table, x = rst.DynamicEmbedding(1, min_count=2), torch.ones((), requires_grad=True)
    checkpoint(lambda x: (table(KEYS[[0, 0, 1]]) * x).sum(), x, use_reentrant=reentrant).backward()
    assert table.keys().tolist() == [0] and table.weight.grad.values().tolist() == [[2]]


DAMAGE = {
    "version": lambda x: x + 1,
    "weight": lambda x: x[:-1],
    "keys": lambda x: x * 0,
    "last_used": lambda x: x.abs(),
    "candidate_keys": lambda x: x * 0,
    "candidate_counts": lambda x: -x,
    "candidate_last_seen": lambda x: x.float(),
    "counts": lambda x: torch.ones(1).long(),
    "lookup_numbers": lambda x: x.flip(0),
    "lookup_starts": lambda x: x + 1,
    "share": lambda x: x + 1,
    "seed": lambda x: ~x,
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_state_changes_nothing(name):
    saved, table = rst.DynamicEmbedding(2, min_count=2), rst.DynamicEmbedding(2)
    saved(KEYS[[0, 0, 1, 1, 2]]), table(KEYS[5:])
    state, before = saved.state_dict(), copy.deepcopy(table.state_dict())
    for damaged in (
        {**state, name: DAMAGE[name](state[name])},
        {k: x for k, x in state.items() if k != name},
    ):
        with pytest.raises(RuntimeError, match="refused"):
            table.load_state_dict(damaged, strict=False)
    assert_close(table.state_dict(), before)


def test_bad_input_changes_nothing():
    table = rst.DynamicEmbeddingBag(2, mode="sum")
    for error, arguments in [
        (TypeError, [torch.ones(1, 2)]),
        (TypeError, [torch.ones(1, 2).bool()]),
        (TypeError, [[[1]]]),
        (TypeError, [KEYS[None], None, KEYS[None]]),
        (ValueError, [KEYS, torch.tensor([0, 99])]),
    ]:
        with pytest.raises(error):
            table(*arguments)
    table.padding_idx = 9
    for error, call in [
        (TypeError, lambda: table.remove([0.5])),
        (TypeError, lambda: table.insert([0.5], torch.ones(1, 2))),
        (ValueError, lambda: table.insert([1, 2], torch.ones(2))),
        (ValueError, lambda: table.insert([1, 9], torch.ones(2, 2))),
        (TypeError, lambda: table.expire(1.5)),
        (ValueError, lambda: table.expire(-1)),
    ]:
        with pytest.raises(error):
            call()
    assert not len(table.keys())
    for options in (
        {"capacity": 0},
        {"min_count": 0},
        {"std": -1},
        {"mode": "min"},
        {"eviction": "fifo"},
        {"padding_idx": 2**64},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            rst.DynamicEmbeddingBag(2, **options)


def test_what_is_not_supported_raises():
    table = rst.DynamicEmbedding(2)
    with pytest.raises(NotImplementedError, match="exported"):
        torch.export.export(table, (KEYS,))
    with pytest.raises(TypeError, match="DynamicEmbedding"):
        rst.revert(table)
    with pytest.raises(NotImplementedError, match="shared memory"):
        table.share_memory()(KEYS)


def trained(keys, **options):
    table = rst.DynamicEmbedding(1, **options)
    optimizer = rst.optim.Adagrad(table.parameters())
    table(torch.tensor(keys)).sum().backward()
    optimizer.step()
    return table, optimizer


def test_an_optimizers_state_goes_only_with_its_own_keys():
    (table, optimizer), (other, its_optimizer) = trained([1, 2]), trained(list(range(7, 99)))
    saved = [part.state_dict() for part in (table, optimizer)]
    its_optimizer.load_state_dict(saved[1])
    other.eval()(torch.tensor([0]))
    with pytest.raises(ValueError, match="other keys"):
        other.train()(torch.tensor([0]))
    other.load_state_dict(saved[0])
    assert its_optimizer.state[other.weight]["sum"].sum() == 2
    other.load_state_dict(trained([1, 8])[0].state_dict())
    assert its_optimizer.state[other.weight]["sum"].sum() == 1
    saved[1]["state"][0]["sum"] = saved[1]["state"][0]["sum"][:3]
    with pytest.raises(ValueError, match="shape"):
        its_optimizer.load_state_dict(saved[1])


def test_neither_a_kept_state_nor_a_write_mixes_rows_up():
    table, optimizer = trained([1, 2], capacity=2)
    state, before = table.state_dict(), table.weight.detach().clone()
    optimizer.zero_grad()
    table(torch.tensor([3, 4])).sum().backward()
    assert_close(state["weight"], before)
    with torch.no_grad():
        table.weight.clamp_(-9, 9)
    with pytest.raises(RuntimeError, match="capacity"):
        table(torch.tensor([5]))


@pytest.mark.parametrize(
    "form", [list, tuple, lambda x: np.array(x, object), lambda x: [[k] for k in x]]
)
def test_remove_takes_unsigned_and_signed_keys_together(form):
    table = rst.DynamicEmbedding(1)
    table(torch.tensor([2**63, 5, 6, 2**64 - 2], dtype=torch.uint64))
    with pytest.raises(ValueError, match="key"):
        table.remove(form([5, 2**64]))
    table.remove(form([2**63, np.int32(5), -2]))
    assert table.keys().tolist() == [6]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding_is_left_out_of_the_bags_of_a_collection(mode):
    torch.manual_seed(0)
    paddings, ids = [None, 0, 2], torch.randint(4, (5, 3, 3))
    tables = [
        rst.DynamicEmbeddingBag(2, mode=mode, padding_idx=k if k is None else int(KEYS[k]), seed=0)
        for k in paddings
    ]
    first = rst.DynamicEmbedding(2, seed=0)(KEYS[:4]).detach()
    ours = rst.EmbeddingCollection(tables)
    weights = torch.rand(ids.shape, requires_grad=True) if mode == "sum" else None
    expected = [
        nn.functional.embedding_bag(
            ids[:, k],
            first,
            mode=mode,
            padding_idx=padding,
            per_sample_weights=None if weights is None else weights[:, k],
        )
        for k, padding in enumerate(paddings)
    ]
    results = ours(KEYS[ids], None, weights), torch.cat(expected, 1)
    assert_close(*results)
    assert (
        weights is None
        or assert_close(*(torch.autograd.grad(y.sum(), weights) for y in results)) is None
    )
    assert [len(ours[k].keys()) for k in range(3)] == [4, 3, 3]


def test_insert_replaces_a_row_that_awaits_its_gradient_and_needs_room():
    table, optimizer = trained([1, 2], capacity=2)
    optimizer.zero_grad()
    out = table(torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="capacity"):
        table.insert([1, 3], np.ones((2, 1)))
    table.insert([[1]], [[[5.0]]])
    out.sum().backward()
    optimizer.step()
    assert table(torch.tensor(1)) == 5 and table(torch.tensor(2)) < out[1]


def test_the_record_of_lookups_stays_small_and_exact():
    table = rst.DynamicEmbedding(1, capacity=5)
    for step in range(3000):
        table(torch.tensor([step if step in (700, 1500) else 0]))
    assert len(table._key_index.lookups) < 1100
    assert [table.expire(n).tolist() for n in (2300, 2299, 1500, 1499)] == [[], [700], [], [1500]]


def test_a_state_of_version_1_loads():
    state, table = (
        trained([1, 2])[0].state_dict(),
        rst.DynamicEmbedding(1, eviction="lfu", capacity=2),
    )
    added = "counts", "lookup_numbers", "lookup_starts", "share", "seed"
    table.load_state_dict(
        {k: x for k, x in state.items() if k not in added} | {"version": torch.tensor(1)}
    )
    assert not len(table.expire(1))
    table(torch.tensor([3]))
    assert sorted(table.keys().tolist()) == [2, 3]


@pytest.mark.parametrize("capacity", [None, 12])
@pytest.mark.parametrize("zeroes_first", [True, False])
def test_admission_leaves_a_gradient_pending(capacity, zeroes_first, monkeypatch):
    table = rst.DynamicEmbedding(2, capacity=capacity, std=0)
    optimizer, shown = rst.optim.SGD(table.parameters(), lr=1), []
    table(torch.arange(-12, 0))
    monkeypatch.setattr(Store, "show_gradient", lambda *_: shown.append(True))
    for keys in torch.arange(240).view(-1, 2, 3):
        if zeroes_first:
            optimizer.zero_grad()
        out = table(keys[0])
        if not zeroes_first:
            optimizer.zero_grad()
        out.sum().backward()
        table(keys[1]).sum().backward()
        optimizer.step()
    assert not shown
    assert (table.eval()(torch.arange(228 if capacity else 0, 240)) == -1).all()


def test_each_table_of_a_collection_keeps_the_rows_that_a_backward_pass_needs():
    tables = [rst.DynamicEmbeddingBag(1, mode="sum", capacity=3, std=0) for _ in range(2)]
    model = rst.EmbeddingCollection(tables)
    optimizer = rst.optim.SGD(model.parameters(), lr=1)
    out = model(torch.tensor([1, 2, 1, 3, 4, 5]), torch.tensor([0, 1, 3, 5, 6]))
    with torch.no_grad():
        for key in range(10, 14):
            tables[0](torch.tensor([[key]]))
        with pytest.raises(RuntimeError, match="capacity"):
            tables[1](torch.tensor([[6]]))
    tables[1].remove([4])
    out.backward(torch.tensor([[1.0, 2.0], [4.0, 8.0]]))
    optimizer.step()
    rows = [x.eval()(torch.arange(1, 6)[:, None]).ravel().tolist() for x in tables]
    assert rows == [[-5, -4, 0, 0, 0], [0, 0, -2, 0, -8]]
    assert not any(x._key_index.pins() for x in tables)


def test_indexing_the_weight_gives_a_dense_gradient():
    table = rst.DynamicEmbedding(2)
    optimizer = rst.optim.SGD(table.parameters(), lr=1)
    table(torch.tensor([5, 6]))
    table.weight[torch.tensor([1])].sum().backward()
    assert not table.weight.grad.is_sparse
    optimizer.step()
