"""Tests Transformers' `Trainer` on tiny models that are built from a config."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import rowsparse.torch as rst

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
