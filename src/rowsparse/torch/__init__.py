"""Sparse training in PyTorch: tables, optimizers and clipping that cost what a batch touches."""

import importlib
from typing import TYPE_CHECKING, Any

from rowsparse import old_pickles as _old_pickles
from rowsparse.torch import autograd as _autograd  # noqa: F401
from rowsparse.torch.dense_compat import sparse_kernels
from rowsparse.torch.diagnosis.warning import DenseStepWarning

if TYPE_CHECKING:
    from rowsparse.torch import distributed, optim
    from rowsparse.torch.modules.collection import EmbeddingCollection
    from rowsparse.torch.modules.conversion import convert, revert
    from rowsparse.torch.modules.dynamic import DynamicEmbedding, DynamicEmbeddingBag
    from rowsparse.torch.modules.embedding import Embedding, EmbeddingBag
    from rowsparse.torch.modules.retrieval import top_k
    from rowsparse.torch.modules.sampled_softmax import SampledSoftmaxLoss
    from rowsparse.torch.optim.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
    from rowsparse.torch.persistence.load import LoadedCheckpoint, load_checkpoint
    from rowsparse.torch.persistence.publish import publish
    from rowsparse.torch.persistence.save import save_checkpoint
    from rowsparse.torch.persistence.serve import serve, version_of
    from rowsparse.torch.profiling import profile

__all__ = [
    "DenseStepWarning",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "LoadedCheckpoint",
    "SampledSoftmaxLoss",
    "clip_grad_norm_",
    "clip_grad_value_",
    "convert",
    "distributed",
    "get_total_norm",
    "load_checkpoint",
    "optim",
    "profile",
    "publish",
    "revert",
    "save_checkpoint",
    "serve",
    "top_k",
    "version_of",
]

# The public names are imported on first use. They import PyTorch's compiler, which takes seconds
# and slows every later call, and `rs.square(tensor)` comes through here for `autograd` alone.
_MODULE_OF = {
    **dict.fromkeys(["Embedding", "EmbeddingBag"], "modules.embedding"),
    **dict.fromkeys(["DynamicEmbedding", "DynamicEmbeddingBag"], "modules.dynamic"),
    **dict.fromkeys(["convert", "revert"], "modules.conversion"),
    **dict.fromkeys(["clip_grad_norm_", "clip_grad_value_", "get_total_norm"], "optim.clipping"),
    "EmbeddingCollection": "modules.collection",
    "SampledSoftmaxLoss": "modules.sampled_softmax",
    "top_k": "modules.retrieval",
    "save_checkpoint": "persistence.save",
    **dict.fromkeys(["load_checkpoint", "LoadedCheckpoint"], "persistence.load"),
    "publish": "persistence.publish",
    **dict.fromkeys(["serve", "version_of"], "persistence.serve"),
    "profile": "profiling",
    "distributed": "distributed",
    "optim": "optim",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    globals()[name] = module if name == _MODULE_OF[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


sparse_kernels.register()
_old_pickles.allow_old_names()  # in case PyTorch was imported after rowsparse
