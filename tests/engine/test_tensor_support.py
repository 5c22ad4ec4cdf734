"""Tests that the code for tensors is loaded by the first tensor, and not before."""

import pytest

from tests.support.processes import output_of, start_python

USES = {
    "operator": "t = rs.square(t) * 2",
    "constructor": "t = rs.RowSparseArray(t, [0], 1).data * 2",
    "in place": "t += rs.RowSparseArray([1.0], [0], 1)",
}


def test_the_first_tensor_loads_its_support_and_no_more():
    """Each use is the first in a forked child of its own, so PyTorch is imported only once."""
    pytest.importorskip("torch")
    code = f"""
        import os, sys
        import rowsparse as rs
        assert "torch" not in sys.modules
        import torch
        for name, use in {USES!r}.items():
            if not (child := os.fork()):
                t = torch.ones(1)
                exec(use)
                print(name, t, "torch._dynamo" in sys.modules, flush=True)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, name
    """
    lines = output_of(start_python(code)).splitlines()
    assert lines == [f"{name} tensor([2.]) False" for name in USES]
