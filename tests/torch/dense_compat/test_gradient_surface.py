"""Makes every call that PyTorch has for a matrix on a table's gradient, and on a dense twin's."""

import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.torch.dense_compat.stored_rows import FOR_EACH, SHORTCUTS
from tests.support.surface import Call, calls, difference, sample

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.skipif(torch.get_default_device().type != "cpu", reason="the calls are the CPU's"),
]

SHAPE, IDS = (6, 4), torch.tensor([1, 2, 2], device="cpu")
ABOUT_THE_LAYOUT = (
    *("Tensor.is_sparse", "Tensor.layout", "Tensor.sparse_dim", "Tensor.dense_dim"),
    *("torch.sparse_coo_tensor", "Tensor.set_(other"),  # PyTorch refuses these and calls no hook.
)
REMEDY = "weight.grad = weight.grad.to_dense()"

# Arguments under which zeros may not stay zero, or that a shortcut could mistake for others.
INF, NAN = "torch.inf", "torch.nan"
FORMS = (
    *("x", "x, x", "x, other", "other, x", "x, row", "row, x", "x, other[:, :1]", "x, other[None]"),
    *(f"x, {n}" for n in (0, 1, -1, 2, 0.5, 1e39, INF, f"-{INF}", NAN, "'fro'", "'nuc'", "None")),
    *(f"x, torch.tensor({n})" for n in (0.0, 2.0, [2.0], INF, NAN)),
    *("x, mask * other", "x, 1 / mask", "x, other.double()", "x, x.double()", "x, x.abs()"),
    *("x, -1, 1", "x, 0.25, 1", "x, None, -1", "x, min=0.1", "x, max=row", "x, 2, 1", "x, 2, True"),
    *("x, mask, 0", "x, mask, 1", "x, ids, 0", "x, mask[:, 0], 0", "x, mask, x", "x, (1, 2), 0"),
    *("x, x, alpha=2", f"x, x, alpha={INF}", f"other, x, alpha={NAN}", "other.T.clone().T, x"),
    *("x, dim=0", "x, keepdim=True", "x, p=0", "x, ord=1", f"x, ord={INF}", "x, ord=-1"),
    *("x, dtype=torch.float64", "x, torch.int64", "x, torch.float16", "input=x", "x, other=2"),
    *("x, 0.3, rounding_mode='floor'", "x, 2, out=x", "other, 2, out=x", "2, x", "x, nan=1.0"),
    "x, memory_format=torch.contiguous_format",
)
LIST_FORMS = (
    *("[x]", "[other, x]", "[other, x], 2", "[x, other], 0", f"[x, other], [{INF}, 2]"),
    *("[x, row], torch.tensor(0.5)", "[x, x], 3", "[x], -1", f"[x], {INF}", "[x], 1e39"),
    *("[x, other], [other, x]", "[other, x], [x, x], alpha=2", f"[x, row], torch.tensor({NAN})"),
)


def outcome(call, convert, library):
    """Return the result of a call on a gradient, that gradient, and the table after a step."""
    table = convert(nn.Embedding.from_pretrained(sample(SHAPE), freeze=False))
    optimizer = library.SGD(table.parameters(), lr=0.5)
    (table(IDS) * (sample(SHAPE)[:3] - 0.5)).sum().backward()
    before = (g := table.weight.grad).to_dense().clone()
    try:
        result = call(g)
    except Exception as error:
        return error, difference(g, before)
    kept = [result, g.detach().to_dense().clone()]
    if g.shape == SHAPE:
        optimizer.step()
    return *kept, table.weight.detach()


def problem_with(call):
    theirs = outcome(call, lambda table: table, torch.optim)
    if isinstance(theirs[0], Exception) or theirs[0] is NotImplemented:
        return None
    ours = outcome(call, rst.convert, rst.optim)
    if isinstance(ours[0], Exception):
        return ours[1] if REMEDY in str(ours[0]) else repr(ours[0])
    return difference(ours, theirs)


def problems(some):
    return [f"{call.name}: {problem}" for call in some if (problem := problem_with(call))]


def test_every_call_gives_the_twins_result_or_names_a_remedy():
    some = (x for x in calls(SHAPE, 8) if not x.name.startswith(ABOUT_THE_LAYOUT))
    assert problems(some) == []


def test_every_shortcut_gives_the_twins_result():
    defined = [f for f in SHORTCUTS if "empty" not in f.__name__ and f.__name__ != "new"]
    some = [Call(f"{f.__qualname__}({form})", f, form) for f in defined for form in FORMS]
    some += [Call(f"{f.__name__}({form})", f, form) for f in FOR_EACH for form in LIST_FORMS]
    assert problems(filter(works_on_a_plain_matrix, some)) == []


def works_on_a_plain_matrix(call):
    try:
        return call(sample(SHAPE)) is not NotImplemented
    except Exception:
        return False
