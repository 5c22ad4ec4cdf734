"""MXNet's output layers, which return a prediction and pass back the gradient of a loss.

That gradient does not depend on the head gradient, unless `SoftmaxOutput` is given `out_grad`. The
label's gradient is zero.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import DENSE, ArrayType, Shape
from rowsparse.dtypes import FLOATS, compute_type
from rowsparse.engine.dispatch import apply
from rowsparse.engine.operator import ForwardCall, Operator
from rowsparse.mxnet.layout import as_flag, dense


class _OutputLayer(Operator):
    """An operator of dense data and labels, whose result has the type of the data."""

    def fits(self, data: Shape, label: Shape) -> bool:
        """Return whether labels of the shape `label` go with data of the shape `data`."""
        raise NotImplementedError

    def loss_gradient(self, out: np.ndarray, label: np.ndarray, head: Array) -> np.ndarray:
        """Return the gradient of the data, given the layer's prediction `out`."""
        raise NotImplementedError

    def infer(self, *types: ArrayType) -> ArrayType:
        data, label = types
        if data.dtype not in FLOATS:
            raise TypeError(f"{self.name} takes floating-point data, not {data.dtype}")
        if not self.fits(data.shape, label.shape):
            raise ValueError(
                f"{self.name} cannot take a label of shape {label.shape} for data of {data.shape}"
            )
        return data

    def gradient(self, i: int, g: Array, call: ForwardCall) -> Array | None:
        if i or not call.out.size:
            return None
        out, label = np.asarray(call.out, compute_type(call.out.dtype)), np.asarray(call.args[1])
        return self.loss_gradient(out, label, g).astype(call.out.dtype, copy=False)


@dataclass(frozen=True)
class _Regression(_OutputLayer):
    """Half the squared error, or the cross-entropy of a sigmoid, averaged within each example."""

    name: str
    is_logistic: bool
    grad_scale: float

    def fits(self, data: Shape, label: Shape) -> bool:
        return (data[0], math.prod(data)) == (label[0], math.prod(label))

    def run(self, data: np.ndarray, label: np.ndarray) -> Array:
        return rs.sigmoid(data) if self.is_logistic else data.copy()

    def loss_gradient(self, out: np.ndarray, label: np.ndarray, head: Array) -> np.ndarray:
        return (out - label.reshape(out.shape)) * (self.grad_scale / out[0].size)


@dataclass(frozen=True)
class _Softmax(_OutputLayer):
    """The cross-entropy of a softmax, for labels that are classes or probabilities."""

    grad_scale: float
    ignore_label: float
    multi_output: bool
    use_ignore: bool
    preserve_shape: bool
    normalization: str
    out_grad: bool
    smooth_alpha: float
    name = "SoftmaxOutput"

    def _by_class(self, shape: Shape) -> Shape:
        """Return `shape` as three axes, of which the middle one runs over the classes."""
        if self.multi_output:
            return shape[0], shape[1], math.prod(shape[2:])
        split = len(shape) - 1 if self.preserve_shape else 1
        return math.prod(shape[:split]), math.prod(shape[split:]), 1

    def fits(self, data: Shape, label: Shape) -> bool:
        if len(data) < 2:
            raise ValueError(f"SoftmaxOutput needs axes for examples and classes, not {data}")
        if not self.multi_output:
            return label in (data, data[:-1])
        first, rest = data[0], data[2:]
        return label in (data, (first, *rest), (first, 1, *rest), (first, math.prod(rest)))

    def run(self, data: np.ndarray, label: np.ndarray) -> Array:
        return rs.softmax(data.reshape(self._by_class(data.shape)), 1).reshape(data.shape)

    def loss_gradient(self, out: np.ndarray, label: np.ndarray, head: Array) -> np.ndarray:
        # MXNet neither ignores, smooths nor normalizes labels that are probabilities.
        errors = out - label if label.shape == out.shape else self._class_errors(out, label)
        errors *= self.grad_scale
        return errors * rs.asarray(head, DENSE) if self.out_grad else errors

    def _class_errors(self, out: np.ndarray, label: np.ndarray) -> np.ndarray:
        """Return the normalized difference of `out` and the distribution that `label` names."""
        rows, classes, positions = shape = self._by_class(out.shape)
        if label.size != rows * positions:
            raise ValueError(
                f"data of shape {out.shape} has one softmax for each example but {label.size} "
                "labels; set preserve_shape or multi_output"
            )
        label = label.reshape(rows, 1, positions)
        is_gold, is_valid = label == np.arange(classes)[:, None], label != self.ignore_label
        if (wrong := is_valid & ~is_gold.any(1, keepdims=True)).any():
            raise ValueError(f"the label {label[wrong][0]} is not one of {classes} classes")
        alpha = 0 if self.multi_output else self.smooth_alpha  # which MXNet does not smooth
        targets = np.array([1 - alpha, alpha / max(classes - 1, 1)], out.dtype)
        errors = out.reshape(shape) - np.where(is_gold, *targets)
        if self.use_ignore:
            errors = np.where(is_valid, errors, 0)
        counts = {"null": positions, "batch": rows * positions, "valid": int(is_valid.sum()) or 1}
        return errors.reshape(out.shape) / counts[self.normalization]


def _predict(layer: _OutputLayer, data: Array, label: Array) -> Array:
    return apply(layer, dense(data), rs.asarray(label, DENSE))


def linear_regression_output(data: Array, label: Array, grad_scale: float = 1.0) -> Array:
    """Return a copy of `data`, whose gradient is that of the squared error."""
    return _predict(_Regression("LinearRegressionOutput", False, float(grad_scale)), data, label)


def logistic_regression_output(data: Array, label: Array, grad_scale: float = 1.0) -> Array:
    """Return the sigmoid of `data`, whose gradient is that of the binary cross-entropy."""
    return _predict(_Regression("LogisticRegressionOutput", True, float(grad_scale)), data, label)


def softmax_output(
    data: Array,
    label: Array,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Array:
    """Return the softmax of `data`, whose gradient is that of the cross-entropy.

    The softmax is along axis 1 with `multi_output`, along the last axis with `preserve_shape`, and
    otherwise over all the values of an example.
    """
    if normalization not in ("null", "batch", "valid"):
        raise ValueError(f"normalization must be 'null', 'batch' or 'valid', not {normalization!r}")
    if not 0 <= smooth_alpha <= 1:
        raise ValueError(f"smooth_alpha must be from 0 to 1, not {smooth_alpha}")
    layer = _Softmax(
        float(grad_scale),
        float(ignore_label),
        as_flag(multi_output, "multi_output"),
        as_flag(use_ignore, "use_ignore"),
        as_flag(preserve_shape, "preserve_shape"),
        normalization,
        as_flag(out_grad, "out_grad"),
        float(smooth_alpha),
    )
    return _predict(layer, data, label)


OUTPUT_LAYERS = {
    "LinearRegressionOutput": linear_regression_output,
    "LogisticRegressionOutput": logistic_regression_output,
    "SoftmaxOutput": softmax_output,
}


def label_shape(name: str, data: Shape, options: Mapping[str, Any]) -> Shape:
    """Return the shape that MXNet infers for the label of the output layer `name`."""
    if name != "SoftmaxOutput":
        return data[:1] if data[1:] == (1,) else data
    return (data[0], math.prod(data[2:])) if options.get("multi_output") else data[:-1]
