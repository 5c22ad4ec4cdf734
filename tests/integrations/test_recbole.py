"""Tests RecBole's `Trainer` on a synthetic atomic file. See `make test-integrations`."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst

pytestmark = [
    pytest.mark.skipif(not find_spec("recbole"), reason="RecBole is not installed"),
    pytest.mark.filterwarnings("ignore"),
]

RANKING = {"load_col": {"inter": ["user_id", "item_id", "timestamp"]}}
SETTINGS = {
    "BPR": RANKING,
    "NeuMF": RANKING | {"weight_decay": 1e-4},
    "DeepFM": {"load_col": {"inter": ["user_id", "item_id", "label"]}},
    "SASRec": RANKING | {"train_neg_sample_args": None, "MAX_ITEM_LIST_LENGTH": 5, "n_layers": 1},
}


@pytest.fixture(autouse=True)
def _clicks(rng, tmp_path, monkeypatch):
    """Write the data set "clicks", and undo afterwards what RecBole does to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["test"])  # RecBole reads settings from it.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, kind in {
        "float_": np.float64,
        "complex_": np.complex128,
        "unicode_": np.str_,
    }.items():
        monkeypatch.setattr(np, name, kind, raising=False)
    for name in ("int", "float", "complex", "object", "str", "unicode"):  # `Config` sets these.
        monkeypatch.setitem(vars(np), name, None)
    Path("dataset/clicks").mkdir(parents=True)
    header = "user_id:token\titem_id:token\tlabel:float\ttimestamp:float"
    clicks = np.c_[rng.integers([100, 300, 2], size=(1200, 3)), np.arange(1200)]
    np.savetxt("dataset/clicks/clicks.inter", clicks, "%d", "\t", header=header, comments="")


def build(name, converted, **settings):
    """Return a trainer, and its data for training, validation and testing."""
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer
    from recbole.utils import get_model

    common = {"epochs": 2, "train_batch_size": 64, "use_gpu": False, "checkpoint_dir": "saved"}
    config = Config(name, "clicks", config_dict=common | SETTINGS[name] | settings)
    np.random.seed(0)
    torch.manual_seed(0)
    data = data_preparation(config, create_dataset(config))
    model = get_model(name)(config, data[0].dataset)
    trainer = Trainer(config, rst.convert(model) if converted else model)
    # Some gradients are zero but for rounding, which Adam would scale up to whole steps.
    trainer.optimizer.param_groups[0]["eps"] = 1e-4
    if converted:
        rst.convert(trainer.optimizer)
        assert isinstance(trainer.optimizer, rst.optim.Adam)
    return trainer, *data


@pytest.mark.parametrize("name", SETTINGS)
def test_training_and_evaluation_equal_the_dense_twin(name):
    weights, scores = [], []
    for converted in (True, False):
        trainer, train, valid, test = build(name, converted, clip_grad_norm={"max_norm": 0.1})
        start = {key: value.clone() for key, value in trainer.model.state_dict().items()}
        trainer.fit(train, valid)
        weights.append({key: value.clone() for key, value in trainer.model.state_dict().items()})
        scores.append(dict(trainer.evaluate(test)))  # from the best epoch's checkpoint
    assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert scores[0] == pytest.approx(scores[1], abs=0.01)
    assert max((weights[1][key] - start[key]).abs().max() for key in start) > 0.01


@pytest.mark.parametrize("name", ["BPR", "NeuMF", "DeepFM"])
def test_gradients_stay_sparse(name):
    trainer, train, *_ = build(name, True, epochs=1)
    trainer.fit(train, saved=False)
    tables = [m.weight for m in trainer.model.modules() if isinstance(m, torch.nn.Embedding)]
    assert tables and all(weight.grad.is_sparse for weight in tables)


@pytest.mark.parametrize("saved_converted", [False, True])
def test_resuming_equals_the_dense_twin(saved_converted):
    first, train, *_ = build("BPR", saved_converted, epochs=1)
    first.fit(train)
    weights = []
    for converted in (True, False):
        trainer, train, *_ = build("BPR", converted)
        trainer.resume_checkpoint(first.saved_model_file)
        trainer.fit(train, saved=False)
        weights.append(trainer.model.state_dict())
    assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert not torch.equal(trainer.model.user_embedding.weight, first.model.user_embedding.weight)
