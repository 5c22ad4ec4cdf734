"""Tests export, `torch.func`, the meta device and `revert`, which use PyTorch's own operators."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.support.embeddings import is_behind
from tests.support.processes import output_of, start_python
from tests.support.served import Clicks, inputs, train, trained_pair

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def dynamic_shapes():
    return [{0: torch.export.Dim.AUTO}] * 4


def test_an_exported_model_runs_without_rowsparse(tmp_path):
    paths = {strict: str(tmp_path / f"strict-{strict}.pt2") for strict in (False, True)}
    for strict, path in paths.items():
        ours, theirs = trained_pair()
        assert is_behind(ours.users.weight)
        options = {"dynamic_shapes": dynamic_shapes(), "strict": strict}
        torch.export.save(torch.export.export(ours, inputs(0), **options), path)
    torch.save((inputs(1, 9), theirs(*inputs(1, 9))), tmp_path / "case.pt")
    code = f"""
        import sys, torch
        sys.modules["rowsparse"] = None
        given, expected = torch.load({str(tmp_path / "case.pt")!r})
        for path in {list(paths.values())!r}:
            model = torch.export.load(path).module()
            print(float((model(*given) - expected).detach().abs().max()))
    """
    error, strict_error = map(float, output_of(start_python(code)).split())
    assert error < 1e-5 and strict_error < 1e-5


def test_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")  # It has no wheel for the newest Python.
    (ours, theirs), path = trained_pair(), tmp_path / "model.onnx"
    torch.onnx.export(ours, inputs(0), path, dynamic_shapes=dynamic_shapes(), verbose=False)
    session, given = onnxruntime.InferenceSession(path), inputs(1, 9)
    feed = {node.name: x.numpy() for node, x in zip(session.get_inputs(), given, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), theirs(*given))


def test_torch_func_sees_current_rows():
    def gradients(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, inputs(0)).square().sum()

        found = torch.func.grad(loss)(dict(model.named_parameters()))
        return [found[name] for name in ("users.weight", "tags.weight", "out.weight")]

    ours, theirs = trained_pair()
    assert_close(gradients(ours), gradients(theirs))
    ids = inputs(0)[0]
    assert_close(torch.vmap(ours.users)(ids), theirs.users(ids))


@pytest.mark.parametrize("trace", [getattr(torch.jit, "trace", None), lambda m, x: make_fx(m)(x)])
def test_tracers_record_a_lookup_and_not_its_result(trace):
    if trace is None:
        pytest.skip("this release of PyTorch has no torch.jit.trace")
    ours, theirs = trained_pair()
    traced = trace(ours.users, inputs(0)[0])
    assert_close(traced(inputs(1)[0]), theirs.users(inputs(1)[0]))


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_that_was_built_on_the_meta_device(assign):
    with torch.device("meta"):
        ours = rst.convert(Clicks())
        assert ours.others(ours.users(torch.zeros(2).long())[:, :3].long()).shape == (2, 7)
    theirs = rst.revert(Clicks())
    ours = ours if assign else ours.to_empty(device="cpu")
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()), assign=assign)
    for model, library in ((ours, rst.optim), (theirs, torch.optim)):
        train(model, library.SGD(model.parameters(), lr=0.1, momentum=0.9))
    assert is_behind(ours.users.weight)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_revert_leaves_nothing_of_ours():
    ours, theirs = trained_pair()
    weight, keys = ours.users.weight, list(ours.state_dict())
    assert rst.revert(ours) is ours and ours.users.weight is weight
    assert list(ours.state_dict()) == keys
    assert {type(p) for p in ours.parameters()} == {nn.Parameter} and not vars(weight)
    assert b"rowsparse" not in pickle.dumps([ours.users, ours.tags, *ours.others.children()])
    with warnings.catch_warnings(action="error"):
        for model in (ours, theirs):
            train(model, torch.optim.Adam(model.parameters(), eps=1e-3))
    assert_close(ours.state_dict(), theirs.state_dict())


class Subclass(nn.Embedding):
    pass


class OurSubclass(rst.Embedding):
    pass


@pytest.mark.parametrize("sparse", [False, True])
def test_revert_restores_the_class_and_sparse(sparse):
    model = nn.ModuleList(kind(3, 1, sparse=sparse) for kind in (Subclass, rst.EmbeddingBag))
    rst.revert(copy.deepcopy(rst.convert(rst.convert(model))))
    assert [(type(m), m.sparse) for m in rst.revert(model)] == [
        (Subclass, sparse),
        (nn.EmbeddingBag, sparse),
    ]
    with pytest.raises(TypeError, match="OurSubclass"):
        rst.revert(model := nn.ModuleList([rst.Embedding(3, 1), OurSubclass(3, 1)]))
    assert type(model[0]) is rst.Embedding


def test_quantization_after_revert():
    table = nn.Embedding.from_pretrained(torch.tensor([[0, 0.4, 100, 255]]))
    for ours in (rst.EmbeddingCollection([copy.deepcopy(table)], stack=True), rst.convert(table)):
        config = {nn.Embedding: quantization.float_qparams_weight_only_qconfig}
        model = quantization.quantize_dynamic(rst.revert(nn.Sequential(ours)), config)
        assert model(torch.tensor([[0]])).ravel().tolist() == [0, 0, 100, 255]
