"""Tests optimizer state in bfloat16, against the same run with state in float32."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import is_behind

HALF = torch.bfloat16
SETTINGS = [
    ("AdamW", {}),
    ("Adam", {"amsgrad": True}),
    ("RowwiseAdam", {}),
    ("SparseAdam", {}),
    ("SGD", {"momentum": 0.9}),
    ("Adagrad", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Lamb", {}),
    ("Lars", {"momentum": 0.9}),
]


def model_of(table=None):
    torch.manual_seed(0)
    return nn.Sequential(table or rst.Embedding(40, 8), nn.Linear(8, 8, bias=False))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.tensor([step % 3, 3 + step % 37])).sum().backward()
        optimizer.step()


def types_in(optimizer):
    return {x.dtype for state in optimizer.state.values() for x in state.values() if x.ndim}


@pytest.mark.filterwarnings("ignore:a step of")
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_every_optimizer_follows_its_float32_run(name, options):
    moves, start = [], model_of()[0].weight.detach()
    for dtype in (None, HALF):
        model = model_of()
        optimizer = getattr(rst.optim, name)(model.parameters(), 1e-3, state_dtype=dtype, **options)
        train(model, optimizer, range(12))
        moves.append(model[0].weight.detach() - start)
    for state in optimizer.state.values():
        for key, x in state.items():
            is_precise = x.ndim == 1 or key in ("square_avg", "grad_avg")
            assert key == "step" or x.dtype == (torch.float32 if is_precise else HALF)
    assert (moves[1] - moves[0]).norm() < 0.01 * moves[0].norm()


@pytest.mark.both_backends
@pytest.mark.parametrize("route", ["dense", "closed form", "replay"])
def test_small_changes_add_up_with_independent_noise(route):
    """Each step changes every value by far less than its spacing, so the nearest would stay."""
    table = rst.Embedding.from_pretrained(torch.ones(2, 2048, dtype=HALF), freeze=False)
    options = {"betas": (0.9, 0.999), "weight_decay": 1e3, "amsgrad": route == "replay"}
    optimizer = rst.optim.AdamW(table.parameters(), 1e-6, state_dtype=HALF, **options)
    names = "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * (route == "replay")
    state = {x: torch.ones_like(table.weight.detach()) for x in names}
    optimizer.state[table.weight] = state | {"step": torch.tensor(5000.0)}
    del state
    for step in range(8):
        optimizer.zero_grad()
        table(torch.tensor([0, 1] if route == "dense" else [0])).mul(0).sum().backward()
        optimizer.step()
        assert route == "dense" or is_behind(table.weight)
        if route == "closed form" or step == 7:
            table(torch.tensor([1]))
    state = optimizer.state_dict()["state"][0]
    rows = torch.stack([x[1].detach().double() for x in (table.weight, *map(state.get, names[:2]))])
    expected = torch.tensor([0.999, 0.9, 0.999], dtype=torch.float64) ** 8
    assert_close(rows.mean(1), expected, rtol=0, atol=5e-4)
    assert (torch.corrcoef(rows) - torch.eye(3)).abs().max() < 0.1
    # Independent steps go down one spacing each with a chance of 0.256, so the count is binomial.
    assert_close(rows[2].var().item() * 256**2, 8 * 0.256 * 0.744, rtol=0.2, atol=0)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_long_run_follows_float32_state(amsgrad):
    results = []
    for dtype in (None, HALF):
        table = rst.Embedding.from_pretrained(torch.zeros(4, 4096), freeze=False)
        optimizer = rst.optim.Adam(table.parameters(), amsgrad=amsgrad, state_dtype=dtype)
        for step in range(1500):
            optimizer.zero_grad()
            table(torch.tensor([0, 1 + step % 3])).sum().mul(1 if step < 700 else 0.1).backward()
            optimizer.step()
        second = optimizer.state_dict()["state"][0]["exp_avg_sq"].float()
        results.append(torch.stack([table.weight.detach().mean(1), second.mean(1)]))
    assert_close(*results, rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", ["fixed", "dynamic"])
@pytest.mark.parametrize("way", ["state_dict", "pickle", "checkpoint"])
def test_a_run_resumes(kind, way, tmp_path):
    def build(**options):
        model = model_of(rst.DynamicEmbedding(8, seed=1) if kind == "dynamic" else None)
        return model, rst.optim.AdamW(model.parameters(), **options)

    first, second = build(state_dtype=HALF), build()
    train(*first, range(4))
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    elif way == "checkpoint":
        rst.save_checkpoint(tmp_path / "run", *first)
        rst.load_checkpoint(tmp_path / "run", *second)
    else:
        for old, new in zip(first, second, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
    for pair in (first, second):
        assert types_in(pair[1]) == {HALF}
        train(*pair, range(4, 40))  # in which a dynamic table grows
        assert types_in(pair[1]) == {HALF}
    # A checkpoint may give a key another row, and so other noise.
    error = 2e-4 if (kind, way) == ("dynamic", "checkpoint") else 0
    assert_close(*(x(torch.arange(40)) for x, _ in (first, second)), rtol=0, atol=error)


@pytest.mark.parametrize("by_checkpoint", [False, True])
@pytest.mark.parametrize(
    ("saved", "chosen"), [(None, HALF), (torch.float32, HALF), (HALF, torch.float32)]
)
def test_a_chosen_type_outlasts_loading(saved, chosen, by_checkpoint, tmp_path):
    model = model_of()
    old, new = (rst.optim.Adam(model.parameters(), state_dtype=x) for x in (saved, chosen))
    train(model, old, range(4))
    if by_checkpoint:
        rst.save_checkpoint(tmp_path / "run", model, old)
        rst.load_checkpoint(tmp_path / "run", model, new)
    else:
        new.load_state_dict(old.state_dict())
    assert (types_in(new), new.param_groups[0]["state_dtype"]) == ({chosen}, chosen)
    states = [x.state_dict()["state"] for x in (old, new)]
    assert_close(*states, rtol=2**-8, atol=0, check_dtype=False)


def test_groups_differ_and_change_while_steps_are_pending():
    moves, start = [], model_of()[0].weight.detach()
    for dtypes in ([None] * 3, [None, HALF, torch.float32]):
        model = model_of()
        optimizer = rst.optim.Adam([{"params": x.parameters()} for x in model])
        for k, dtype in enumerate(dtypes):
            optimizer.param_groups[0]["state_dtype"] = dtype
            train(model, optimizer, range(5 * k, 5 * k + 5))
            found = [optimizer.state[x.weight]["exp_avg"].dtype for x in model]
            assert found == [dtype or torch.float32, torch.float32]
        moves.append(model[0].weight.detach() - start)
    assert (moves[1] - moves[0]).norm() < 0.01 * moves[0].norm()


@pytest.mark.parametrize("chosen", [HALF, torch.float32])
def test_other_parameters(chosen):
    shapes = {torch.float64: (3, 2), torch.float16: (), torch.complex64: (3,)}
    parameters = [nn.Parameter(torch.ones(x, dtype=dtype)) for dtype, x in shapes.items()]
    optimizer = rst.optim.Adam(parameters, 0.25, state_dtype=chosen)
    for p in parameters:
        p.grad = torch.ones_like(p)
    for _ in range(2):
        optimizer.step()
    found = [optimizer.state[p]["exp_avg"].dtype for p in parameters]
    assert found == [chosen, chosen, torch.complex64]
    for p in parameters:
        assert_close(p.detach(), torch.full_like(p, 0.5), rtol=0.01, atol=0)


@pytest.mark.parametrize("bad", [torch.float16, torch.float64, torch.int8, "bfloat16", True])
def test_other_types_are_refused(bad):
    with pytest.raises((TypeError, ValueError), match="state_dtype must be"):
        rst.optim.Adam(model_of().parameters(), state_dtype=bad)
