"""MXNet's optimizer updates.

Each function here changes its weight and its state in place, and returns the weight. Unless a call
passes the weight as `out`, the function is given a copy of it, so that only the state changes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import rowsparse as rs
from rowsparse.arrays.base import Array
from rowsparse.arrays.types import DENSE
from rowsparse.engine.dispatch import type_of
from rowsparse.engine.tracing import Tracer
from rowsparse.ops.selection import maximum
from rowsparse.optim.algorithms.adam import adam as adam_rule
from rowsparse.optim.algorithms.ftrl import ftrl as ftrl_rule
from rowsparse.optim.algorithms.sgd import sgd as sgd_rule


def _clipped(g: Tracer, limit: float | None) -> Tracer:
    """Return `g` clipped to lie between `-limit` and `limit`, unless `limit` is None."""
    return g if limit is None else -maximum(-maximum(g, -limit), -limit)


@rs.row_update
def _sgd(
    g: Tracer, w: Tracer, *, lr: float, wd: float, scale: float, limit: float | None
) -> Tracer:
    return sgd_rule(_clipped(g * scale, limit), w, lr=lr, maximize=False, l2=wd)


@rs.row_update
def _sgd_mom(
    g: Tracer,
    w: Tracer,
    mom: Tracer,
    *,
    lr: float,
    momentum: float,
    wd: float,
    scale: float,
    limit: float | None,
) -> tuple[Tracer, Tracer]:
    mom = momentum * mom - lr * (_clipped(g * scale, limit) + wd * w)
    return w + mom, mom


@rs.row_update
def _adam(
    g: Tracer,
    w: Tracer,
    m: Tracer,
    v: Tracer,
    *,
    wd: float,
    scale: float,
    limit: float | None,
    **scalars: float,
) -> tuple[Tracer, ...]:
    g = _clipped(g * scale + wd * w, limit)
    return adam_rule(g, w, m, v, shrink=None, maximize=False, l2=None, **scalars)


@rs.row_update
def _ftrl(
    g: Tracer,
    w: Tracer,
    z: Tracer,
    n: Tracer,
    *,
    scale: float,
    limit: float | None,
    **scalars: float,
) -> tuple[Tracer, Tracer, Tracer]:
    return ftrl_rule(_clipped(g * scale, limit), w, z, n, **scalars)


@rs.row_update
def _adagrad(
    g: Tracer,
    w: Tracer,
    history: Tracer,
    *,
    by_row: bool,
    lr: float,
    eps: float,
    wd: float,
    scale: float,
    limit: float | None,
) -> tuple[Tracer, Tracer]:
    g = _clipped(g * scale, limit) + wd * w
    square = rs.mean(g * g, tuple(range(1, g.ndim)), keepdims=True) if by_row else g * g
    new = rs.reshape(history, square.shape) + square
    return w - lr * g / rs.sqrt(new + eps), rs.reshape(new, history.shape)


def _run(
    rule: Callable[..., None],
    g: Array,
    tables: list[Any],
    rescale_grad: float,
    clip_gradient: float,
    lazy_update: bool,
    **scalars: float | None,
) -> Array:
    """Apply `rule` in place to `tables`, which are the weight and its state, and return the weight.

    Each table may be dense or row-sparse. Without `lazy_update` the gradient is made dense, so that
    every row is updated. A `clip_gradient` that is not positive turns clipping off.
    """
    limit = float(clip_gradient) if clip_gradient > 0 else None
    scalars.update(scale=float(rescale_grad), limit=limit)
    if g.shape != tables[0].shape:
        raise ValueError(f"weight has shape {tables[0].shape}, but grad has {g.shape}")
    g = g if lazy_update else rs.asarray(g, DENSE)
    if all(type_of(x).stype == DENSE or len(x.indices) == x.shape[0] for x in tables):
        rule(g, *(x if type_of(x).stype == DENSE else x.data for x in tables), **scalars)
        return tables[0]
    # Some table lacks rows. Update copies of the gradient's rows, and put those back.
    rows = g if isinstance(g, rs.RowSparseArray) else rs.retain(g, np.arange(g.shape[0]))
    parts = [rs.retain(x, rows.indices).data for x in tables]
    rule(rows.data, *parts, **scalars)
    stored = [x.indices for x in (rows, tables[0]) if type_of(x).stype != DENSE]
    for x, part in zip(tables, parts, strict=True):
        if type_of(x).stype == DENSE:
            x[rows.indices] = part
        else:  # as in MXNet, state gets all of the weight's rows
            rs.identity(rs.retain(x, np.concatenate([x.indices, *stored])), out=x)
            x.data[x.indices.searchsorted(rows.indices)] = part
    return tables[0]


def _stored_alike(*tables: Array) -> bool:
    """Return whether the tables share a storage type, which MXNet requires of a lazy update."""
    return len({type_of(x).stype for x in tables}) == 1


def sgd(
    weight: Array,
    grad: Array,
    lr: float,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> Array:
    """Apply `sgd_update`, a step of gradient descent with weight decay."""
    return _run(_sgd, grad, [weight], rescale_grad, clip_gradient, lazy_update, lr=lr, wd=wd)


def sgd_mom(
    weight: Array,
    grad: Array,
    mom: Array,
    lr: float,
    momentum: float = 0.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> Array:
    """Apply `sgd_mom_update`, whose momentum buffer includes the learning rate."""
    scalars = {"lr": lr, "momentum": momentum, "wd": wd}
    lazy = lazy_update and _stored_alike(weight, mom)
    return _run(_sgd_mom, grad, [weight, mom], rescale_grad, clip_gradient, lazy, **scalars)


def adam(
    weight: Array,
    grad: Array,
    mean: Array,
    var: Array,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    lazy_update: bool = True,
) -> Array:
    """Apply `adam_update`, which leaves bias correction to the caller's `lr`."""
    tables, scalars = [weight, mean, var], {"rate": lr, "b1": beta1, "b2": beta2, "eps": epsilon}
    lazy = lazy_update and _stored_alike(*tables)
    return _run(_adam, grad, tables, rescale_grad, clip_gradient, lazy, wd=wd, **scalars)


def ftrl(
    weight: Array,
    grad: Array,
    z: Array,
    n: Array,
    lr: float,
    lamda1: float = 0.01,
    beta: float = 1.0,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> Array:
    """Apply `ftrl_update`, a step of FTRL-Proximal. The spelling `lamda1` is MXNet's."""
    scalars = {"lr": lr, "l1": lamda1, "l2": wd, "beta": beta}
    return _run(_ftrl, grad, [weight, z, n], rescale_grad, clip_gradient, True, **scalars)


def adagrad(
    weight: Array,
    grad: Array,
    history: Array,
    lr: float,
    epsilon: float = 1e-7,
    wd: float = 0.0,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
) -> Array:
    """Apply `sparse.adagrad_update`, which adds `epsilon` inside the square root."""
    scalars = {"by_row": False, "lr": lr, "eps": epsilon, "wd": wd}
    return _run(_adagrad, grad, [weight, history], rescale_grad, clip_gradient, True, **scalars)


def group_adagrad(
    weight: Array,
    grad: Array,
    history: Array,
    lr: float,
    rescale_grad: float = 1.0,
    clip_gradient: float = -1.0,
    epsilon: float = 1e-5,
) -> Array:
    """Apply `contrib.group_adagrad_update`, whose history holds one value for each row."""
    scalars = {"by_row": True, "lr": lr, "eps": epsilon, "wd": 0.0}
    return _run(_adagrad, grad, [weight, history], rescale_grad, clip_gradient, True, **scalars)


# Each update's function and its number of arrays, under MXNet's name for it.
TABLE: dict[str, tuple[Callable[..., Array], int]] = {
    "sgd_update": (sgd, 2),
    "sgd_mom_update": (sgd_mom, 3),
    "adam_update": (adam, 4),
    "ftrl_update": (ftrl, 4),
    "_sparse_adagrad_update": (adagrad, 3),
    "_contrib_group_adagrad_update": (group_adagrad, 3),
}
