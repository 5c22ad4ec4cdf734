"""`mx.initializer`, whose objects fill a parameter according to the end of its name."""

from dataclasses import dataclass

from rowsparse.mxnet import creation
from rowsparse.mxnet.arrays import NDArray

__all__ = ["Constant", "Normal", "One", "Uniform", "Zero"]

_FIXED_VALUES = {"bias": 0, "beta": 0, "gamma": 1}


class _Initializer:
    def _weights(self, like: NDArray) -> NDArray | float:
        raise NotImplementedError

    def __call__(self, desc: str, arr: NDArray) -> None:
        """Fill `arr`, the parameter whose name is `desc`.

        Only a name that ends in "weight" gets this initializer's values. As in MXNet, one that
        ends in "bias" or "beta" gets zeros, one in "gamma" ones, and any other a `ValueError`.
        """
        fixed = [value for end, value in _FIXED_VALUES.items() if desc.endswith(end)]
        if not fixed and not desc.endswith("weight"):
            raise ValueError(f"the name {desc!r} must end in weight, bias, beta or gamma")
        arr[:] = fixed[0] if fixed else self._weights(arr)


@dataclass
class Normal(_Initializer):
    """Draws weights from the normal distribution with mean 0 and standard deviation `sigma`."""

    sigma: float = 0.01

    def _weights(self, like: NDArray) -> NDArray:
        return creation.normal(0, self.sigma, like.shape, like.dtype)


@dataclass
class Uniform(_Initializer):
    """Draws weights uniformly from `-scale` to `scale`."""

    scale: float = 0.07

    def _weights(self, like: NDArray) -> NDArray:
        return creation.uniform(-self.scale, self.scale, like.shape, like.dtype)


@dataclass
class Constant(_Initializer):
    """Sets every weight to `value`.

    Example:
        >>> import rowsparse.mxnet as mx
        >>> mx.init.Constant(3)("fc_weight", weight := mx.nd.zeros(2))
        >>> weight.asnumpy().tolist()
        [3.0, 3.0]
    """

    value: NDArray | float

    def _weights(self, like: NDArray) -> NDArray | float:
        return self.value


class Zero(Constant):
    """Sets every weight to 0."""

    def __init__(self) -> None:
        super().__init__(0)


class One(Constant):
    """Sets every weight to 1."""

    def __init__(self) -> None:
        super().__init__(1)
