"""Tests that a table's state survives interrupts, other threads and any sequence of uses."""

import copy
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.copies import through_a_pickle
from tests.support.interrupts import interrupted
from tests.support.momentum import ROW_500, build, train

pytestmark = pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")


@pytest.mark.parametrize("read", ["state_dict", "lookup", "index"])
def test_an_interrupted_read_changes_nothing(read):
    for at in itertools.count():
        model, optimizer = train(*build())
        ids = torch.tensor([500, 3])
        work = {"state_dict": model.state_dict, "lookup": lambda: model(ids)}  # noqa: B023
        stopped = interrupted(work.get(read, lambda: model.weight[ids]), at)  # noqa: B023
        assert model.weight[500].item() == pytest.approx(ROW_500), at
        assert train(model, optimizer, [2])[0].weight[500].item() == pytest.approx(0.6561), at
        if not stopped:
            break
    assert at > 5


@pytest.mark.parametrize("before", [[], [500, 1, 1]])
def test_an_interrupted_step_is_taken_wholly_or_not_at_all(before):
    outcomes = set()
    for at in itertools.count():
        model, optimizer = train(*build(), before)
        optimizer.zero_grad()
        model(torch.tensor([2])).sum().backward()
        stopped = interrupted(optimizer.step, at)
        taken = int(optimizer.state[model.weight].get("step", 0)) - len(before)
        twin, _ = train(*build(ours=False), [*before, *[2] * taken, 500, 3])
        assert_close(train(model, optimizer, [500, 3])[0].weight, twin.weight, msg=str(at))
        outcomes.add((stopped, taken))
        if not stopped:
            break
    assert outcomes == {(True, 0), (True, 1), (False, 1)}


def test_another_thread_reads_while_one_trains():
    rows = [k * k % 50 for k in range(400)]
    model, optimizer = build()
    done, errors = threading.Event(), []

    def read():
        try:
            while not done.is_set():
                model(torch.arange(50)), model.weight[torch.arange(50)]
        except Exception as error:
            errors.append(error)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        train(model, optimizer, rows)
    finally:
        done.set()
        reader.join()
    assert not errors
    assert_close(model.weight, train(*build(ours=False), rows)[0].weight)


HEIGHT, WIDTH = 30, 3
OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True}),
    ("SGD", {"weight_decay": 0.2}),
    ("AdamW", {"weight_decay": 0.2}),
    ("Adam", {"weight_decay": 0.1, "eps": 1e-3}),
    ("Adam", {"amsgrad": True}),
    ("Adagrad", {"weight_decay": 0.1, "eps": 1e-3}),
    ("Adagrad", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "eps": 1e-2}),
]
ids = st.lists(st.integers(0, HEIGHT - 1), max_size=4).map(lambda x: torch.tensor(x).long())
moments = st.none() | st.integers(0, 300)


class Side:
    """A table with its optimizer: ours, or the dense twin."""

    def __init__(self, library, choice):
        torch.manual_seed(0)
        self.library, self.kept = library, None
        self.model = nn.ModuleDict({"table": nn.Embedding(HEIGHT, WIDTH, dtype=torch.float64)})
        if library is rst.optim:
            rst.convert(self.model)
        self.new_optimizer(choice)

    @property
    def weight(self):
        return self.model.table.weight

    @property
    def state(self):
        return {k: x for k, x in self.optimizer.state[self.weight].items() if k != "step"}

    def new_optimizer(self, choice):
        name, options = choice
        self.optimizer = getattr(self.library, name)([self.weight], lr=0.05, **options)

    def backward(self, ids, tied):
        self.optimizer.zero_grad()
        out = self.model.table(ids)
        (self.model.head(out) if tied and "head" in self.model else out).add(
            1
        ).square().sum().backward()


class Twins(RuleBasedStateMachine):
    """Does the same things to both sides, and compares whatever they read."""

    def same(self, read):
        with torch.no_grad():
            assert_close(*map(read, self.sides), rtol=1e-4, atol=1e-4)

    @initialize(choice=st.sampled_from(OPTIMIZERS))
    def start(self, choice):
        self.sides = self.ours, self.theirs = Side(rst.optim, choice), Side(torch.optim, choice)

    @rule(batches=st.lists(ids, min_size=1, max_size=6), tied=st.booleans(), at=moments)
    def steps(self, batches, tied, at):
        for k, batch in enumerate(batches):
            for side in self.sides:
                side.backward(batch, tied and not k)
            before = self.count()
            if k != 1 or at is None:
                self.ours.optimizer.step()
            else:
                interrupted(self.ours.optimizer.step, at)
            if self.count() > before:
                self.theirs.optimizer.step()

    def count(self):
        return int(self.ours.optimizer.state[self.ours.weight].get("step", 0))

    @rule(ids=ids, at=moments, way=st.integers(0, 3))
    def read(self, ids, at, way):
        read = [
            lambda side: side.model.table(ids),
            lambda side: side.weight[ids],
            lambda side: F.embedding(ids, side.weight),
            lambda side: side.weight.sum(0),
        ][way]
        if at is not None:
            interrupted(lambda: read(self.ours), at // 4)
        self.same(read)

    @rule(ids=ids)
    def read_the_state(self, ids):
        if self.ours.state:
            self.same(lambda side: {k: x[ids] for k, x in side.state.items()})

    @rule(ids=ids, way=st.integers(0, 3))
    @torch.no_grad()
    def write(self, ids, way):
        for side in self.sides:
            if way == 0:
                side.weight[ids] = 0.5
            elif way == 1:
                side.weight.data = side.weight.data * 0.9
            elif way == 2:
                nn.init.constant_(side.weight, 0.3)
            else:
                for x in side.state.values():
                    x.mul_(0.5)

    @rule(keep=st.booleans())
    def keep_or_drop_a_view(self, keep):
        self.same(lambda side: side.kept)
        for side in self.sides:
            side.kept = side.weight.detach() if keep else None

    @rule()
    def tie(self):
        for side in self.sides:
            side.model["head"] = nn.Linear(WIDTH, HEIGHT, bias=False)
            side.model.head.weight = side.weight

    @rule(lr=st.sampled_from([0, 0.01, 0.05]), first=st.sampled_from([0.5, 0.9]))
    def schedule(self, lr, first):
        for side in self.sides:
            group = side.optimizer.param_groups[0]
            group["lr"] = lr
            if "betas" in group:
                group["betas"] = first, 0.999
            elif group.get("momentum"):
                group["momentum"] = first

    @rule(choice=st.sampled_from(OPTIMIZERS))
    def replace_the_optimizer(self, choice):
        for side in self.sides:
            side.new_optimizer(choice)

    @rule()
    def checkpoint(self):
        for side in self.sides:
            for part in (side.optimizer, side.model):
                part.load_state_dict(copy.deepcopy(part.state_dict()))

    @rule(clone=st.sampled_from([copy.deepcopy, through_a_pickle]))
    def go_on_with_a_copy(self, clone):
        for side in self.sides:
            side.optimizer.zero_grad()
            side.model, side.optimizer = clone((side.model, side.optimizer))

    def teardown(self):
        if hasattr(self, "sides"):
            self.same(lambda side: (side.kept, side.model.state_dict()))


TestTwins = Twins.TestCase
TestTwins.settings = settings(
    max_examples=60, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
