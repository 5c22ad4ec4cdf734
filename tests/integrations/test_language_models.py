"""Tests the large tables of Transformers' Gemma 4 and Qwen4, in tiny models."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import rowsparse.torch as rst
from tests.integrations.ranks import on_two_ranks, recipe

pytest.importorskip("transformers.models.qwen4_moe")  # which earlier releases lack

SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "use_cache": False}
OPTIONS = {"betas": (0.9, 0.95), "eps": 1e-4}  # So large an `eps` keeps rounding from growing.


def gemma():
    torch.manual_seed(0)
    sizes = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8}
    sizes |= {"intermediate_size": 8, "global_head_dim": 8}
    model = transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**SIZES, **sizes))
    return model, model.model.embed_tokens_per_layer


def qwen():
    torch.manual_seed(0)
    sizes = {"ple_layer_ids": [1], "ngram_vocab_size_base": 100, "eos_token_id": 0}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 2}
    sizes |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
    model = transformers.Qwen4MoeForCausalLM(transformers.Qwen4MoeTextConfig(**SIZES, **sizes))
    return model, model.model.layers[0].ple.ple_embedding.ngram_embedding


def train(model, table, optimizer, part=slice(None)):
    """Return the layouts that the table's gradient had, and the loss on each batch afterwards."""
    batches = torch.randint(300, (5, 2, 6), generator=torch.Generator().manual_seed(0))[:, part]
    optimizer.param_groups[0].update(OPTIONS)
    layouts = set()
    for tokens in batches:
        model(tokens, labels=tokens).loss.backward()
        layouts.add(table.weight.grad.layout)
        rst.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return layouts, torch.stack([model(tokens, labels=tokens).loss for tokens in batches])


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("build", [gemma, qwen])
def test_the_table_steps_sparsely_to_the_dense_result(build, in_files, tmp_path):
    (dense, dense_table), (model, table) = build(), build()
    train(dense, dense_table, torch.optim.AdamW(dense.parameters()))
    rst.convert(model, folder=tmp_path if in_files else None)
    layouts, _ = train(model, table, rst.optim.AdamW(model.parameters()))
    assert layouts == {torch.sparse_coo}
    assert_close(model.state_dict(), dense.state_dict(), rtol=1e-4, atol=1e-5)


def train_under_fsdp(folder):
    code, names = recipe("fully_shard", page="language-models.md")
    exec(code, names)
    rank, results = dist.get_rank(), []
    for model, table in (gemma(), qwen()):
        optimizer = names["on_each_rank"](model, table)
        layouts, losses = train(model, table, optimizer, slice(rank, rank + 1))
        assert layouts == {torch.sparse_coo}
        assert isinstance(model.state_dict()["lm_head.weight"], DTensor)
        results.append((losses, model.state_dict()[name_of(table, model)].full_tensor()))
    return results


def name_of(table, model):
    return next(f"{name}.weight" for name, module in model.named_modules() if module is table)


def test_two_ranks_under_fsdp_equal_one_dense_process(tmp_path):
    results = on_two_ranks(train_under_fsdp, tmp_path)
    for (model, table), first, second in zip((gemma(), qwen()), *results, strict=True):
        _, losses = train(model, table, torch.optim.AdamW(model.parameters()))
        assert_close((first[0] + second[0]) / 2, losses, rtol=1e-4, atol=1e-5)
        assert_close(first[1], table.weight.detach(), rtol=1e-4, atol=1e-5)
