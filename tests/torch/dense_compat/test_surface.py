"""Makes every call that a matrix takes on tensors with pending steps, beside a dense twin."""

import copy
import functools
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import rowsparse.torch as rst
from rowsparse.torch import internals
from tests.support import surface
from tests.support.embeddings import is_behind

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = 6, 4
START = surface.sample(SHAPE)
SUBJECTS = "weight", "state", "stacked"


class Run:
    """A table under SGD with momentum and decay, of which one tensor is the subject of calls."""

    def __init__(self, subject, ours=True):
        self.subject, self.ours = subject, ours
        self.names = "abc" if subject == "stacked" else "b"
        tables = {x: nn.Embedding(*SHAPE) for x in self.names}
        self.model = rst.convert(nn.ModuleDict(tables)) if ours else nn.ModuleDict(tables)
        if ours and subject == "stacked":
            self.model = rst.EmbeddingCollection(tables, stack=True)
        self.parameter = [*self.model.parameters()][-1]
        library = rst.optim if ours else torch.optim
        self.optimizer = library.SGD(self.model.parameters(), 0.05, momentum=0.5, weight_decay=1)
        self.restart()

    def restart(self):
        """Start anew, and take a step on row 0, which every other row of ours misses."""
        self.optimizer.state.clear()
        for p in self.model.parameters():
            p.detach().view(-1, *SHAPE).copy_(START)
        sum(self.model[x](torch.tensor([0])).sum() for x in self.names).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert not self.ours or is_behind(self.parameter)
        return self

    def tensor(self):
        if self.subject == "state":
            return self.optimizer.state[self.parameter]["momentum_buffer"]
        return self.model["b"].weight

    def tensors(self):
        """Return the subject, and then every other table."""
        others = [x for x in self.names if x != "b" or self.subject == "state"]
        return [self.tensor(), *(self.model[x].weight for x in others)]


@functools.cache
def dense_tensors(subject):
    return Run(subject, ours=False).tensors()


def outcome(call, x):
    try:
        return call(x)
    except Exception as error:
        return error.with_traceback(None)  # whose frames would keep a view alive


def problem_of(call, run):
    """Return how a call's result, or what it leaves behind, differs from the twin's."""
    before = dense_tensors(run.subject)
    twins = [copy.deepcopy(before[0]), *before[1:]]
    actual, expected = outcome(call, run.tensor()), outcome(call, twins[0])
    if isinstance(expected, Exception):
        return None if isinstance(call, surface.Call) else f"the twin raises {expected!r}"
    if isinstance(actual, Exception) and "build it with stack=False" in str(actual):
        return surface.difference(run.tensors(), before)
    if twins[0].numel() > START.numel() and "not resizable" in str(actual):
        return None  # A table's memory cannot grow, as that of `out=` may have to.
    return surface.difference([actual, *run.tensors()], [expected, *twins])


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_call_gives_the_twins_result_or_a_deliberate_error(subject):
    problems, run = [], Run(subject)
    dense_tensors(subject)
    for call in surface.calls(SHAPE):
        if subject == "stacked" and re.search("storage_offset|slice_inverse", call.name):
            continue  # These tell where in its storage a tensor lies.
        with torch.no_grad():
            problem = problem_of(call, run)
            is_intact = (run.tensor().shape, run.tensor().stride()) == (SHAPE, START.stride())
        if problem:
            problems.append(f"{call.name}: {problem}")
        may_be_odd = re.search(r"(detach|requires_grad|set)_|asarray", call.name)
        run = run.restart() if is_intact and not (problem or may_be_odd) else Run(subject)
    assert not problems, "\n".join(problems)


def twice(x):
    return x * 2


def assigned(x):
    (other := torch.zeros(1)).data = x
    return other


def as_gradient(x):
    (leaf := torch.ones(SHAPE, requires_grad=True)).backward(x)
    return leaf.grad


def as_vector(x):
    x.requires_grad_()
    return torch.autograd.grad(x + torch.ones(SHAPE), x, x)[0] * 1


def without_the_hook(x):
    with internals.subclass_hooks_off():
        return x[1:] * 2


def under_a_mode(x):
    with FlopCounterMode(display=False):
        return torch.vmap(twice)(x)


def in_inference_mode(x):
    with torch.inference_mode():
        return torch.tensor(x)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


# The ways to a tensor's values that are no plain call of a function or a method.
ROUTES = {
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "Tensor": torch.Tensor,
    "FloatTensor": torch.FloatTensor,
    "Variable": torch.autograd.Variable,
    "Parameter": nn.Parameter,
    "new": lambda x: torch.ones(1).new(x),
    "new_tensor": lambda x: torch.ones(1).new_tensor(x),
    "set_": lambda x: torch.no_grad()(torch.ones(1).set_)(x),
    "coo": lambda x: torch.sparse_coo_tensor([[*range(len(x))]], x),
    "nested": lambda x: torch.nested.nested_tensor([x]).unbind(),
    "jagged": lambda x: torch.nested.nested_tensor([x], layout=torch.jagged).values(),
    "to_dlpack": lambda x: torch.from_dlpack(torch.to_dlpack(x)),
    "utils.dlpack": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "operator": functools.partial(torch.ops.aten.mul, other=2),
    "vmap": torch.vmap(twice),
    "vmap of nothing": torch.vmap(lambda x: x),
    "grad": torch.func.grad(lambda x: x.square().sum()),
    "jacrev": torch.func.jacrev(torch.sin),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
    "functionalize": torch.func.functionalize(twice),
    "script": lambda x: torch.jit.script(twice)(x),
    "trace": lambda x: torch.jit.trace(twice, torch.ones(SHAPE))(x),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    **{f.__name__: f for f in (assigned, as_gradient, as_vector, without_the_hook)},
    **{f.__name__: f for f in (under_a_mode, in_inference_mode, saved_and_loaded)},
}


@pytest.mark.parametrize("subject", ["weight", "state"])
@pytest.mark.parametrize("route", ROUTES)
def test_routes_around_the_hook(route, subject):
    if route in ("script", "trace") and not hasattr(torch.jit, route):
        pytest.skip("this PyTorch has no TorchScript")
    assert problem_of(ROUTES[route], Run(subject)) is None


def test_only_a_tensor_with_pending_steps_is_trapped(monkeypatch):
    run, sprung = Run("weight"), []
    some_rows = run.parameter[1:3]
    assert is_behind(run.parameter)
    run.optimizer.sync()
    monkeypatch.setattr(internals, "on_trap", sprung.append)
    for x in (some_rows, run.parameter, run.optimizer.state[run.parameter]["momentum_buffer"]):
        x.sum()
    assert not sprung


def test_no_step_is_deferred_without_traps(monkeypatch):
    monkeypatch.setattr(internals, "CAN_TRAP", False)
    table = rst.Embedding.from_pretrained(torch.ones(4, 1), freeze=False)
    table(torch.tensor(1)).backward()
    with pytest.warns(rst.DenseStepWarning, match="earlier PyTorch"):
        rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=1).step()
    assert torch.tensor(table.weight)[:, 0].tolist() == [0.5, 0, 0.5, 0.5]
