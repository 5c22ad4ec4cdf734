"""Measures whole steps of Transformers' language models that have large tables, in bfloat16.

The models are built from configurations, with random weights. Each side has a process of its own,
which first measures its peak memory under the default allocator, and then its time.
"""

import ctypes
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from harness import environment, ms, peak_memory, wanted

import rowsparse.torch as rst
from rowsparse.torch.table.store import store_of

HEADER = ("Model", "Optimizer", "Step, ms", "Ratio", "Peak, MB", "State and gradient / table")
TEXTS, LENGTH, WORDS = 2, 128, 32_768
STEPS = 9  # that are timed
_SIZES = {"vocab_size": WORDS, "hidden_size": 256, "num_attention_heads": 4, "head_dim": 64}
_SIZES |= {"num_key_value_heads": 1, "use_cache": False}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's `mallopt`


def built(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def gemma() -> tuple[Any, Any]:
    """The model, and its table of per-layer embeddings. The other table is tied to the head."""
    from transformers import Gemma4TextConfig

    sizes = {"num_hidden_layers": 6, "intermediate_size": 1024, "global_head_dim": 64}
    model = built(Gemma4TextConfig(**_SIZES, **sizes, vocab_size_per_layer_input=WORDS))
    return model, model.model.embed_tokens_per_layer


def qwen() -> tuple[Any, Any]:
    """The model, and its table of hashed n-grams, in which a token reads 16 rows."""
    from transformers import Qwen4MoeTextConfig

    sizes = {"num_hidden_layers": 4, "hc_lowrank": 32, "indexer_head_dim": 64}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    ngrams = {"ple_layer_ids": [2], "ple_embed_dim": 2048, "ngram_vocab_size_base": 62_500}
    model = built(Qwen4MoeTextConfig(**_SIZES, **sizes, **ngrams, eos_token_id=0))
    return model, model.model.layers[1].ple.ple_embedding.ngram_embedding


MODELS = {"Gemma 4": gemma, "Qwen4": qwen}
PEER = "dense fused `AdamW`"
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    PEER: partial(torch.optim.AdamW, fused=True),
    "`AdamW`": rst.optim.AdamW,
    "`AdamW`, `state_dtype=torch.bfloat16`": partial(rst.optim.AdamW, state_dtype=torch.bfloat16),
    "`RowwiseAdam`": rst.optim.RowwiseAdam,
    "`RowwiseAdam`, `betas[0] = 0`": partial(rst.optim.RowwiseAdam, betas=(0.0, 0.95)),
}


def added_bytes(weight: torch.Tensor, optimizer: torch.optim.Optimizer) -> int:
    """The size of a table's gradient, of its state, and of its record of each row's last step."""
    gradient = weight.grad
    arrays = [gradient.indices(), gradient.values()] if gradient.is_sparse else [gradient]
    if (store := store_of(weight)) and store.history:
        arrays.append(store.history._slots)
    return sum(x.nbytes for x in [*arrays, *optimizer.state[weight].values()])


def measure(name: str, side: str, tuned: bool) -> tuple[float, int, float]:
    """Return the time of a step, the peak memory, and what training adds to the table's size."""
    torch.manual_seed(0)
    before = peak_memory()
    model, table = MODELS[name]()
    clip = torch.nn.utils.clip_grad_norm_
    if side != PEER:
        model, clip = rst.convert(model), rst.clip_grad_norm_
    options = {} if "betas" in side else {"betas": (0.9, 0.95)}
    optimizer = OPTIMIZERS[side](model.parameters(), lr=1e-3, weight_decay=0.1, **options)
    shares = 1 / torch.arange(1, WORDS + 1)  # Zipf's law

    def backward() -> None:
        tokens = torch.multinomial(shares, TEXTS * LENGTH, replacement=True).view(TEXTS, LENGTH)
        model(tokens, labels=tokens).loss.backward()

    def step() -> float:
        start = time.perf_counter()
        backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    if side != PEER:  # As in a long run, all state is resident and every row has steps to catch up.
        for first in range(400):
            table(torch.arange(first, table.num_embeddings, 400)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    for _ in range(3):
        step()
    peak = peak_memory() - before
    if tuned:  # Keep freed memory from now on, as the other sections do.
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
    seconds = statistics.median([step() for _ in range(2 + STEPS)][2:])
    backward()
    assert table.weight.grad.is_sparse == (side != PEER)
    return seconds, peak, added_bytes(table.weight, optimizer) / table.weight.nbytes


def print_rows(name: str, tuned: bool) -> None:
    with torch.device("meta"):  # which also imports the model once for all sides
        model, table = MODELS[name]()
    others = sum(p.numel() for p in model.parameters()) - table.weight.numel()
    label = (
        f"{name}: a table of {table.num_embeddings:,} x {table.embedding_dim:,} "
        f"({table.weight.nbytes / 1e6:.0f} MB), and {others / 1e6:.0f} million other weights"
    )
    times = {}
    for side in OPTIMIZERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            times[side], peak, share = process.submit(measure, name, side, tuned).result()
        figures = [ms(times[side]), f"**{times[PEER] / times[side]:.2f}**", f"{peak / 1e6:,.0f}"]
        print(
            json.dumps([label if side == PEER else name, side, *figures, f"{share:.2f}"]),
            flush=True,
        )


def rows(tuned: bool) -> Iterator[list[str]]:
    for name in filter(wanted, MODELS):
        command = [sys.executable, __file__, name, "tuned" if tuned else "default"]
        lines = subprocess.check_output(command, env=environment(tuned=False)).splitlines()
        yield from map(json.loads, lines)


if __name__ == "__main__":
    del sys.path[0]  # Transformers imports a package `kernels`, which this folder's would hide.
    warnings.filterwarnings("ignore", ".*embed_tokens.weight", rst.DenseStepWarning)  # It is tied.
    print_rows(sys.argv[1], tuned=sys.argv[2] == "tuned")
