"""Optimizers for dense tables whose gradients are row-sparse, dense, or both."""

from rowsparse.optim.optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Ftrl", "RowwiseAdagrad"]
