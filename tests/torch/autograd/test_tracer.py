"""Tests the operators as nodes of PyTorch's autograd."""

import numpy as np
import pytest
import torch

import rowsparse as rs
from tests.support.arrays import random_array, stored, stype
from tests.support.assertions import assert_close, fallbacks
from tests.support.formulas import Formula
from tests.support.gradients import CASES
from tests.support.tensors import to_numpy, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])


def values(x):
    return x if stype(x) == "dense" else x.data


def rebuilt(like, data):
    if stype(like) == "csr":
        return rs.CSRArray(data, like.indices, like.indptr, like.shape)
    return data if stype(like) == "dense" else rs.RowSparseArray(data, like.indices, like.shape)


class DenseGradient(torch.autograd.Function):
    """This identity makes its gradient dense, as `gradcheck` requires for dense inputs."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, g: g.to_dense())


@WRAPS
@pytest.mark.parametrize("name", CASES)
def test_autograd_against_finite_differences(name, wrap, rng):
    f, types, _ = CASES[name]
    if name == "views" and wrap is not rs.fuse:
        pytest.skip("tensors have no negative steps")
    f, args = wrap(f), [random_array(rng, *t) for t in types]
    leaves = [to_torch(values(x)).requires_grad_() for x in args]

    def on_values(*data):
        out = f(*map(rebuilt, args, map(DenseGradient.apply, data)))
        return rs.asarray(out, "dense") * 1

    assert_close(to_numpy(on_values(*leaves)), f(*args))
    assert torch.autograd.gradcheck(on_values, leaves, fast_mode=True)
    if name in ("embedding", "retain", "bag mean", "many uses", "multi_sum_sq", "functions"):
        assert torch.autograd.gradgradcheck(on_values, leaves, fast_mode=True)


@pytest.mark.parametrize("seed", range(80))
def test_random_formulas_in_autograd(seed):
    f = Formula(seed)
    args = [to_torch(x) for x in f.args]
    for x in args:
        values(x).requires_grad_()
    with fallbacks():
        plain, results = rs.fuse(f)(*f.args), rs.fuse(f)(*args)
    heads = f.heads(plain)
    total = sum(
        (rs.asarray(y, "dense") * rs.asarray(to_torch(g), "dense")).sum()
        for y, g in zip(results, heads, strict=True)
    )
    (total + 0 * sum(values(x).sum() for x in args)).backward()
    expected, gradients = f.reference(heads)
    for y, like, reference in zip(results, plain, expected, strict=True):
        assert_close(to_numpy(y), reference, stype(like), tolerance=1e-9)
    for x, given, reference in zip(args, f.args, gradients, strict=True):
        g = rebuilt(given, to_numpy(values(x).grad))
        assert_close(g, reference * stored(given), tolerance=1e-9)


def test_gradient_passes_through_sorting_and_summing():
    data = torch.tensor([1.0, 2, 3], requires_grad=True)
    rows = rs.RowSparseArray(data, torch.tensor([2, 0, 2]), (3,))
    matrix = rs.CSRArray(data, [2, 0, 2], [0, 3], (1, 3))
    (rs.square_sum(rows) + rs.square_sum(matrix)).backward()
    assert data.grad.tolist() == [16, 8, 16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_table_used_twice_gets_one_sparse_gradient(dtype):
    table = torch.ones(1000, 2, dtype=dtype, requires_grad=True)
    for _ in range(2):
        loss = rs.embedding(table, torch.tensor([7, 3])).sum() + rs.sum(rs.retain(table, [3]))
        loss.backward()
        assert table.grad.is_coalesced()
    assert table.grad.indices().tolist() == [[3, 7]]
    assert table.grad.values()[:, 0].tolist() == [4, 2]


def test_only_what_the_gradient_reads_is_guarded():
    table, ids = torch.ones(5, 2, requires_grad=True), torch.tensor([1])
    out = rs.embedding(table, ids)
    out += 1
    with torch.no_grad():
        table += 1
    out.sum().backward()
    for spoil in (ids.zero_, lambda: rs.negative(table.detach(), out=table.detach())):
        loss = rs.square_sum(table) + rs.embedding(table, ids).sum()
        spoil()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_gradients_do_not_share_memory():
    a, b = (torch.ones(3, requires_grad=True) for _ in range(2))
    (rs.add(a, b) * torch.ones(3)).sum().backward()
    assert a.grad.data_ptr() != b.grad.data_ptr()


def test_fused_closure_over_a_parameter():
    w = torch.tensor([2.0], requires_grad=True)
    f = rs.fuse(lambda x: rs.sum(x * w))
    with torch.no_grad():
        assert not f(torch.ones(3)).requires_grad
    for x in (torch.ones(3), np.ones(3, np.float32)):
        f(x).backward()
    assert w.grad.tolist() == [6]


def test_a_fused_closure_sees_tensors_change():
    w, x = torch.ones(1), torch.ones(3)
    f = rs.fuse(lambda x: rs.sum(x * (2 * w)))
    assert f(x) == 6
    w.add_(1).requires_grad_()
    f(x).backward()
    assert (f(x), w.grad) == (12, 6)


def test_values_that_change_behind_their_array_are_noticed():
    p = torch.nn.Parameter(torch.ones(2, 2))
    unsorted, x = (rs.RowSparseArray(p, ids, (5, 2)) for ids in ([3, 1], [1, 3]))
    with torch.no_grad():
        p += 1
    with pytest.raises(RuntimeError, match="inplace"):
        rs.square_sum(unsorted).backward()
    for p.data in (torch.ones(2, 2).double(), torch.ones(1, 2)):
        with pytest.raises(ValueError, match="no longer"):
            rs.square_sum(x)


def test_writes_through_views_and_to_numpy_ids():
    x, c, ids = torch.ones(3, requires_grad=True), torch.ones(6)[1:4], np.array([1])
    loss, picked = (x * c).sum(), rs.embedding(x, ids)
    ids[0] = 2
    picked.backward()
    assert x.grad.to_dense().tolist() == [0, 1, 0]
    rs.reshape(c, (3, 1))[0] = 5
    assert c.tolist() == [5, 1, 1]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
