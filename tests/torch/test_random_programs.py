"""Runs random programs on each kind of table, and compares all that they read with a dense twin."""

import copy
import io
import random
import warnings

import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from tests.support.copies import through_a_pickle
from tests.support.features import (
    HEIGHT,
    KEYS,
    Feature,
    Twin,
    build,
    call,
    call_table,
    random_batch,
)
from tests.support.idioms import OTHER_EDITS, READS, ROW_EDITS, ROW_READS, run
from tests.support.interrupts import interrupted

OPTIMIZERS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("AdamW", {"weight_decay": 0.2, "eps": 1e-12}),
    ("Adam", {"weight_decay": 0.1, "eps": 1e-2}),
    ("Adagrad", {"eps": 1e-2}),
    ("RMSprop", {"momentum": 0.5, "eps": 1e-2}),
]


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5)


class Program:
    """Each public method does one thing to our tables and to the twin."""

    def __init__(self, kinds, holder, seed):
        torch.manual_seed(seed)
        self._random, self._holder = random.Random(seed), holder
        modes = [None, "sum"] if seed % 2 else [None, "sum", "mean", "max"]
        self._features = [
            Feature(kind, self._random.choice(modes), self._random.choice([2, 2, 3]))
            for kind in self._random.sample(kinds * 4, 4 * len(kinds))[:5]
        ]
        self._rule = OPTIMIZERS[seed % len(OPTIMIZERS)]
        self._ours, self._twin = build(self._features, holder), Twin(self._features)
        self.replace_the_optimizer()

    def _new_optimizer(self, library, model):
        return getattr(library, self._rule[0])(model.parameters(), lr=0.05, **self._rule[1])

    def _pick(self, *kinds):
        """Return a list with the number and name of one table of these kinds, if there is any."""
        found = [(k, f"t{k}") for k, x in enumerate(self._features) if x.kind in kinds]
        return self._random.sample(found, min(len(found), 1))

    def _results(self):
        ragged = self._random.random() < 0.7
        can_weigh = all(getattr(table, "mode", "sum") == "sum" for table in self._twin.values())
        weighted = can_weigh and self._random.random() < 0.5
        batch = random_batch(self._features, self._random.randint(1, 4), ragged, weighted)
        ours = call(self._ours, self._features, batch, as_matrix=not ragged)
        theirs = self._twin(batch, self._reference)
        for k, name in self._pick("fixed", "dynamic", "sharded"):  # a second use of one table
            (bags,) = random_batch([self._features[k]], len(ours))
            ours = torch.cat(
                [ours, call_table(self._ours[name], bags.as_keys(self._features[k]))], 1
            )
            theirs = torch.cat([theirs, self._twin.look_up(k, bags, self._reference)], 1)
        for name in self._pick_own_parameter():  # a use that reads the weight without the module
            read, ids = self._random.choice([*ROW_READS.values()]), torch.randint(HEIGHT, (2,))
            ours = ours + read(self._ours[name].weight, ids).sum()
            theirs = theirs + read(self._twin[name].weight, ids).sum()
        assert_same(ours, theirs)
        return ours, theirs

    def _pick_own_parameter(self):
        return [name for _, name in self._pick("fixed") if self._holder != "stacked"]

    def _interrupted(self, work):
        return interrupted(work, self._random.randrange(400))

    def step(self):
        for optimizer in (self._optimizer, self._reference):
            optimizer.zero_grad(set_to_none=self._random.random() < 0.8)
        for _ in range(self._random.randint(1, 2)):
            for out in self._results():
                out.sin().sum().backward()
        for name in self._pick_own_parameter():
            for use in self._random.sample([*ROW_EDITS, *OTHER_EDITS, *READS], 3):
                print(use)
                ours, theirs = (run(use, m[name].weight) for m in (self._ours, self._twin))
                assert_same(ours, theirs)
        if self._random.random() < 0.5:
            assert_same(
                rst.clip_grad_norm_(self._ours.parameters(), 1.5),
                nn.utils.clip_grad_norm_(self._twin.parameters(), 1.5),
            )
        self._optimizer.step(), self._reference.step()

    def change_the_rate(self):
        rate = self._random.choice([0, 0.01, 0.1])
        for optimizer in (self._optimizer, self._reference):
            optimizer.param_groups[0]["lr"] = rate

    def change_an_option(self):
        for _, name in self._pick("fixed", "sharded"):
            padding = self._random.choice([None, 0, 1])
            self._ours[name].padding_idx = self._twin[name].padding_idx = padding
        for k, name in self._pick("fixed", "dynamic", "sharded"):
            if self._features[k].mode:
                mode = self._random.choice(["sum", "mean"])
                self._ours[name].mode = self._twin[name].mode = mode

    def replace_the_optimizer(self):
        self._optimizer = self._new_optimizer(rst.optim, self._ours)
        self._reference = self._new_optimizer(torch.optim, self._twin)

    @torch.no_grad()
    def read_rows(self):
        for _, name in self._pick("fixed", "sharded"):
            ids = torch.randint(HEIGHT, (3,))
            assert_same(self._ours[name].weight[ids], self._twin[name].weight[ids])

    @torch.no_grad()
    def write_rows(self):
        for _, name in self._pick("fixed", "sharded"):
            ids, values = torch.randperm(HEIGHT)[:2], torch.rand(2, 1).double()
            self._ours[name].weight[ids] = self._twin[name].weight[ids] = values

    def scale_every_weight(self):
        for model in (self._ours, self._twin):
            for p in model.parameters():
                p.data.mul_(0.9)

    def remove_keys(self):
        for k, name in self._pick("dynamic"):
            ids = torch.randint(HEIGHT, (4,))
            self._ours[name].remove(KEYS[ids])
            self._twin.known[k][ids] = False

    def look_up_without_a_gradient(self):
        with torch.no_grad():
            self._results()

    def evaluate(self):
        self._ours.eval(), self._twin.eval()
        self._results()
        self._ours.train(), self._twin.train()

    def interrupt_a_read(self):
        batch = random_batch(self._features, 3)
        self._ours.eval()
        if "sharded" not in {x.kind for x in self._features}:  # Ranks cannot stop halfway.
            self._interrupted(lambda: call(self._ours, self._features, batch))
        self._ours.train()
        self._interrupted(self._optimizer.state_dict)

    def compare_the_state(self):
        state = self._ours.state_dict()
        for k, (name, table) in enumerate(self._twin.items()):
            weight, known = state[f"{name}.weight"], self._twin.known[k]
            if self._features[k].kind == "dynamic":
                used = state[f"{name}.last_used"] >= 0
                keys, order = state[f"{name}.keys"][used].sort()
                assert torch.equal(keys, KEYS[known])
                weight = weight[used][order]
            weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            assert_same(weight, table.weight.detach()[known])

    def cast(self):
        for model in (self._ours, self._twin):
            model.float().double()

    def go_on_with_a_copy(self):
        clone = self._random.choice([copy.deepcopy, through_a_pickle])
        self._optimizer, self._ours = clone((self._optimizer, self._ours))

    def resume_from_a_checkpoint(self):
        torch.save([self._ours.state_dict(), self._optimizer.state_dict()], file := io.BytesIO())
        self._ours = build(self._features, self._holder)
        self._optimizer = self._new_optimizer(rst.optim, self._ours)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        pairs = list(zip((self._ours, self._optimizer), saved, strict=True))
        for part, state in self._random.sample(pairs, 2):
            part.load_state_dict(state)
        for name, table in self._twin.items():  # A checkpoint holds no options.
            for option in ("padding_idx", "mode"):
                if hasattr(self._ours[name], option):
                    setattr(self._ours[name], option, getattr(table, option))

    def fail(self):
        batch, k = random_batch(self._features, 3), self._random.randrange(len(self._features))
        feature, (ids, lengths, _) = self._features[k], batch[k]
        if feature.kind != "dynamic" and len(ids):
            batch[k] = batch[k]._replace(ids=ids + HEIGHT)
        elif feature.mode:
            batch[k] = batch[k]._replace(lengths=lengths + len(ids) + 1)
        else:
            return
        with pytest.raises((IndexError, ValueError)):
            if self._holder == "apart":
                call_table(self._ours[f"t{k}"], batch[k].as_keys(feature))
            else:
                call(self._ours, self._features, batch)


ACTIONS = [*(name for name in vars(Program) if not name.startswith("_")), *["step"] * 8]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("kinds", "holder"),
    [
        *((kind, "apart") for kind in ("fixed", "dynamic", "sharded")),
        *(("fixed", "stacked"), ("dynamic", "unstacked")),
        *(("fixed dynamic sharded", holder) for holder in ("stacked", "unstacked")),
    ],
)
def test_a_random_program_equals_its_dense_twin(kinds, holder, seed, request):
    warnings.simplefilter("ignore", rst.DenseStepWarning)
    if "sharded" in kinds:
        request.getfixturevalue("one_rank")
    else:  # In a process group, indexing a weight is dense.
        warnings.filterwarnings("error", ".*(the loss|is indexed|is transformed|is scored)")
    program = Program(kinds.split(), holder, seed)
    for action in [*random.Random(seed).choices(ACTIONS, k=40), "compare_the_state"]:
        print(action)  # which pytest shows after a failure
        getattr(program, action)()
