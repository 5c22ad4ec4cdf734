"""Tests that the operators take and return dense and sparse tensors."""

import copy
import pickle

import numpy as np
import pytest
import torch

import rowsparse as rs
from tests.support.arrays import FLOATS, STORAGES, random_array
from tests.support.assertions import assert_same_bits
from tests.support.tensors import to_numpy, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")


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


def test_operator_overloads_between_tensors_and_our_arrays():
    t = before = torch.ones(3, 1)
    x = rs.RowSparseArray(torch.ones(1, 1), [1], (3, 1))
    t -= 3 * x
    t += x
    assert t is before
    assert (t + x)[:, 0].tolist() == [1, 0, 1]
    assert (t * x).stype == "row_sparse"
