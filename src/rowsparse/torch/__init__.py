"""Sparse training in PyTorch: tables, optimizers and clipping that cost what a batch touches."""

from rowsparse.torch import distributed, optim
from rowsparse.torch.clipping import clip_grad_norm_, clip_grad_value_, get_total_norm
from rowsparse.torch.conversion import convert
from rowsparse.torch.modules import Embedding, EmbeddingBag

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "clip_grad_norm_",
    "clip_grad_value_",
    "convert",
    "distributed",
    "get_total_norm",
    "optim",
]
