"""From an optimizer's options to its state and its rule's scalars, for NumPy and PyTorch alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from rowsparse.arrays.types import Array, Shape
from rowsparse.dtypes import HALVES
from rowsparse.ops.constants import constant_number
from rowsparse.optim import rules
from rowsparse.transforms.update import Pending, RowUpdate

Options: TypeAlias = Mapping[str, Any]

FLAGS = ("nesterov", "maximize", "amsgrad", "lazy", "decoupled_weight_decay")
_AMOUNTS = (
    *("lr", "lr_decay", "momentum", "dampening", "weight_decay", "eps"),
    *("initial_accumulator_value", "l1", "l2", "beta"),
)

OPTION_NAMES = {*FLAGS, *_AMOUNTS, "betas"}
update_for = cache(RowUpdate)


class Method:
    """One kind of optimizer. It holds nothing: options and state belong to the caller."""

    def checked(self, options: Options) -> dict[str, Any]:
        """The options as Python numbers. Raises if one is out of range."""
        result = dict(options)
        for name in _AMOUNTS:
            if name in result:
                value = result[name] = float(constant_number(result[name], name))
                if not 0 <= value < math.inf:
                    raise ValueError(f"{name} must be finite and not negative, but is {value}")
        for name in FLAGS:
            if result.get(name, False) not in (False, True):
                raise TypeError(f"{name} must be True or False, not {result[name]!r}")
        if type(seed := constant_number(result["seed"], "seed")) is not int:
            raise TypeError(f"seed must be an integer, not {seed!r}")
        if not 0 <= seed < 2**63:
            raise ValueError(f"seed must be from 0 to 2**63 - 1, not {seed}")
        result["seed"] = seed
        return result

    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        """The tables that go with a parameter, under PyTorch's names, in the rule's order."""
        raise NotImplementedError

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The rule and its scalars at `step`, which counts from 1."""
        raise NotImplementedError

    def prepare(
        self, options: Options, step: int, number: int, gradient: Any, tables: Sequence[Array]
    ) -> Pending:
        """The checked update of parameter `number`, which is the first of `tables`."""
        rule, scalars = self.rule(options, step)
        seed = rounding_seed(options["seed"], step, number) if tables[0].dtype in HALVES else None
        return update_for(rule, widen=True)._prepare(gradient, tables, scalars, seed)


def rounding_seed(*parts: int) -> int:
    """32 bits that change unpredictably with any of `parts`."""
    x = 0
    for part in parts:
        for _ in range(2):
            x = (x + part + 1) * 0x9E3779B97F4A7C15 % 2**64
            x ^= x >> 29
    return x >> 32


def _descent(options: Options, l2: bool = True) -> dict[str, Any]:
    decay = options.get("weight_decay") if l2 else None
    return {"maximize": bool(options["maximize"]), "l2": decay or None}


class SGD(Method):
    def checked(self, options: Options) -> dict[str, Any]:
        result = super().checked(options)
        if result["nesterov"] and (not result["momentum"] or result["dampening"]):
            raise ValueError("nesterov=True needs a momentum, and a dampening of zero")
        return result

    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        return {"momentum_buffer": shape} if options["momentum"] else {}

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        scalars = {"lr": options["lr"], **_descent(options)}
        if not options["momentum"]:
            return rules.sgd, scalars
        return rules.momentum_sgd, {
            "momentum": options["momentum"],
            "share": 1.0 if step == 1 else 1 - options["dampening"],
            "nesterov": bool(options["nesterov"]),
            **scalars,
        }


class Adagrad(Method):
    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        return {"sum": shape}

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        lr = options["lr"] / (1 + (step - 1) * options["lr_decay"])
        return rules.adagrad, {"lr": lr, "eps": options["eps"], **_descent(options)}


class RowwiseAdagrad(Adagrad):
    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        return {"sum": shape[:1]}

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rules.rowwise_adagrad, super().rule(options, step)[1]


class Adam(Method):
    """With the option `decoupled_weight_decay`, it is AdamW."""

    def checked(self, options: Options) -> dict[str, Any]:
        result, given = super().checked(options), options["betas"]
        if not hasattr(given, "__len__") or len(given) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {given!r}")
        result["betas"] = betas = tuple(float(constant_number(b, "betas")) for b in given)
        if not all(0 <= b < 1 for b in betas):
            raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
        return result

    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        extra = ["max_exp_avg_sq"] if options.get("amsgrad") else []
        return dict.fromkeys(["exp_avg", "exp_avg_sq", *extra], shape)

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        (b1, b2), lr = options["betas"], options["lr"]
        decay = options["weight_decay"] if options.get("decoupled_weight_decay") else 0
        root = math.sqrt(1 - b2**step)
        return rules.adam, {
            "rate": lr * root / (1 - b1**step),
            "b1": b1,
            "b2": b2,
            "eps": options["eps"] * root,
            "shrink": 1 - lr * decay if decay else None,
            **_descent(options, l2=not decay),
        }


class SparseAdam(Adam):
    """PyTorch's variant, which adds `eps` before the bias correction."""

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        rule, scalars = super().rule(options, step)
        return rule, {**scalars, "eps": options["eps"]}


class Ftrl(Method):
    def checked(self, options: Options) -> dict[str, Any]:
        result = super().checked(options)
        if not result["lr"]:
            raise ValueError("lr must be positive, but is 0.0")
        return result

    def state(self, options: Options, shape: Shape) -> dict[str, Shape]:
        return {"z": shape, "n": shape}

    def rule(self, options: Options, step: int) -> tuple[Callable[..., Any], dict[str, Any]]:
        return rules.ftrl, {name: options[name] for name in ("lr", "l1", "l2", "beta")}
