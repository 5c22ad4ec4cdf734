"""Tests that the code for tensors is loaded by the first tensor, and not before."""

import pytest

from tests.support.processes import output_of, start_python


@pytest.mark.parametrize(
    "use",
    [
        "t = rs.square(t) * 2",
        "t = rs.RowSparseArray(t, [0], 1).data * 2",
        "t += rs.RowSparseArray([1.0], [0], 1)",
    ],
    ids=["operator", "constructor", "in place"],
)
def test_the_first_tensor_loads_its_support_and_no_more(use):
    pytest.importorskip("torch")
    code = f"""
        import sys
        import rowsparse as rs
        assert "torch" not in sys.modules
        import torch
        t = torch.ones(1)
        {use}
        print(t, "torch._dynamo" in sys.modules)
    """
    assert output_of(start_python(code)) == "tensor([2.]) False"
