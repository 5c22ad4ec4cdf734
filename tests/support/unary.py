"""NumPy references for the elementwise functions of one array."""

import numpy as np
import scipy.special

KEEP_ZERO = {
    **{name: getattr(np, name) for name in ("negative", "square", "sqrt", "abs", "sign", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "expm1", "log1p", "floor", "ceil", "trunc")},
    "relu": lambda x: np.maximum(x, 0),
    "identity": np.positive,
}
GO_DENSE = {
    "cos": np.cos,
    "exp": np.exp,
    "log": np.log,
    "sigmoid": scipy.special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
}
