"""Tests PyKEEN's pipeline on the data set that it ships with. See `make test-integrations`."""

from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst

pytestmark = [
    pytest.mark.skipif(not find_spec("pykeen"), reason="PyKEEN is not installed"),
    pytest.mark.filterwarnings("ignore"),
]


@pytest.mark.parametrize("name", ["TransE", "DistMult", "ComplEx", "RotatE"])
def test_training_equals_the_dense_twin(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYSTOW_HOME", str(tmp_path))
    classes = rst.optim.Adam, torch.optim.Adam  # Ours exist before PyKEEN lists the optimizers.
    from pykeen import datasets, models, pipeline

    data, results = datasets.Nations(), []
    for optimizer in classes:
        model = getattr(models, name)(triples_factory=data.training, random_seed=0)
        if optimizer is rst.optim.Adam:
            rst.convert(model)
        options = {"optimizer": optimizer, "random_seed": 0, "device": "cpu", "use_tqdm": False}
        pipeline.pipeline(dataset=data, model=model, epochs=2, **options)
        results.append(model.state_dict())
    assert_close(*results, rtol=1e-3, atol=1e-3)
