"""Adam with decoupled weight decay."""

from dataclasses import KW_ONLY, dataclass

from rowsparse.optim.algorithms.adam import Adam


@dataclass
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, and stays out of the moving averages.

    The formula is that of `torch.optim.AdamW`, after Loshchilov and Hutter, "Decoupled weight decay
    regularization" (2019). It has the arguments and errors of `Adam`. A row with a zero gradient
    shrinks, and drifts on as under `Adam`::

        w = w * (1 - lr * weight_decay)
        w = Adam's step on w, with no penalty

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
