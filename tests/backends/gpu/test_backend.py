"""Tests how calls reach the Triton backend, and how it treats tensors on a device."""

import pickle

import numpy as np
import pytest
import torch

import rowsparse as rs
from rowsparse.backends import triton_on
from rowsparse.engine import calls
from rowsparse.torch.autograd import arguments
from tests.support.processes import output_of, start_python

pytestmark = pytest.mark.triton


def test_tables_that_share_memory_are_refused(device):
    x = torch.ones(4, 2, device=device)
    rs.optim.SGD([x[:, 0], x[:, 1]]).step([x[:, 1], None])
    assert x[:, 0].tolist() == pytest.approx([0.999] * 4)
    with pytest.raises(ValueError, match="share memory"):
        rs.optim.SGD([x[:3], x[2:]])


def test_autograd_checkpoints_and_out(device, tmp_path):
    table = torch.ones(5, 2, device=device, requires_grad=True)
    rs.square_sum(rs.retain(table, [3, 1]) * 3).backward()
    assert table.grad.to_dense()[:, 0].tolist() == [0, 18, 0, 18, 0]
    total = rs.asarray(table.grad).copy()
    assert rs.add(total, rs.retain(table.detach(), [0]), out=total) is total
    rs.save(tmp_path / "a", {"total": total, "step": 1})
    assert rs.load(tmp_path / "a")["total"].data[:, 0].tolist() == [1, 18, 18]
    assert pickle.loads(pickle.dumps(total)).to_scipy().sum() == 74


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")
def test_numpy_arrays_go_through_the_interpreter(launches):
    table = np.ones((3, 1))
    rs.optim.SGD([table], lr=1).step([rs.RowSparseArray([[2.0]], [1], (3, 1))])
    assert table[:, 0].tolist() == [1, -1, 1]
    assert type(rs.square(table)) is np.ndarray
    assert len(launches) == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_mixed_devices_and_streams(device):
    x = torch.ones(3, device=device)
    for other in (torch.ones(3), np.ones(3)):
        for args in ((x, other), (other, x)):
            with pytest.raises(ValueError, match="one device"):
                rs.add(*args)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert rs.square_sum(torch.full((3,), 2.0, device=device)).item() == 12


@pytest.fixture
def chosen_by_device(device, monkeypatch):
    """Let the first tensor of a call pick the backend, as on CUDA without `use_backend`."""
    monkeypatch.setattr(arguments, "backend_for", lambda x, name: triton_on(device))
    monkeypatch.setattr(calls, "requested_backend", lambda: None)


def test_a_call_that_is_redispatched_to_the_device(device, chosen_by_device, launches):
    t = torch.ones(6, 3, device=device)
    assert rs.add_n(x for x in (t, t, t)).sum() == 54
    assert rs.multi_sum_sq(arrays=iter([t, 2 * t])).tolist() == [18, 72]
    assert len(rs.clip_by_global_norm(iter([t, t]), 1.0)[0]) == 2
    assert [x.item() for x in rs.value_and_grad(lambda a: rs.sum(a * t))(2.0)] == [36, 18]
    assert rs.fuse(lambda a: rs.sum(a * t))(2.0).item() == 36
    assert launches


def test_a_missing_triton_is_named():
    code = """
        import sys; sys.modules["triton"] = None
        import rowsparse as rs
        try:
            rs.use_backend("triton").__enter__()
        except ImportError as error:
            print(error)
    """
    assert "pip install triton" in output_of(start_python(code))


def test_a_scale_that_needs_a_gradient(device):
    scale = torch.tensor(2.5, device=device, requires_grad=True)
    total = rs.multi_sum_sq([torch.ones(3, device=device)], scale)
    total.backward()
    assert (total.item(), scale.grad.item()) == (18.75, 15)
