"""Runs random programs on each kind of table, and compares all that they read with a dense twin."""

import copy
import io
import random
import warnings
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from tests.support.copies import through_a_pickle
from tests.support.features import (
    HEIGHT,
    KEYS,
    Bags,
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


def summary(gradients):
    """Return sums over all rows, which depend neither on their order nor on rows of zeros."""
    dense = [g.detach().to_dense() for g in gradients if g is not None]
    return sum(torch.stack([g.sum(0), g.square().sum(0)]) for g in dense) if dense else None


class Pair(NamedTuple):
    """One of our parameters, and the twin's tables that it holds: several if it is a stack."""

    kind: str
    names: list[str]
    ours: torch.Tensor
    theirs: list[torch.Tensor]

    def both(self):
        return self.ours, *self.theirs

    def assert_same(self, ours, theirs):
        """Compare a gradient of our parameter with those of the twin's."""
        if self.kind == "dynamic" or ours is None:
            assert_same(summary([ours]), summary(theirs))
        else:
            assert_same(ours.to_dense(), torch.cat(theirs))

    def compare_gradients(self):
        self.assert_same(self.ours.grad, [w.grad for w in self.theirs])


class Observers:
    """Each public method watches or changes a gradient, and may be called at any moment."""

    def __init__(self, program):
        self._program, self._random = program, program._random
        self._kept, self._hooks, self._frozen = [], [], []

    def _pick(self, *kinds):
        found = [x for x in self._program._pairs() if not kinds or x.kind in kinds]
        return self._random.sample(found, min(len(found), 1))

    def _with_a_gradient(self, *kinds):
        return [x for x in self._pick(*kinds) if x.theirs[0].grad is not None]

    def _check(self):
        """Compare what the kept references show and what the hooks have seen."""
        for pair, ours, theirs in self._kept:
            pair.assert_same(ours, theirs)
        for _, ours, theirs, tables in self._hooks:
            assert len(ours) * tables == len(theirs)
            assert_same(summary(ours), summary(theirs))
            ours.clear(), theirs.clear()

    def _end_the_step(self):
        self._check()
        for w in self._frozen:
            w.requires_grad_(True)
        self._kept, self._frozen = [], []
        if self._random.random() < 0.6:
            self.remove_the_hooks()

    def read(self):
        for pair in self._pick():
            pair.compare_gradients()

    def interrupt_a_read(self):
        for pair in self._pick("fixed", "dynamic"):
            interrupted(lambda w=pair.ours: summary([w.grad]), self._random.randrange(20))

    def keep_a_reference(self):
        for pair in self._with_a_gradient("fixed", "sharded"):
            self._kept.append((pair, pair.ours.grad, [w.grad for w in pair.theirs]))

    def use_idioms(self):
        for pair in self._with_a_gradient("fixed"):
            if len(pair.theirs) == 1:
                self._kept.clear()  # since some of them assign to `.data`
                for use in self._random.sample([*ROW_EDITS, *OTHER_EDITS, *READS], 3):
                    print(use)
                    assert_same(*(run(use, w) for w in pair.both()))

    def assign_a_multiple(self):
        for pair in self._with_a_gradient():
            for w in pair.both():
                w.grad = w.grad * 0.5

    def assign_without_reading(self):
        for pair in self._pick("fixed"):
            values = [torch.randn(w.shape).double() for w in pair.theirs]
            pair.ours.grad = torch.cat(values)
            for w, g in zip(pair.theirs, values, strict=True):
                w.grad = g

    def assign_none(self):
        for pair in self._pick():
            for w in pair.both():
                w.grad = None

    def delete(self):
        for pair in self._pick():
            for w in pair.both():
                del w.grad

    def zero_through_the_model(self):
        set_to_none = self._random.random() < 0.5
        for model in self._program._models():
            model.zero_grad(set_to_none)

    def _add_hooks(self, method, hook):
        for pair in self._pick("fixed", "sharded"):
            if pair.ours.requires_grad:
                ours, theirs = [], []
                handles = [getattr(pair.ours, method)(partial(hook, ours))]
                handles += [getattr(w, method)(partial(hook, theirs)) for w in pair.theirs]
                self._hooks.append((handles, ours, theirs, len(pair.theirs)))

    def add_a_tensor_hook(self):
        def hook(seen, g):
            seen.append(g.to_dense().clone())
            return g * 0.5 if changes else None

        changes = self._random.random() < 0.5
        self._add_hooks("register_hook", hook)

    def add_a_hook_after_accumulation(self):
        def hook(seen, w):
            seen.append(None if w.grad is None else w.grad.to_dense().clone())  # None if frozen
            if changes and w.grad is not None:
                w.grad.mul_(0.5)

        changes = self._random.random() < 0.5
        self._add_hooks("register_post_accumulate_grad_hook", hook)

    def remove_the_hooks(self):
        self._check()
        while self._hooks:
            for handle in self._hooks.pop()[0]:
                handle.remove()

    def freeze(self):
        for pair in self._pick():
            self._frozen += [w.requires_grad_(False) for w in pair.both()]

    def _clip(self, ours, theirs, *options):
        first, second = (model.parameters() for model in self._program._models())
        results = ours(first, *options), theirs(second, *options)
        assert_same(*(x if x is None else float(x) for x in results))

    def clip(self):
        limit, order = self._random.choice([0.5, 1.5, 100]), self._random.choice([2, 2, 2, 1])
        self._clip(rst.clip_grad_norm_, nn.utils.clip_grad_norm_, limit, order)

    def clip_twice(self):
        self.clip(), self.clip()

    def clip_one_parameter(self):
        for pair in self._with_a_gradient():
            norms = rst.clip_grad_norm_(pair.ours, 0.3), nn.utils.clip_grad_norm_(pair.theirs, 0.3)
            assert_same(*norms)

    def clip_by_pytorch(self):
        if not self._program._has("sharded"):
            self._clip(nn.utils.clip_grad_norm_, nn.utils.clip_grad_norm_, 1.0)

    def clip_values(self):
        if any(w.grad is not None for w in self._program._twin.parameters()):  # or PyTorch's raises
            self._clip(rst.clip_grad_value_, nn.utils.clip_grad_value_, 0.4)


def public_names(kind):
    return [name for name in vars(kind) if not name.startswith("_")]


MOMENTS = ["before forward", "before backward", "between passes", "before step", "after step"]


class Program:
    """Each public method does one thing to our tables and to the twin."""

    def __init__(self, kinds, holder, seed, is_plain=False):
        torch.manual_seed(seed)
        self._random, self._holder = random.Random(seed), holder
        modes = [None, "sum"] if seed % 2 else [None, "sum", "mean", "max"]
        modes = [mode for mode in modes if mode != "max" or not is_plain]
        self._features = [
            Feature(kind, self._random.choice(modes), self._random.choice([2, 2, 3]))
            for kind in self._random.sample(kinds * 4, 4 * len(kinds))[:5]
        ]
        self._rule = OPTIMIZERS[seed % len(OPTIMIZERS)]
        self._ours, self._twin = build(self._features, holder), Twin(self._features)
        self._is_plain, self._observers, self._events = is_plain, Observers(self), {}
        self._given = []  # the inputs of our last forward pass
        self.replace_the_optimizer()

    def _models(self):
        return self._ours, self._twin

    def _has(self, kind):
        return any(x.kind == kind for x in self._features)

    def _pairs(self):
        """Return a `Pair` for each of our parameters, in their order."""
        stacks, own = {}, []
        for k, x in enumerate(self._features):
            if x.kind == "fixed" and self._holder == "stacked":
                stacks.setdefault((x.mode, x.width), (x.kind, []))[1].append(f"t{k}")
            else:
                own.append((x.kind, [f"t{k}"]))
        groups = zip([*stacks.values(), *own], self._ours.parameters(), strict=True)
        return [
            Pair(kind, names, w, [self._twin[name].weight for name in names])
            for (kind, names), w in groups
        ]

    def _new_optimizer(self, library, model):
        return getattr(library, self._rule[0])(model.parameters(), lr=0.05, **self._rule[1])

    def _pick(self, *kinds):
        """Return a list with the number and name of one table of these kinds, if there is any."""
        found = [(k, f"t{k}") for k, x in enumerate(self._features) if x.kind in kinds]
        return self._random.sample(found, min(len(found), 1))

    def _copied(self, bags):
        self._given.append(Bags(*(x if x is None else x.clone() for x in bags)))
        return self._given[-1]

    def _results_of_one(self, k, examples):
        (bags,) = random_batch([self._features[k]], examples)
        ours = call_table(self._ours[f"t{k}"], self._copied(bags.as_keys(self._features[k])))
        theirs = self._twin.look_up(k, bags, self._reference)
        for pair in self._pairs():  # The other tables of a stack get a gradient of zeros.
            if f"t{k}" in pair.names:
                theirs = theirs + sum(0 * w.sum() for w in pair.theirs)
        return ours, theirs

    def _results(self, only=None):
        """Return both models' results. With `only`, those tables are called one by one."""
        self._given, examples = [], self._random.randint(1, 4)
        if only:
            parts = [self._results_of_one(k, examples) for k in only]
        else:
            ragged = self._random.random() < 0.7
            can_weigh = all(getattr(x, "mode", "sum") == "sum" for x in self._twin.values())
            weighted = can_weigh and self._random.random() < 0.5
            batch = random_batch(self._features, examples, ragged, weighted)
            ours = call(self._ours, self._features, map(self._copied, batch), as_matrix=not ragged)
            parts = [(ours, self._twin(batch, self._reference))]
            if self._random.random() < 0.5:  # a second use of one table
                parts.append(self._results_of_one(self._random.randrange(len(batch)), examples))
        ours, theirs = (torch.cat(side, 1) for side in zip(*parts, strict=True))
        may_index = not (only or self._is_plain or self._observers._hooks)  # Hooks make it dense.
        if may_index and self._random.random() < 0.25:
            for name in self._pick_own_parameter():  # a use of the weight without the module
                read, ids = self._random.choice([*ROW_READS.values()]), torch.randint(HEIGHT, (2,))
                ours = ours + read(self._ours[name].weight, ids).sum()
                theirs = theirs + read(self._twin[name].weight, ids).sum()
        assert_same(ours, theirs)
        return ours, theirs

    def _pick_own_parameter(self):
        return [name for _, name in self._pick("fixed") if self._holder != "stacked"]

    def _interrupted(self, work):
        return interrupted(work, self._random.randrange(400))

    def _reach(self, moment):
        for name in self._events.pop(moment, ()):
            print(f"  {moment}: {name}")
            getattr(self._observers, name)()

    def _losses(self, only=None):
        offset = torch.zeros((), requires_grad=True)  # in case every table is frozen
        losses = [(out + offset).sin().sum() for out in self._results(only)]
        self._reach("before backward")
        return losses

    def _trained(self, *kinds):
        return [x for x in self._pairs() if x.kind in kinds and x.ours.requires_grad]

    def _backward(self, only=None):
        for loss in self._losses(only):
            loss.backward()

    def _backward_twice(self):
        losses = self._losses()
        for retain_graph in (True, False):
            for loss in losses:
                loss.backward(retain_graph=retain_graph)
            self._reach("between passes")

    def _backward_after_asking_autograd(self):
        before = {id(x.ours) for x in self._trained("fixed")}
        ours, theirs = self._losses()
        for pair in [x for x in self._trained("fixed") if id(x.ours) in before][:2]:
            (g,) = torch.autograd.grad(ours, pair.ours, retain_graph=True)
            pair.assert_same(g, torch.autograd.grad(theirs, pair.theirs, retain_graph=True))
        if self._random.random() < 0.5:
            ours.backward(), theirs.backward()

    def _backward_to_some_inputs(self):
        ours, theirs = self._losses()
        if pairs := self._trained("fixed")[::2]:
            ours.backward(inputs=[x.ours for x in pairs])
            theirs.backward(inputs=[w for x in pairs for w in x.theirs])

    def _backward_with_a_dense_use(self):
        ours, theirs = self._losses()
        for pair in self._trained("fixed")[:1]:
            ours = ours + pair.ours.cos().sum()
            theirs = theirs + sum(w.cos().sum() for w in pair.theirs)
        ours.backward(), theirs.backward()

    def _backward_and_refill_the_inputs(self):
        ours, theirs = self._results()
        if not theirs.requires_grad:  # Every table is frozen.
            return
        if self._random.random() < 0.5:
            for bags in self._given:
                bags.ids.zero_()
        g = torch.randn(ours.shape).double()
        theirs.backward(g.clone()), ours.backward(g)
        for x in (g, *(x for bags in self._given for x in bags if x is not None)):
            x.fill_(7)

    def _zero_grad(self):
        set_to_none = self._random.random() < 0.8
        for optimizer in (self._optimizer, self._reference):
            optimizer.zero_grad(set_to_none)

    def _update(self):
        self._optimizer.step(), self._reference.step()

    def step(self):
        """Take a step in which nothing reads a gradient, apart from our clipping."""
        self._zero_grad()
        for _ in range(self._random.choice([1, 1, 1, 2, 4])):
            self._backward()
        if self._random.random() < 0.3:
            self._observers.clip()
        self._update()

    def observed_step(self):
        """Take a step with observers at random moments, and with unusual backward passes."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rst.DenseStepWarning)
            self._observed_step()

    def _observed_step(self):
        for name in self._random.choices(public_names(Observers), k=self._random.randint(1, 3)):
            self._events.setdefault(self._random.choice(MOMENTS), []).append(name)
        passes = [name for name in vars(Program) if name.startswith("_backward")]
        if self._random.random() < 0.8:
            self._zero_grad()
        self._reach("before forward")
        count = 2 if "between passes" in self._events else self._random.randint(1, 2)
        for name in self._random.choices([*passes, *["_backward"] * 4], k=count):
            print(f"  {name}")
            getattr(self, name)()
            self._reach("between passes")
        self._reach("before step")
        self._update()
        self._reach("after step")
        self._events.clear()
        self._observers._end_the_step()

    def step_without_zeroing(self):
        self._backward()
        self._update()

    def step_twice_on_one_gradient(self):
        self.step()
        self._update()

    def step_with_some_tables(self):
        only = self._random.sample(range(len(self._features)), self._random.randint(1, 3))
        for _ in range(self._random.randint(1, 3)):
            self._zero_grad()
            self._backward(only)
            self._update()

    def step_with_a_scaler(self):
        if self._has("sharded"):  # which needs a scaler that asks the other ranks
            return
        self._observers.remove_the_hooks()
        scalers = [torch.amp.GradScaler(self._twin["t0"].weight.device.type, 8.0) for _ in "ab"]
        for factor in self._random.sample([1, 1, torch.inf], 2):
            optimizers, unscales = (self._optimizer, self._reference), self._random.random() < 0.5
            for scaler, optimizer, loss in zip(scalers, optimizers, self._losses(), strict=True):
                optimizer.zero_grad()
                scaler.scale(loss * factor).backward()
                if unscales:
                    scaler.unscale_(optimizer)
            if unscales and factor == 1:
                self._observers.clip()
            for scaler, optimizer in zip(scalers, optimizers, strict=True):
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            assert scalers[0].get_scale() == scalers[1].get_scale()

    def interrupt_a_backward_pass(self):
        """Each table must have all of the pass's gradient or none of it."""
        if self._has("sharded"):  # Ranks cannot stop halfway.
            return
        self._observers.remove_the_hooks()
        self._optimizer.zero_grad(), self._reference.zero_grad()
        self._backward()
        before = {w: w.grad.clone() for w in self._twin.parameters()}
        ours, theirs = self._losses()
        was_interrupted = self._interrupted(ours.backward)
        theirs.backward()
        if self._random.random() < 0.5:  # Nothing of it may then be left.
            return self.step()
        for pair in self._pairs():
            try:
                pair.compare_gradients()
            except AssertionError:
                assert was_interrupted
                for w in pair.theirs:
                    w.grad = before[w]
                pair.compare_gradients()
        self._update()

    def interrupt_a_step(self):
        """Each table must have taken all of the step or none of it."""
        if self._has("sharded"):
            return
        for optimizer in (self._optimizer, self._reference):
            optimizer.param_groups[0]["lr"] = 0.05  # so that the weights show which it was
        self._zero_grad()
        self._backward()
        state = self._reference.state
        before = {w: (w.detach().clone(), copy.deepcopy(state[w])) for w in self._twin.parameters()}
        was_interrupted = self._interrupted(self._optimizer.step)
        self._reference.step()
        weights, saved = self._weights(), self._optimizer.state_dict()["state"]
        for k, pair in enumerate(self._pairs() if was_interrupted else ()):
            name, w = pair.names[0], pair.theirs[0]
            if "step" in state[w]:
                has_stepped = saved.get(k, {}).get("step", 0) == state[w]["step"]
            else:
                known = self._twin.known[int(name[1:])]
                old, new = (weights[name].dist(x[known]) for x in (before[w][0], w.detach()))
                has_stepped = new <= old
            for w in () if has_stepped else pair.theirs:
                w.data, state[w] = before[w]
        self.compare_the_state()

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
            if (g := self._twin[name].weight.grad) is not None:
                g[ids] = 0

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
        if not self._has("sharded"):  # Ranks cannot stop halfway.
            self._interrupted(lambda: call(self._ours, self._features, batch))
        self._ours.train()
        self._interrupted(self._optimizer.state_dict)

    def _weights(self):
        """Return the rows of each of our tables, in the order of the twin's known rows."""
        state, weights = self._ours.state_dict(), {}
        for k, name in enumerate(self._twin):
            weight, known = state[f"{name}.weight"], self._twin.known[k]
            if self._features[k].kind == "dynamic":
                used = state[f"{name}.last_used"] >= 0
                keys, order = state[f"{name}.keys"][used].sort()
                assert keys.tolist() == KEYS[known].tolist()
                weight = weight[used][order]
            weights[name] = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        return weights

    def compare_the_state(self):
        for (name, weight), known in zip(self._weights().items(), self._twin.known, strict=True):
            assert_same(weight, self._twin[name].weight.detach()[known])

    def _forget_what_a_copy_lacks(self):
        self._observers.remove_the_hooks()
        self._twin.zero_grad()

    def cast(self):
        for model in (self._ours, self._twin):
            model.float().double()

    def go_on_with_a_copy(self):
        self._forget_what_a_copy_lacks()
        clone = self._random.choice([copy.deepcopy, through_a_pickle])
        self._optimizer, self._ours = clone((self._optimizer, self._ours))

    def resume_from_a_checkpoint(self):
        self._forget_what_a_copy_lacks()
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


ACTIONS = [*public_names(Program), *["step"] * 14, *["observed_step"] * 10]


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


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("holder", ["apart", "stacked", "unstacked"])
@pytest.mark.parametrize("kinds", ["fixed", "fixed dynamic"])
def test_plain_steps_in_a_row_equal_those_of_the_dense_twin(kinds, holder, seed):
    warnings.simplefilter("error", rst.DenseStepWarning)
    program = Program(kinds.split(), holder, seed, is_plain=True)
    for _ in range(2):
        program.change_an_option()  # which gives some tables padding
        for _ in range(5):
            program.step()
    program.compare_the_state()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("holder", ["apart", "stacked", "unstacked"])
def test_an_observer_among_plain_steps_sees_what_the_dense_twin_shows(holder, seed):
    warnings.simplefilter("ignore", rst.DenseStepWarning)
    program = Program(["fixed", "dynamic"] if seed % 3 == 0 else ["fixed"], holder, seed, True)
    for _ in range(10):
        program.step()
        program.observed_step()
    program.compare_the_state()
