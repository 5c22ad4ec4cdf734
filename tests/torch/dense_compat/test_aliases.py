"""Tests that no step is deferred while another tensor or process shares a table's memory."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import rowsparse.torch as rst
from rowsparse.torch import internals
from tests.support.embeddings import is_behind
from tests.support.momentum import HEIGHT, ROW_500, build, equals_its_twin, train
from tests.support.processes import output_of, start_python

VIEWS = {
    "data": lambda model: model.weight.data,
    "state_dict": lambda model: model.state_dict()["weight"],
    "numpy": lambda model: model.weight.detach().numpy(),
    "dlpack": lambda model: np.from_dlpack(model.weight.detach()),
    "slice": lambda model: model.weight[:600],
    "parameter": lambda model: nn.Parameter(model.weight),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_view_that_is_kept_is_current(view, steps_before):
    model, optimizer = train(*build(), [7] * steps_before)
    kept = VIEWS[view](model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(model, optimizer)
    assert kept[500].item() == pytest.approx(ROW_500)
    assert ["shares its memory" in str(w.message) for w in caught] == [True]
    del kept
    train(model, optimizer)
    assert is_behind(model.weight)


def test_a_kept_state_dict_of_the_optimizer_is_current():
    model, optimizer = train(*build(), [500])
    kept = optimizer.state_dict()["state"][0]["momentum_buffer"]
    train(model, optimizer, [1, 1])
    assert kept[500].item() == pytest.approx(0.81)


def build_on(values, converted=False, freeze=False):
    kind = nn.Embedding if converted else rst.Embedding
    model = rst.convert(kind.from_pretrained(values, freeze=freeze))
    return model, rst.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("source", ["tensor", "view", "array", "converted", "private map"])
def test_a_table_leaves_its_source_untouched(source, tmp_path):
    kept = np.ones((HEIGHT, 1))
    if source == "private map":
        np.save(tmp_path / "table.npy", kept)
        kept = np.load(tmp_path / "table.npy", mmap_mode="c")
    elif source in ("tensor", "view"):
        kept = torch.ones(HEIGHT + 1, 1).double()[1:]
        kept = kept if source == "view" else kept.clone()
    model, optimizer = build_on(torch.as_tensor(kept), converted=source == "converted")
    with warnings.catch_warnings(action="error"):
        train(model, optimizer)
    assert is_behind(model.weight)
    assert model.weight[500].item() == pytest.approx(ROW_500)
    assert (kept == 1).all()


@pytest.mark.parametrize("source", ["converted", "state_dict", "two tables", "file", "stepped"])
def test_a_source_that_cannot_be_left_is_the_trained_table(source, tmp_path):
    kept = torch.ones(HEIGHT, 1).double()
    if source == "state_dict":
        model = nn.Embedding.from_pretrained(kept.clone(), freeze=False)
        kept = model.state_dict()["weight"]
        optimizer = rst.optim.SGD(rst.convert(model).parameters(), lr=0.1, momentum=0.9)
    elif source == "file":
        kept = np.memmap(tmp_path / "table", np.float64, "w+", shape=kept.shape)
        kept[:] = 1
        model, optimizer = build_on(torch.from_numpy(kept))
    elif source == "stepped":
        model, optimizer = build_on(torch.from_numpy(kept := np.ones((HEIGHT, 1))))
        train(model, rst.optim.SGD(model.parameters(), lr=0.1), [3])
    else:
        model, optimizer = build_on(kept, converted=source == "converted")
        kept = build_on(kept)[0].weight if source == "two tables" else kept
    with pytest.warns(rst.DenseStepWarning, match="shares its memory|at any time"):
        train(model, optimizer)
    assert kept[500].item() == pytest.approx(ROW_500)
    assert kept.tolist() == model.weight.tolist()


def test_an_array_that_is_assigned_in_the_middle_of_training_is_current():
    model, optimizer = train(*build(), [7, 7])
    model.weight.data = torch.from_numpy(array := model.weight.detach().numpy().copy())
    with pytest.warns(rst.DenseStepWarning, match="belongs to an array"):
        train(model, optimizer)
    assert array[500].item() == pytest.approx(ROW_500)


@pytest.mark.filterwarnings("ignore::rowsparse.torch.DenseStepWarning")
def test_state_whose_memory_is_moved():
    def program(model, optimizer):
        saved = optimizer.state_dict()["state"][0]
        train(model, optimizer, [4, 5])
        for x in saved.values():
            x.share_memory_()  # as a queue of torch.multiprocessing does
        train(model, optimizer, [6, 7, 500])

    equals_its_twin(program, "AdamW")


def test_shared_memory_and_forked_children():
    code = """
        import os, warnings
        from rowsparse.torch.optim import update
        from rowsparse.torch.diagnosis import causes
        from tests.support.momentum import build, train

        update.SMALL_FOR_CLOSED_FORM = causes.SMALL = 0

        def in_child(work):
            if not (child := os.fork()):
                work()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        model, optimizer = build()
        model.share_memory()
        in_child(lambda: train(model, optimizer))
        print(round(model.weight[500].item(), 6))

        model, optimizer = build()
        with warnings.catch_warnings(record=True, action="always") as caught:
            train(model.share_memory(), optimizer)
        in_child(model.eval)
        print(round(model.weight[500].item(), 6), ["shared memory" in str(w) for w in caught])
    """
    assert output_of(start_python(code)).split() == ["0.729", "0.729", "[True]"]


def test_a_dropped_model_is_freed_without_the_garbage_collector():
    train(*build())  # The first optimizer of a process imports modules, which leaves cycles.
    gc.disable()
    try:
        model, optimizer = train(*build())
        tensors = [model.weight, optimizer.state[model.weight]["momentum_buffer"]]
        references = [weakref.ref(x) for x in (model, optimizer, *tensors)]
        del model, optimizer, tensors
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_steps_and_views_stay_right_if_holders_cannot_be_counted(monkeypatch):
    monkeypatch.setattr(internals, "COUNTS_HOLDERS", False)
    monkeypatch.setattr(internals, "other_holders", lambda _: 0)
    table = rst.Embedding.from_pretrained(torch.ones(4, 1), freeze=False)
    optimizer = rst.optim.SGD(table.parameters(), lr=0.5, weight_decay=1)
    alias = table.weight.detach().numpy()
    table(torch.tensor(1)).backward()
    view = table.weight.grad.view(-1)
    assert table.weight.grad.sum() == 1
    view[2] = 2
    with pytest.warns(rst.DenseStepWarning, match="earlier PyTorch"):
        optimizer.step()
    assert alias[:, 0].tolist() == [0.5, 0, -0.5, 0.5]
    repeats = torch.sparse_coo_tensor([[1, 1]], [3.0, 4.0], (5,), check_invariants=True)
    with pytest.raises(NotImplementedError, match="coalesced"):
        repeats.clamp_(-1, 1)
