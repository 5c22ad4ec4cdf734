"""Adam with decoupled weight decay."""

from dataclasses import KW_ONLY, dataclass

from rowsparse.optim.algorithms.adam import Adam


@dataclass
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, and stays out of the moving averages.

    The formula is that of `torch.optim.AdamW`, after Loshchilov and Hutter, "Decoupled weight decay
    regularization" (2019). A row with a zero gradient shrinks, and drifts on as under `Adam`::

        w = w * (1 - lr * weight_decay)
        w = Adam's step on w, with no penalty

    Args:
        params: The parameters to update.
        lr: The learning rate.
        weight_decay: The share of each weight that a step removes, per unit of learning rate.
        betas, eps, amsgrad, maximize, seed: As for `Adam`.

    Raises:
        ValueError: If an option is out of its range.
        TypeError: If `betas` is not a pair of numbers.

    Example:
        >>> import numpy as np, rowsparse as rs
        >>> w = np.ones(3)
        >>> rs.optim.AdamW([w], lr=0.5, weight_decay=0.2).step([rs.RowSparseArray([4.0], [1], 3)])
        >>> w
        array([1. , 0.4, 1. ])
    """

    weight_decay: float = 1e-2
    _: KW_ONLY
    decoupled_weight_decay: bool = True
