"""Tests Transformers' `Trainer` on tiny models that are built from a config."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.distributed.gathering import whole_tables
from rowsparse.torch.transformers import SparseTrainer
from tests.integrations.ranks import REFUSAL, Tables, by_key, on_two_ranks, recipe

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*(shares its memory|not been converted)")

SIZES = {"vocab_size": 300, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize("task", ["SequenceClassification", "MaskedLM"])  # The second is tied.
def test_training_and_resuming_equal_the_dense_twin(task, tmp_path):
    ids = torch.randint(300, (48, 5), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": x, "labels": x if task == "MaskedLM" else x[0] % 2} for x in ids]
    results, kind = [], getattr(transformers, f"BertFor{task}")
    for library in (rst.optim, torch.optim):
        folder = tmp_path / library.__name__
        for checkpoint in (None, str(folder / "checkpoint-6")):
            torch.manual_seed(0)
            model = kind(transformers.BertConfig(intermediate_size=8, **SIZES))
            if library is rst.optim:
                rst.convert(model)
            optimizer = library.AdamW(model.parameters(), lr=0.01, eps=1e-4)
            arguments = transformers.TrainingArguments(
                folder, save_steps=6, use_cpu=True, disable_tqdm=True, report_to="none"
            )
            trainer = transformers.Trainer(
                model, arguments, train_dataset=data, optimizers=(optimizer, None)
            )
            trainer.train(checkpoint)
        trainer.save_model(folder)
        results.append(kind.from_pretrained(folder).state_dict())
    assert_close(*results, rtol=1e-3, atol=1e-4)


def setting(folder, ranks, **options):
    """Return the names that the recipe needs. The batch is the same under any number of ranks."""
    torch.manual_seed(0)
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(intermediate_size=8, initializer_range=0.5, **dropout, **SIZES)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.01,
        weight_decay=0.5,
        optim="adamw_torch",
        save_steps=6,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    data = [{"input_ids": x, "labels": x[0] % 2} for x in torch.randint(300, (48, 5))]
    model = transformers.BertForSequenceClassification(config)
    return {"transformers": transformers, "model": model, "arguments": arguments, "data": data}


def weights_of(model):
    """Leave out the keys' bias. Its gradient is only rounding, which Adam scales up to steps."""
    return {name: x for name, x in model.state_dict().items() if not name.endswith("key.bias")}


def by_the_trainers_own_optimizer(folder):
    names = setting(folder, 1)
    transformers.Trainer(names["model"], names["arguments"], train_dataset=names["data"]).train()
    return weights_of(names["model"])


def test_the_recipe_keeps_the_trainers_groups_of_weight_decay(tmp_path):
    code, names = recipe("optimizer_cls_and_kwargs", **setting(tmp_path, 1))
    exec(code, names)
    expected = by_the_trainers_own_optimizer(tmp_path)
    assert_close(weights_of(names["model"]), expected, rtol=1e-3, atol=1e-3)


class SparseSeq2SeqTrainer(SparseTrainer, transformers.Seq2SeqTrainer): ...


def train_replicas(folder, kind, **options):
    names = setting(folder, 2, **options)
    model, types, layouts = rst.convert(names["model"]), set(), set()
    model.classifier.register_forward_hook(lambda *args: types.add(args[2].dtype))
    optimizer = rst.optim.AdamW, {"lr": names["arguments"].learning_rate}
    trainer = kind(
        model, names["arguments"], train_dataset=names["data"], optimizer_cls_and_kwargs=optimizer
    )
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: layouts.add(model.get_input_embeddings().weight.grad.layout)
    )
    trainer.train()
    assert types == {torch.bfloat16 if options else torch.float32}
    assert layouts == {torch.sparse_coo}
    assert trainer.model_wrapped.bucket_bytes_cap == options.get("ddp_bucket_cap_mb", 25) << 20
    return weights_of(model)


class TablesConfig(transformers.PretrainedConfig):
    model_type = "tables"


class TablesModel(transformers.PreTrainedModel):
    config_class = TablesConfig
    _tied_weights_keys = {"tables.tied.weight": "tables.fixed.weight"}  # noqa: RUF012

    def __init__(self):
        super().__init__(TablesConfig())
        self.tables = Tables()

    def forward(self, ids, labels):
        return {"loss": self.tables(ids)}


def tables_trainer(folder, ranks):
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        per_device_train_batch_size=4 // ranks,
        num_train_epochs=2,
        max_grad_norm=0.5,
        save_strategy="epoch",
        eval_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    ids = torch.randint(30, (16, 2), generator=torch.Generator().manual_seed(0))
    data = [{"ids": x, "labels": 0} for x in ids]
    model = rst.distributed.shard(TablesModel()) if ranks > 1 else TablesModel()
    optimizers = rst.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4), None
    return SparseSeq2SeqTrainer(model, arguments, None, data, data, optimizers=optimizers)


def refuse_to_save_shares(folder, model):
    refused = pytest.raises(ValueError, match=r"rowsparse\.torch\.save_checkpoint")
    with refused:
        model.save_pretrained(folder)
    with refused:
        model.save_pretrained(folder, state_dict=model.state_dict())
    with refused:
        save_file(model.state_dict(), folder / "model.safetensors")
    torch.save(model.state_dict(), path := folder / f"share-{dist.get_rank()}")
    assert b"rowsparse" not in path.read_bytes()
    model.load_state_dict(torch.load(path))


def save_shares_in_the_background(folder):
    old, new = (rst.distributed.ShardedEmbedding(9, 2) for _ in range(2))
    dcp.async_save(old.state_dict(), checkpoint_id=folder).result()
    dcp.load(new.state_dict(), checkpoint_id=folder)
    assert torch.equal(new.local_weight, old.local_weight)


def train_on_each_rank(folder):
    save_shares_in_the_background(folder / "background")
    results = [
        train_replicas(folder, SparseTrainer),
        train_replicas(folder, SparseTrainer, bf16=True, ddp_bucket_cap_mb=3),
    ]
    ours = rst.distributed.DistributedDataParallel
    with patch("torch.nn.parallel.DistributedDataParallel", ours):  # as in release 0.3.0's docs
        assert_close(train_replicas(folder, transformers.Trainer), results[0], rtol=0, atol=0)

    tables_trainer(folder / "first", 2).train()
    dist.barrier()
    (trainer := tables_trainer(folder / "second", 2)).train(str(folder / "first/checkpoint-4"))
    trainer.save_model(folder / "second")
    refuse_to_save_shares(folder / "refused", trainer.model)
    for names in (["dynamic"], ["fixed", "tied"]):
        model = rst.distributed.shard(TablesModel())
        for name in names:
            delattr(model.tables, name)
        refuse_to_save_shares(folder / "refused", model)
    full = rst.distributed.shard(rst.DynamicEmbedding(2, capacity=3))
    for key in range(20):
        full(torch.tensor([key])).sum().backward()
        full.zero_grad()
    full.capacity = 2
    with whole_tables(full, True):
        state = full.state_dict()
    (new := rst.distributed.shard(rst.DynamicEmbedding(2, capacity=2))).load_state_dict(state)
    assert sorted(new.keys().tolist()) == sorted(full.keys().tolist())

    with pytest.raises(RuntimeError, match=REFUSAL):
        train_replicas(folder, transformers.Trainer)
    return results


def test_two_ranks_train_save_and_resume_as_one_process_does(tmp_path):
    pytest.importorskip("transformers", "5.27")  # 5.12 cannot load its optimizer on CPU ranks.
    first, second = on_two_ranks(train_on_each_rank, tmp_path)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first[0], by_the_trainers_own_optimizer(tmp_path), rtol=1e-3, atol=1e-3)

    assert not list(tmp_path.glob("refused/*.safetensors"))
    (alone := tables_trainer(tmp_path / "alone", 1)).train()
    (resumed := tables_trainer(tmp_path / "alone", 1)).train(str(tmp_path / "first/checkpoint-4"))
    saved = load_file(tmp_path / "second/model.safetensors")
    saved["tables.tied.weight"] = saved["tables.fixed.weight"]
    expected, *found = (
        by_key(x, "tables.") for x in (alone.model.state_dict(), resumed.model.state_dict(), saved)
    )
    assert_close(found, [expected] * 2, rtol=1e-3, atol=1e-4)


def test_from_pretrained_says_what_loads_a_dynamic_table(tmp_path):
    class Config(transformers.PretrainedConfig):
        model_type = "keys"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.table = rst.DynamicEmbedding(2)
            self.post_init()

    rows = (model := Model(Config())).table(keys := torch.tensor([-5, 2**60]))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load_state_dict"):
        Model.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    (new := Model(Config())).load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(new.eval().table(keys), rows)
