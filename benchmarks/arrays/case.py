"""A case is an expression of ours, with the peers' expressions for the same result.

Expressions name the operands of `operands.py` and the functions of `by_hand.py`. Whatever comes
before an expression's last semicolon is run once, and is not timed.
"""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import Any

from arrays import by_hand
from arrays.operands import LAYOUTS, NAMES, ORDERED, SKEWED, Operands

Peer = str | EllipsisType | list[str | EllipsisType] | None  # `...` repeats our expression

SIZES = ["small", "large"]  # for a case whose kin covers the other layouts
KINDS = [*SIZES, "small tensors", "large tensors"]
PLAIN = [name for name, layout in LAYOUTS.items() if not layout.tensors]
FITS_DENSE = ["small", "medium", "narrow", "small tensors"]  # where `m` x `n` values fit in memory
LARGE = ["large"]
DENSE_R = "spread(Rd, Ri, h)"


def operands_in(code: str) -> set[str]:
    return {x.id for x in ast.walk(ast.parse(code)) if isinstance(x, ast.Name)} & NAMES


def prepared(code: str, library: str, operands: Operands) -> Callable[[], Any]:
    """Run the code's preparation, and return a function that evaluates its expression."""
    scope = vars(by_hand) | {name: operands.get(name, library) for name in operands_in(code)}
    preparation, _, expression = code.rpartition("; ")
    exec(preparation, scope)
    return eval(f"lambda: ({expression})", scope)


@dataclass
class Case:
    name: str
    ours: str
    peers: list[tuple[str, str]]  # each one's library and code
    on: Collection[str]
    on_tensors: str | None  # our code where the operands are tensors
    headline: Collection[str] = ()  # the layouts that the summary shows apart

    @cached_property
    def layouts(self) -> list[str]:
        """The layouts in `on`, without those that would repeat another for these operands."""
        used = operands_in(self.ours)
        return [
            name
            for name, layout in LAYOUTS.items()
            if name in self.on or name in self.headline
            if layout.order == "C" or used & ORDERED
            if not layout.skewed or used & SKEWED
            if not layout.tensors or self.on_tensors
        ]

    def sides(self, tensors: bool) -> list[tuple[str, str]]:
        """Each side's library and code, ours first. Tensors meet only PyTorch, where it can."""
        if not tensors:
            return [("rowsparse", self.ours), *self.peers]
        peers = [peer for peer in self.peers if peer[0] == "PyTorch"]
        return [("rowsparse", self.on_tensors), *(peers or self.peers)]


CASES: list[Case] = []


def _listed(ours: str, **peers: Peer) -> list[tuple[str, str]]:
    return [
        (library, ours if code is ... else code)
        for library, codes in peers.items()
        for code in (codes if isinstance(codes, list) else [codes])
        if code
    ]


def case(
    ours: str,
    scipy: Peer = None,
    numpy: Peer = None,
    torch: Peer = None,
    *,
    on: Collection[str] = tuple(LAYOUTS),
    grad: str = "",
    own: Peer = None,
    name: str = "",
    headline: Collection[str] = (),
) -> None:
    """Add a case, and its gradient for each operand in `grad`. `own` is a peer in rowsparse."""
    peers = _listed(ours, SciPy=scipy, NumPy=numpy, PyTorch=torch, rowsparse=own)
    CASES.append(Case(name or ours, ours, peers, on, ours, headline))
    for operand in grad.split():
        gradient(ours, operand, torch=torch, on=on)


def gradient(
    ours: str,
    operand: str,
    scipy: Peer = None,
    numpy: Peer = None,
    torch: Peer = None,
    *,
    on: Collection[str] = tuple(LAYOUTS),
    headline: Collection[str] = (),
    torch_by_hand: Peer = None,
) -> None:
    """Add the gradient of `sum(ours ** 2)`, with the forward pass.

    `scipy` and `numpy` compute it by hand. `torch` is the forward pass, which autograd follows back
    to `operand`, or to its values if it is sparse. On tensors, autograd follows ours too.
    """
    leaf = {"A": "Ad", "R": "Rd"}.get(operand, operand)

    def followed(code: str) -> str:
        return f"{leaf} = {leaf}.detach().requires_grad_(); autograd({code}, {leaf})"

    peers = _listed(ours, SciPy=scipy, NumPy=numpy, PyTorch=torch_by_hand)
    peers += [(library, followed(code)) for library, code in _listed(ours, PyTorch=torch)]
    code = f"f = rs.grad(lambda {operand}: rs.square_sum({ours})); f({operand})"
    on_tensors = followed(ours) if leaf == operand else None
    CASES.append(Case(f"d/d{operand} {ours}", code, peers, on, on_tensors, headline))
