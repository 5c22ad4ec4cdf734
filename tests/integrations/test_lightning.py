"""Tests Lightning's `Trainer`, with clipping, accumulation, a moving average and resuming."""

import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import get_ema_avg_fn

import rowsparse.torch as rst
from tests.support.twins import Model, distance, loss_of

pytestmark = pytest.mark.filterwarnings("ignore", "error::rowsparse.torch.DenseStepWarning")


class Task(lightning.LightningModule):
    def __init__(self, library):
        super().__init__()
        self.sparse = library is rst.optim
        self.model = rst.convert(Model()) if self.sparse else Model()

    def training_step(self, number, _):
        return loss_of(self.model, int(number))

    def configure_optimizers(self):
        return (rst.optim if self.sparse else torch.optim).AdamW(self.parameters(), lr=0.01)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("averaged", [False, True])
def test_training_equals_the_dense_twin(algorithm, averaged, tmp_path):
    if averaged:  # The average does read the whole table at every step.
        warnings.filterwarnings("ignore", ".*is read or written at every step")
    tasks = []
    for library in (rst.optim, torch.optim):
        for epochs, checkpoint in [(1, None), (2, tmp_path / "saved")]:
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                gradient_clip_val=0.05,
                gradient_clip_algorithm=algorithm,
                accumulate_grad_batches=2,
                callbacks=[WeightAveraging(avg_fn=get_ema_avg_fn(0.5))] * averaged,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            trainer.fit(task := Task(library), torch.arange(20), ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "saved")
        tasks.append(task)
    assert distance(*tasks) < 1e-4 < distance(tasks[0], Task(torch.optim))
