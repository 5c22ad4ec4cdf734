"""Tests the trainer of sentence-transformers on static embeddings. See `make test-integrations`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst
from rowsparse.torch.transformers import SparseTrainer
from tests.integrations.ranks import on_two_ranks

st = pytest.importorskip("sentence_transformers")
pytestmark = pytest.mark.filterwarnings("ignore", "error::rowsparse.torch.DenseStepWarning")


def test_training_equals_the_dense_twin(tmp_path):
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, rng = [f"w{k}" for k in range(500)], np.random.default_rng(0)
    tokenizer = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    texts = {
        key: [" ".join(rng.choice(words, 4)) for _ in range(64)] for key in ("anchor", "positive")
    }
    results = []
    for library in (rst.optim, torch.optim):
        torch.manual_seed(0)
        model = st.SentenceTransformer(
            modules=[StaticEmbedding(tokenizer, embedding_dim=8)], device="cpu"
        )
        if library is rst.optim:
            rst.convert(model)
        st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(str(tmp_path), report_to="none", use_cpu=True),
            Dataset.from_dict(texts),
            loss=MultipleNegativesRankingLoss(model),
            optimizers=(library.AdamW(model.parameters(), lr=0.05, eps=1e-4), None),
        ).train()
        results.append((model.encode(words), model.state_dict()))
    assert_close(*results, rtol=1e-3, atol=1e-3)


def train_sparsely(folder, ranks, shards=False, checkpoint=None):
    """Train by a loss that, unlike one with in-batch negatives, is the same under any ranks."""
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models

    class Trainer(SparseTrainer, st.SentenceTransformerTrainer): ...

    torch.manual_seed(0)
    words = [f"w{k}" for k in range(17)]
    tokenizer = Tokenizer(models.WordLevel({word: k for k, word in enumerate(words)}, "w0"))
    model = rst.convert(
        st.SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=4)], device="cpu")
    )
    arguments = st.SentenceTransformerTrainingArguments(
        str(folder),
        per_device_train_batch_size=4 // ranks,
        num_train_epochs=2,
        save_strategy="epoch",
        report_to="none",
        use_cpu=True,
    )
    if shards:
        rst.distributed.shard(model)
    Trainer(
        model,
        arguments,
        Dataset.from_dict({"first": words[1:], "second": words[:-1], "score": [0.9] * 16}),
        loss=CosineSimilarityLoss(model),
        optimizers=(rst.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4), None),
    ).train(checkpoint)
    if ranks > 1:
        torch.distributed.barrier()
    return st.SentenceTransformer(str(folder / "checkpoint-8"), local_files_only=True).state_dict()


def train_on_each_rank(folder):
    return [
        train_sparsely(folder / "replicas", 2),
        train_sparsely(folder / "shards", 2, True),
        train_sparsely(folder / "resumed", 2, True, str(folder / "shards" / "checkpoint-4")),
    ]


def test_two_ranks_train_save_and_resume_as_one_process_does(tmp_path):
    found, _ = on_two_ranks(train_on_each_rank, tmp_path)
    assert_close(found, [train_sparsely(tmp_path / "alone", 1)] * 3, rtol=1e-3, atol=1e-4)
