"""Whole training steps of other libraries' models, converted and as they come."""

import copy
import itertools
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from harness import Workload, measure, ms, wanted
from inputs import skewed_ids
from torch import Tensor, nn

import rowsparse.torch as rst

HEADER = ("Model", "Tables", "Ours, ms", "Peers, ms", "Ratio")
USERS, ITEMS = 1_000_000, 200_000
CATALOG = 50_000  # the items under a full softmax
_HERE = Path(__file__).resolve().parent
_BATCHES = 1024  # more than a side takes, so that it sees none twice
_WARM_STEPS, _WARM_SECONDS = 300, 3  # whichever ends first


@dataclass
class Case:
    model: nn.Module
    batch: Callable[[], Any]
    loss: Callable[[Any, Any], Tensor]  # of a model and a batch
    after_step: Callable[[Any], Any] = lambda model: None
    optimizer: str = "Adam"
    clip: float | None = None
    has_sparse_path: bool = False


def ids(height: int, *shape: int) -> Tensor:
    return torch.from_numpy(skewed_ids(int(np.prod(shape)), height)).reshape(shape)


def recbole(name: str) -> Case:
    np.float_, np.complex_, np.unicode_ = np.float64, np.complex128, np.str_
    from recbole.config import Config
    from recbole.data import Interaction
    from recbole.utils import FeatureType, get_model

    def case(heights: dict[str, int], batch: Callable[[], Any]) -> Case:
        """A model with RecBole's default sizes, which asks its data set only about the fields."""
        data = SimpleNamespace(
            num=heights.get,
            fields=lambda **_: list(heights),
            field2type=dict.fromkeys(heights, FeatureType.TOKEN),
        )
        settings = {"use_gpu": False, "train_neg_sample_args": None}  # Batches bring their own.
        model = get_model(name)(Config(name, "synthetic", config_dict=settings), data)
        return Case(
            model,
            lambda: Interaction(batch()),
            lambda model, batch: model.calculate_loss(batch),
        )

    def fields(heights: dict[str, int]) -> dict[str, Tensor]:
        return {name: ids(height, 2048) for name, height in heights.items()}

    def labelled(heights: dict[str, int]) -> dict[str, Tensor]:
        return fields(heights) | {"label": torch.randint(2, (2048,)).float()}

    def sequences() -> dict[str, Tensor]:
        return {
            "item_id_list": 1 + ids(CATALOG - 1, 128, 50),  # 0 is padding
            "item_length": torch.full((128,), 50),
            "item_id": 1 + ids(CATALOG - 1, 128),
        }

    pair = {"user_id": USERS, "item_id": ITEMS}
    context = pair | {f"field_{k}": 10 ** (2 + k % 4) for k in range(24)}
    cases = {
        "BPR": (pair, lambda: fields(pair) | {"neg_item_id": torch.randint(ITEMS, (2048,))}),
        "NeuMF": (pair, lambda: labelled(pair)),
        "DeepFM": (context, lambda: labelled(context)),
        "SASRec": ({"item_id": CATALOG}, sequences),
    }
    return case(*cases[name])


def edges(users: int, items: int, count: int) -> Tensor:
    return torch.stack([torch.arange(count) % users, ids(items, count)])


def pyg_walks() -> Case:
    from torch_geometric.nn import MetaPath2Vec

    # Node2Vec has the same loss, but needs pyg-lib, which is not on PyPI.
    path = [("user", "likes", "item"), ("item", "liked_by", "user")]
    likes = edges(USERS, ITEMS, 3 * USERS)
    walker = MetaPath2Vec(
        dict(zip(path, [likes, likes.flip(0)], strict=True)),
        embedding_dim=64,
        metapath=path,
        walk_length=20,
        context_size=10,
        num_nodes_dict={"user": USERS, "item": ITEMS},
    )
    sample = walker.loader().collate_fn
    return Case(
        walker,
        lambda: sample(torch.randint(USERS, (128,))),
        lambda model, walks: model.loss(*walks),
        has_sparse_path=True,
    )


def pyg_propagation() -> Case:
    from torch_geometric.nn import LightGCN
    from torch_geometric.utils import to_undirected

    users, items = 30_000, 40_000
    likes = edges(users, items, 150_000) + torch.tensor([[0], [users]])
    graph = to_undirected(likes)

    def pairs() -> Tensor:
        liked = likes[:, torch.randint(likes.shape[1], (2048,))]
        return torch.cat([liked, torch.stack([liked[0], users + torch.randint(items, (2048,))])], 1)

    def loss(model: Any, pairs: Tensor) -> Tensor:
        return model.recommendation_loss(*model(graph, pairs).chunk(2), node_id=pairs.unique())

    return Case(LightGCN(users + items, 64, num_layers=2), pairs, loss)


def pykeen(name: str) -> Case:
    from pykeen import models
    from pykeen.training import SLCWATrainingLoop
    from pykeen.triples import KGInfo

    entities, relations = 500_000, 500

    def triples() -> dict[str, Tensor]:
        true = torch.stack([ids(n, 1024) for n in (entities, relations, entities)], 1)
        false = true.clone()
        false[:512, 0], false[512:, 2] = torch.randint(entities, (2, 512))
        return {"positives": true, "negatives": false[:, None]}

    def loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
        return SLCWATrainingLoop._process_batch_static(model, model.loss, None, batch, None, None)

    graph = KGInfo(entities, relations, create_inverse_triples=False)
    model = getattr(models, name)(triples_factory=graph, embedding_dim=64, random_seed=0)
    return Case(model, triples, loss, lambda model: model.post_parameter_update())


def gemma() -> Case:
    from transformers import Gemma3TextConfig, Gemma3TextForSequenceClassification

    config = Gemma3TextConfig(
        hidden_size=256,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        use_cache=False,
    )
    return Case(
        Gemma3TextForSequenceClassification(config),
        lambda: {"input_ids": ids(config.vocab_size, 8, 64), "labels": torch.randint(2, (8,))},
        lambda model, batch: model(**batch).loss,
        optimizer="AdamW",
        clip=1.0,
    )


CASES = {
    "RecBole's BPR, batch 2,048": partial(recbole, "BPR"),
    "RecBole's NeuMF, batch 2,048": partial(recbole, "NeuMF"),
    "RecBole's DeepFM, 26 fields, batch 2,048": partial(recbole, "DeepFM"),
    "RecBole's SASRec, full softmax, 128 sequences of 50": partial(recbole, "SASRec"),
    "PyG's MetaPath2Vec, 128 walks of 20": pyg_walks,
    "PyG's LightGCN, 2 layers over 150,000 edges, batch 2,048": pyg_propagation,
    "PyKEEN's ComplEx, batch 1,024": partial(pykeen, "ComplEx"),
    "PyKEEN's TransE, batch 1,024": partial(pykeen, "TransE"),
    "Transformers' Gemma 3 classifier, 2 layers, 8 texts of 64, clipped AdamW": gemma,
}


def step(case: Case, model: Any, optimizer: Any, batches: Sequence[Any]) -> Callable[[], None]:
    stream = itertools.cycle(batches)

    def run() -> None:
        optimizer.zero_grad()
        case.loss(model, next(stream)).backward()
        if case.clip:
            nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        optimizer.step()
        case.after_step(model)

    return run


def workload(name: str, case: Case) -> Workload:
    """The sides, which start from the same weights and take the same batches."""
    batches, dense = [case.batch() for _ in range(_BATCHES)], case.model.train()
    model = rst.convert(copy.deepcopy(dense))
    ours = step(case, model, getattr(rst.optim, case.optimizer)(model.parameters()), batches)
    fused = getattr(torch.optim, case.optimizer)(dense.parameters(), fused=True)
    peers = {f"dense fused `{case.optimizer}`": step(case, dense, fused, batches)}
    if case.has_sparse_path:
        sparse = copy.deepcopy(dense)
        sparse.embedding.sparse = True
        lazy = torch.optim.SparseAdam(sparse.parameters())
        peers["`SparseAdam`"] = step(case, sparse, lazy, batches)

    ours()  # compiles
    end = time.perf_counter() + _WARM_SECONDS
    for _ in range(_WARM_STEPS):  # so that the timed steps have rows to catch up
        if time.perf_counter() < end:
            ours()
    return Workload(name, ours, peers)


def shapes(model: nn.Module) -> str:
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return ", ".join(f"{len(weight):,} x {weight.shape[1]}" for weight in tables)


def rows() -> Iterator[list[str]]:
    # Transformers imports a package named `kernels`, which this folder's kernels.py would hide.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
    sys.modules.pop("kernels", None)
    torch.manual_seed(0)
    logging.disable(logging.WARNING)  # RecBole reads the command line, and complains of ours.
    warnings.simplefilter("ignore", rst.DenseStepWarning)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PYSTOW_HOME"] = folder  # where PyKEEN writes
        for name in filter(wanted, CASES):
            result = measure(workload(name, case := CASES[name]()), rounds=5)
            peers = ", ".join(f"{peer} {ms(taken)}" for peer, taken in result.peers.items())
            yield [name, shapes(case.model), ms(result.ours), peers, f"**{result.ratio:.2f}**"]
