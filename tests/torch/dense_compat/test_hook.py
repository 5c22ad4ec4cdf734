"""Tests that every read and write of a table or its state sees current rows."""

import copy
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import rowsparse as rs
import rowsparse.torch as rst
from tests.support.copies import through_a_file, through_a_pickle
from tests.support.embeddings import is_behind
from tests.support.momentum import HEIGHT, ROW_500, build, equals_its_twin, train
from tests.support.processes import output_of, start_python

IDS = torch.tensor([500])
ROW_READS = {
    "integer": lambda p: p[500],
    "negative": lambda p: p[-500, 0],
    "slice": lambda p: p[500:501],
    "list": lambda p: p[[500]],
    "array": lambda p: p[np.array([500])],
    "tensor": lambda p: p[IDS],
    "embedding": lambda p: F.embedding(IDS, p),
    "keywords": lambda p: F.embedding(weight=p, input=IDS.int()),
    "bag": lambda p: F.embedding_bag(IDS[None], p),
    "index_select": lambda p: p.index_select(0, IDS),
    "torch.index_select": lambda p: torch.index_select(input=p, dim=0, index=IDS),
    "rs.embedding": lambda p: rs.embedding(p, IDS),
    "rs.embedding_bag": lambda p: rs.embedding_bag(p, [500], [0]),
    "rs.retain": lambda p: rs.retain(p, IDS).data,
}


WHOLE_READS = {
    "data": lambda p: p.data,
    "detach": lambda p: p.detach(),
    "numpy": lambda p: p.numpy(force=True),
    "tolist": lambda p: np.array(p.tolist()),
    "iteration": lambda p: torch.stack(list(p)),
    "mask": lambda p: p[torch.ones(HEIGHT, dtype=torch.bool)],
    "columns": lambda p: p.index_select(1, torch.tensor([0])),
    "linear": lambda p: F.linear(torch.ones(1, dtype=p.dtype), p),
    "in a list": lambda p: torch.cat(tensors=[p, p]),
    "foreach": lambda p: torch._foreach_mul([p], 1.0)[0],
    "copy_": lambda p: torch.empty_like(p).copy_(p),
    "vector": lambda p: nn.utils.parameters_to_vector([p]),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": through_a_pickle,
    "torch.save": lambda p: through_a_file(p, weights_only=True),
    "Parameter": nn.Parameter,
    "as_subclass": lambda p: p.as_subclass(torch.Tensor),
    "vmap": lambda p: torch.func.vmap(lambda i: p[i])(torch.arange(HEIGHT)),
    "compiled": lambda p: torch.compile(lambda x: x * 1, backend="aot_eager")(p),
    "rs": lambda p: rs.abs(p),
    "rs.fuse": lambda p: rs.fuse(lambda x: x * 1)(p),
    "rs.add_n": lambda p: rs.add_n([p]),
}


def trained_parameter():
    model, optimizer = build()
    p = next(model.parameters())  # a reference from before training
    train(model, optimizer)
    assert is_behind(p)
    return p


@pytest.mark.parametrize("read", ROW_READS)
def test_a_read_of_some_rows_catches_up_only_those(read):
    p = trained_parameter()
    out = ROW_READS[read](p)
    assert out.item() == pytest.approx(ROW_500)
    assert is_behind(p)
    p.grad = None
    out.sum().backward()
    assert p.grad.is_sparse == read.startswith("rs.")
    assert p.grad.to_dense().ravel().nonzero().item() == 500


@pytest.mark.parametrize("read", WHOLE_READS)
def test_a_whole_read_is_current(read):
    assert WHOLE_READS[read](trained_parameter())[500].item() == pytest.approx(ROW_500)


def test_metadata_costs_no_catch_up():
    p = trained_parameter()
    found = p.shape, p.dtype, p.requires_grad, p.grad.is_sparse, len(p), p.numel(), p.device.type
    assert found == ((HEIGHT, 1), torch.float64, True, True, HEIGHT, HEIGHT, IDS.device.type)
    assert isinstance(p, nn.Parameter) and is_behind(p)


def test_an_id_out_of_range_raises_as_in_pytorch():
    with pytest.raises(IndexError):
        trained_parameter()[torch.tensor([HEIGHT])]


def buffer(model, optimizer):
    return optimizer.state[model.weight]["momentum_buffer"]


def append_a_row(model, optimizer):
    model.weight.data = torch.cat([model.weight.data, torch.ones(1, 1)])
    old = buffer(model, optimizer)
    optimizer.state[model.weight]["momentum_buffer"] = torch.cat([old, torch.zeros(1, 1)])
    train(model, optimizer, [HEIGHT, 1])


def replace_the_parameter(model, optimizer):
    old, model.weight = model.weight, nn.Parameter(model.weight)
    optimizer.param_groups[0]["params"] = [model.weight]
    optimizer.state[model.weight] = optimizer.state.pop(old)


WRITES = {
    "init": lambda m, _: nn.init.zeros_(m.weight),
    "row": lambda m, _: m.weight.__setitem__(500, 3.0),
    "through a row's view": lambda m, _: m.weight[500].zero_(),
    "data": lambda m, _: m.weight.data.mul_(2),
    "foreach": lambda m, _: torch._foreach_add_([m.weight], 1.0),
    "out": lambda m, _: torch.add(torch.ones_like(m.weight), 1, out=m.weight),
    "rebinding": lambda m, _: setattr(m.weight, "data", torch.zeros_like(m.weight)),
    "vector": lambda m, _: nn.utils.vector_to_parameters(torch.ones(HEIGHT).double(), [m.weight]),
    "load": lambda m, _: m.load_state_dict({"weight": torch.ones(HEIGHT, 1)}),
    "to": lambda m, _: m.to(torch.float16).zero_grad() or nn.init.ones_(m.double().weight),
    "reading the state": lambda m, o: buffer(m, o)[500].clone(),
    "writing the state": lambda m, o: buffer(m, o).fill_(1),
    "writing a row of state": lambda m, o: buffer(m, o).__setitem__(IDS, 2.0),
    "replacing the state": lambda m, o: o.state[m.weight].update(
        momentum_buffer=torch.ones_like(m.weight)
    ),
    "dropping the state": lambda m, o: o.state.clear(),
    "appending": torch.enable_grad()(append_a_row),
    "a new parameter": replace_the_parameter,
}


@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_comes_after_the_pending_steps(write):
    def program(model, optimizer):
        with torch.no_grad():
            WRITES[write](model, optimizer)
        train(model, optimizer, [2, 3, 2])

    equals_its_twin(program)


def test_the_state_is_current():
    assert buffer(*train(*build()))[500].item() == pytest.approx(0.81)


def test_a_moving_average_is_right_and_warns_once():
    model, optimizer = build()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step, row in enumerate([500, 1, 1, 2, 2, 2]):
            average.update_parameters(train(model, optimizer, [row])[0])
            assert step != 2 or average.module.weight[500].item() == pytest.approx(0.792)
    assert [w.filename for w in caught] == [__file__]


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_tie_to_a_module_in_a_list(name):
    def program(model, optimizer):
        hidden = [nn.Linear(1, HEIGHT, bias=False)]
        hidden[0].weight = model.weight
        train(model, optimizer, [3, 4])
        return hidden[0](torch.ones(1).double())

    equals_its_twin(program, name)


def test_two_optimizers_on_one_table():
    def program(model, optimizer):
        other = type(optimizer)(model.parameters(), lr=0.2, momentum=0.5, weight_decay=0.1)
        foreign = torch.optim.SGD(model.parameters(), lr=0.1)
        for row in range(6):
            train(model, [optimizer, other, other, foreign][row % 4], [row])
        return other.state[model.weight]["momentum_buffer"]

    equals_its_twin(program)


def test_an_infinite_padding_row_stays_so():
    model = rst.Embedding(HEIGHT, 1, padding_idx=0)
    model.weight.data[0] = -torch.inf
    optimizer = rst.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        assert train(model, optimizer)[0](torch.tensor(0)).item() == -torch.inf


def test_a_complex_table_is_refused():
    with pytest.raises(TypeError, match="real"):
        rst.Embedding(3, 1, dtype=torch.complex64)(torch.tensor([1]))


def test_checkpoints_load_without_rowsparse(tmp_path):
    model, optimizer = train(*build())
    saved = [model.state_dict(), model.state_dict(keep_vars=True), optimizer.state_dict()]
    assert type(saved[0]["weight"]) is torch.Tensor
    torch.save(saved, tmp_path / "file")
    code = f"""
        import sys, torch
        sys.modules["rowsparse"] = None
        saved = torch.load({str(tmp_path / "file")!r}, weights_only=True)
        print(*(round(x["weight"][500].item(), 6) for x in saved[:2]))
    """
    assert output_of(start_python(code)).split() == [str(ROW_500)] * 2


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", [torch.tensor, torch.ones(1).double().new_tensor])
def test_a_read_that_skips_the_hook_is_current_after_sync(read):
    model, optimizer = train(*build())
    optimizer.sync()
    assert read(model.weight)[500].item() == pytest.approx(ROW_500)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
def test_a_model_with_pending_steps_can_be_traced():
    table, ids = rst.Embedding(70_000, 2), torch.tensor([9, 3])
    start = table.weight.detach()[ids].clone()
    optimizer = rst.optim.AdamW(table.parameters(), lr=0.5, weight_decay=1)
    table(torch.tensor([0])).sum().backward()
    optimizer.step()
    torch.testing.assert_close(torch.jit.trace(torch.nn.Sequential(table), ids)(ids), start / 2)
