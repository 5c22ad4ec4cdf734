"""The operators on PyTorch's tensors, and in its autograd."""

import copy
import pickle

import numpy as np
import pytest
import torch
from expressions import Formula
from helpers import (
    FLOATS,
    STORAGES,
    assert_close,
    assert_same_bits,
    fallbacks,
    random_array,
    stored,
    stype,
    to_numpy,
    to_torch,
)
from test_gradients import CASES
from torch.autograd import forward_ad

import rowsparse as rs

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])


def values(x):
    return x if stype(x) == "dense" else x.data


def rebuilt(like, data):
    if stype(like) == "csr":
        return rs.CSRArray(data, like.indices, like.indptr, like.shape)
    return data if stype(like) == "dense" else rs.RowSparseArray(data, like.indices, like.shape)


class DenseGradient(torch.autograd.Function):
    """`gradcheck` refuses sparse gradients of dense inputs."""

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


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype("int32")], ids=str)
def test_tensors_in_give_tensors_out(storage, dtype, rng):
    x = random_array(rng, (6, 5), storage, dtype)
    t = to_torch(x)
    assert (t.dtype, t.device) == (getattr(torch, dtype.name), torch.device("cpu"))
    for f in (
        rs.square,
        lambda x: rs.square_sum(x, 1, True),
        lambda x: rs.multi_sum_sq([x, x]),
        lambda x: rs.add_n([rs.asarray(x, "row_sparse")] * 3),
        lambda x: rs.clip_by_global_norm({"a": x}, 1)[0]["a"],
        lambda x: rs.retain(x, [4, 1]),
        lambda x: rs.asarray(x, "csr").T,
        lambda x: rs.vjp(lambda x: x * x, x)[1](x)[0],
        lambda x: pickle.loads(pickle.dumps(copy.deepcopy(x))),
    ):
        assert_same_bits(to_numpy(f(t)), f(x))


def test_nothing_is_copied_and_ids_cannot_be_spoiled():
    data, ids = torch.ones(2, 3), torch.tensor([1, 4])
    x = rs.RowSparseArray(data, ids, (5, 3))
    assert x.data is data
    assert isinstance(x, rs.RowSparseArray)
    assert rs.asarray(data) is data
    coo = x.todense().to_sparse(1)
    assert rs.asarray(coo).data.data_ptr() == coo.values().data_ptr()
    ids[0] = x.indices[1] = 10**9
    assert x.indices.tolist() == [1, 4]
    assert x.to_scipy().sum() == 6


@pytest.mark.parametrize(
    "sparse",
    [lambda x: x.to_sparse(1), torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr],
    ids=["rows", "coo", "csr"],
)
def test_torch_sparse_in_gives_torch_sparse_out(sparse):
    dense = torch.tensor([[0.0, 0], [1, 2], [0, 0], [3, 4]])
    x = sparse(dense).requires_grad_()
    y = rs.square(x)
    assert y.layout == x.layout
    torch.testing.assert_close(y.to_dense(), dense**2)
    (rs.sum(y) + rs.square_sum(x)).backward()
    torch.testing.assert_close(x.grad.to_dense(), 4 * dense)


def test_other_sparse_layouts(rng):
    dense = torch.tensor(rng.normal(size=(4, 4, 2)) * (rng.random((4, 4, 1)) < 0.3))
    for x in (dense.to_sparse(), dense.to_sparse(2), dense[..., 0].to_sparse_csc()):
        torch.testing.assert_close(rs.asarray(x, "dense"), x.to_dense())
    wild = torch.sparse_coo_tensor([[9]], [[1.0]], (3, 1), check_invariants=False)
    with pytest.raises(IndexError, match="9"):
        rs.square(wild)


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


def test_out_takes_tensors():
    x = rs.RowSparseArray(torch.ones(1, 2), [1], (3, 2))
    dense, sparse = torch.ones(3, 2), rs.RowSparseArray(torch.ones(1, 2), [0], (3, 2))
    assert rs.add(dense, x, out=dense) is dense
    assert rs.identity(x, out=sparse, accumulate=True) is sparse
    assert dense[:, 0].tolist() == [1, 2, 1]
    assert sparse.todense()[:, 0].tolist() == [1, 1, 0]
    for out in (
        torch.ones(3, 2, requires_grad=True),
        torch.ones(1).expand(3, 2),
        dense.to_sparse(),
    ):
        with pytest.raises((TypeError, ValueError), match="out"):
            rs.square(x, out=out)


def test_optimizers_and_checkpoints_take_tensors(tmp_path):
    results = []
    for kind in (np.asarray, lambda x: torch.nn.Parameter(torch.from_numpy(x))):
        params = [kind(np.ones((5, 2), np.float32))]
        optimizer = rs.optim.Adam(params, lr=0.1)
        for _ in range(2):
            optimizer.step(rs.grad(lambda p: rs.square_sum(rs.embedding(p[0], [3])))(params))
            rs.save(tmp_path / "run", {"params": params, "state": optimizer.state_dict()})
            optimizer.load_state_dict(rs.load(tmp_path / "run")["state"])
        results.append(rs.load(tmp_path / "run")["params"][0])
    assert results[0][3, 0] < 0.9
    assert_same_bits(*results)


def test_unsupported_tensors_are_named():
    with pytest.raises(TypeError, match="complex64"):
        rs.square(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(ValueError, match="meta"):
        rs.square(torch.ones(2, device="meta"))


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


def test_signs_between_tensors_and_our_arrays():
    t = before = torch.ones(3, 1)
    x = rs.RowSparseArray(torch.ones(1, 1), [1], (3, 1))
    t -= 3 * x
    t += x
    assert t is before
    assert (t + x)[:, 0].tolist() == [1, 0, 1]
    assert (t * x).stype == "row_sparse"


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_cannot_follow_are_refused():
    with pytest.raises(RuntimeError, match="cannot follow"):
        torch.jit.trace(lambda x: rs.square(x), torch.ones(2))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="cannot follow"):
        rs.square(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
