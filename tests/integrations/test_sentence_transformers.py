"""Tests the trainer of sentence-transformers on static embeddings. See `make test-integrations`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rowsparse.torch as rst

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
