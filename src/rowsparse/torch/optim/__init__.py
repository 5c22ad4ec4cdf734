"""PyTorch optimizers that take dense and sparse gradients together."""

from rowsparse.torch.optim.optimizers import SGD, Adagrad, Adam, AdamW, RowwiseAdagrad, SparseAdam

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RowwiseAdagrad", "SparseAdam"]
