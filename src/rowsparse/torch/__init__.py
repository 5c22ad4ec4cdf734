"""Sparse training in PyTorch: tables, optimizers and clipping that cost what a batch touches."""

import importlib
from typing import TYPE_CHECKING, Any

from rowsparse import old_pickles as _old_pickles
from rowsparse.torch import interop, sparse_kernels  # noqa: F401
from rowsparse.torch.warning import DenseStepWarning

if TYPE_CHECKING:
    from rowsparse.torch import distributed, optim
    from rowsparse.torch.checkpoint.loading import load_checkpoint
    from rowsparse.torch.checkpoint.saving import save_checkpoint
    from rowsparse.torch.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
    from rowsparse.torch.nn.collection import EmbeddingCollection
    from rowsparse.torch.nn.conversion import convert, revert
    from rowsparse.torch.nn.dynamic import DynamicEmbedding, DynamicEmbeddingBag
    from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag
    from rowsparse.torch.nn.sampled_softmax import SampledSoftmaxLoss
    from rowsparse.torch.profiling import profile
    from rowsparse.torch.serving.publishing import publish
    from rowsparse.torch.serving.serving import serve

__all__ = [
    "DenseStepWarning",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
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
]

# The public names are imported on first use. They import PyTorch's compiler, which takes seconds
# and slows every later call, and `rs.square(tensor)` comes through here for `interop` alone.
_MODULE_OF = {
    **dict.fromkeys(["Embedding", "EmbeddingBag"], "nn.embedding"),
    **dict.fromkeys(["clip_grad_norm_", "clip_grad_value_", "get_total_norm"], "clipping"),
    **dict.fromkeys(["DynamicEmbedding", "DynamicEmbeddingBag"], "nn.dynamic"),
    **{"EmbeddingCollection": "nn.collection", "profile": "profiling"},
    **dict.fromkeys(["convert", "revert"], "nn.conversion"),
    **{"save_checkpoint": "checkpoint.saving", "load_checkpoint": "checkpoint.loading"},
    **{"publish": "serving.publishing", "serve": "serving.serving"},
    "SampledSoftmaxLoss": "nn.sampled_softmax",
    **{"distributed": "distributed", "optim": "optim"},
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
