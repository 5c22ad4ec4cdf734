"""PyTorch's lazy variant of Adam."""

from dataclasses import dataclass

from rowsparse.optim.algorithm import Rule
from rowsparse.optim.algorithms.adam import Adam
from rowsparse.optim.transition import UNCHANGED, Scalars, ZeroGradient


@dataclass
class SparseAdam(Adam):
    """The lazy Adam of `torch.optim.SparseAdam`, which here takes dense gradients too.

    It differs from `Adam` in two ways. Rows that a sparse gradient lacks are left alone, and `eps`
    is added before the bias correction. The moving averages `m` and `v` are `Adam`'s::

        w = w - lr * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)

    Args:
        params: The parameters to update.
        lr: The learning rate.
        betas, eps, maximize, seed: As for `Adam`.

    Raises:
        ValueError: If an option is out of its range.
        TypeError: If `betas` is not a pair of numbers.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> table = rst.Embedding.from_pretrained(torch.ones(3, 1), freeze=False)
        >>> table(torch.tensor(1)).backward()
        >>> rst.optim.SparseAdam(table.parameters(), lr=0.5).step()
        >>> table.weight.detach().ravel()
        tensor([1.0000, 0.5000, 1.0000])
    """

    def rule(self, step: int) -> tuple[Rule, Scalars]:
        rule, scalars = super().rule(step)
        return rule, {**scalars, "eps": self.eps}

    def zero_gradient(self) -> ZeroGradient:
        return UNCHANGED  # by this optimizer's definition, for the rows that a gradient lacks
