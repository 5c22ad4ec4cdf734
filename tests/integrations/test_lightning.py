"""Tests Lightning's `Trainer`, with clipping, accumulation, averaging, resuming and two ranks."""

import copy
import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from torch.optim.swa_utils import get_ema_avg_fn

import rowsparse.torch as rst
from rowsparse.torch.lightning import SparseDDPStrategy
from tests.integrations.ranks import REFUSAL, Tables, by_key, on_two_ranks
from tests.support.processes import output_of, start_python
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


class PastedStrategy(DDPStrategy):
    """The strategy that the docs of release 0.3.0 gave users to paste."""

    def configure_ddp(self):
        device_ids = self.determine_ddp_device_ids()
        self.model = rst.distributed.DistributedDataParallel(self.model, device_ids)


class Sharded(lightning.LightningModule):
    """On several ranks its tables are sharded. With `fixed`, it has PyTorch's optimizer."""

    def __init__(self, fixed=False):
        super().__init__()
        self.model, self.fixed = Tables(), fixed
        if fixed:
            self.model.dynamic = rst.Embedding(1, 2)
            self.model.dynamic.register_forward_pre_hook(lambda _, ids: ids[0] * 0)

    def configure_model(self):
        if self._trainer and self.trainer.world_size > 1:
            rst.distributed.shard(self.model)

    def training_step(self, ids, _):
        return self.model(ids)

    test_step = training_step

    def configure_gradient_clipping(self, optimizer, *_, **__):
        rst.clip_grad_norm_(self.parameters(), 0.5)

    def configure_optimizers(self):
        if self.fixed:
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return rst.optim.AdamW(self.parameters(), lr=0.05, eps=1e-4)


def fit_sharded(epochs, strategy="auto", resume=None, callbacks=(), fixed=False):
    devices = 1 if strategy == "auto" else 2
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        max_epochs=epochs,
        use_distributed_sampler=False,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=any(isinstance(x, ModelCheckpoint) for x in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    ids = torch.randint(30, (4, 8), generator=torch.Generator().manual_seed(0))
    ids = ids.view(4, devices, -1)[:, trainer.global_rank]
    trainer.fit(Sharded(fixed), ids, ckpt_path=resume)
    return trainer, ids


def save_and_resume_shards(folder):
    for fixed in (False, True):
        saver = ModelCheckpoint(folder, f"first-{fixed}")
        fit_sharded(1, SparseDDPStrategy(), callbacks=[saver], fixed=fixed)
        trainer, ids = fit_sharded(2, SparseDDPStrategy(), saver.best_model_path, fixed=fixed)
        trainer.test(trainer.lightning_module, ids, verbose=False)  # which must keep the shards
        trainer.save_checkpoint(folder / f"second-{fixed}.ckpt")

    def add_a_share(checkpoint):
        checkpoint["extra"] = [copy.deepcopy(trainer.lightning_module.state_dict())]

    trainer.lightning_module.on_save_checkpoint = add_a_share
    with pytest.raises(ValueError, match=r"rowsparse\.torch\.save_checkpoint"):
        trainer.save_checkpoint(folder / "refused.ckpt")
    with pytest.raises(ValueError, match=r"rowsparse\.torch\.save_checkpoint"):
        fit_sharded(1, PastedStrategy(), callbacks=[ModelCheckpoint(folder, "refused")])
    trainer, ids = fit_sharded(1, PastedStrategy())
    with pytest.raises(TypeError, match="overwrites"):
        trainer.test(trainer.lightning_module, ids, verbose=False)
    trainer, _ = fit_sharded(1, PastedStrategy())
    trainer.optimizers = []
    del trainer.lightning_module.model.fixed, trainer.lightning_module.model.tied
    with pytest.raises(ValueError, match=r"rowsparse\.torch\.save_checkpoint"):
        trainer.save_checkpoint(folder / "refused.ckpt")


def fit_on_each_rank(folder):
    results = [fit(rst.optim, way, 2, SparseDDPStrategy()) for way in WAYS]
    torch.testing.assert_close(fit(rst.optim, WAYS[0], 2, PastedStrategy()), results[0])
    with pytest.raises(TypeError, match="no_such_option"):
        fit(rst.optim, WAYS[0], 2, SparseDDPStrategy(no_such_option=True))
    save_and_resume_shards(folder)
    with pytest.raises(RuntimeError, match=REFUSAL):
        fit(rst.optim, "automatic", 2, "ddp")
    return results


def test_two_ranks_train_save_and_resume_as_one_process_does(tmp_path):
    first, second = on_two_ranks(fit_on_each_rank, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, [fit(torch.optim, way) for way in WAYS], rtol=1e-3, atol=1e-4)

    assert not (tmp_path / "refused.ckpt").exists()
    for fixed in (False, True):
        alone, resumed = (
            fit_sharded(2, resume=path, fixed=fixed)[0].lightning_module.state_dict()
            for path in (None, tmp_path / f"first-{fixed}.ckpt")
        )
        saved = torch.load(tmp_path / f"second-{fixed}.ckpt")["state_dict"]
        expected, *found = (x if fixed else by_key(x, "model.") for x in (alone, resumed, saved))
        torch.testing.assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-4)


def test_the_package_imports_no_framework():
    code = """
        import sys
        from rowsparse.torch import *
        print(sorted({"lightning", "transformers", "accelerate"} & set(sys.modules)))
    """
    assert output_of(start_python(code)) == "[]"
