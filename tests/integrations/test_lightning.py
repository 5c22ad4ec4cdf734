"""Tests Lightning's `Trainer`, with clipping, accumulation, averaging, resuming and two ranks."""

import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import get_ema_avg_fn

import rowsparse.torch as rst
from tests.integrations.ranks import REFUSAL, on_two_ranks, recipe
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


class Batches(lightning.LightningModule):
    """Each example stands for a whole batch, so two ranks with one each equal one with two."""

    def __init__(self, library, way):
        super().__init__()
        self.model, self.automatic_optimization = Model(), way != "manual"
        self.model.head.requires_grad_(False)
        self.model.layers.requires_grad_(way != "only tables")
        self.optimizer_class = library.AdamW
        if library is rst.optim:
            rst.convert(self.model)

    def training_step(self, numbers, _):
        def loss(shift):
            return sum(loss_of(self.model, int(k) + shift) for k in numbers) / len(numbers)

        if self.automatic_optimization:
            return loss(0)
        for shift in (0, 100):
            self.optimizers().zero_grad()
            self.manual_backward(loss(shift))
            self.optimizers().step()

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), lr=0.01, eps=1e-4)


WAYS = ("automatic", "only tables", "manual")


def fit(library, way, devices=1, strategy="auto"):
    options = {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2} if way != "manual" else {}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **options,
    )
    numbers = torch.arange(24).view(12, devices, -1)[:, trainer.global_rank]
    trainer.fit(task := Batches(library, way), numbers)
    assert task.model.items.weight.grad.is_sparse == (library is rst.optim)
    return task.state_dict()


def fit_by_the_recipe(_):
    exec(*(found := recipe("class SparseDDP")))
    results = [fit(rst.optim, way, 2, found[1]["SparseDDP"]()) for way in WAYS]
    with pytest.raises(RuntimeError, match=REFUSAL):
        fit(rst.optim, "automatic", 2, "ddp")
    return results


def test_the_recipe_for_several_ranks_equals_one_dense_process(tmp_path):
    first, second = on_two_ranks(fit_by_the_recipe, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, [fit(torch.optim, way) for way in WAYS], rtol=1e-3, atol=1e-4)
