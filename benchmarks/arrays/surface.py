"""Lists the public names, and finds those that no case uses."""

import ast
from collections.abc import Iterable, Iterator

import numpy as np

import rowsparse as rs
from arrays.case import Case
from arrays.operands import CLASSES

_REASONS = {
    "only describes an array": "ArrayType shape ndim size dtype stype device nbytes",
    "is a setting": "get_num_threads set_num_threads use_backend StorageFallbackWarning",
    "returns text": "explain __repr__",
    "only refuses": "__array__ __bool__ __torch_function__",
    "is how an array is kept, and not for users to call": "__hash__ __getattr__ source",
    "hands its parts to the constructor, which has cases": "__reduce__ __new__",
    "maps files, which the section `serving` times": "load_tables",
    "searches dense tables, which the section `retrieval` times": "top_k",
    "keeps the result of the plain operator, which has cases": (
        "__iadd__ __isub__ __imul__ __itruediv__ __ipow__ __imatmul__ __iand__ __ior__"
    ),
    "is the same function as its unreflected form": "__rand__ __ror__",
}
UNTIMED = {name: reason for reason, names in _REASONS.items() for name in names.split()}

_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def public_names() -> set[str]:
    names = {f"rs.{name}" for name in rs.__all__}
    for kind in (rs.CSRArray, rs.RowSparseArray):
        for base in kind.__mro__[:-1]:
            for name, member in vars(base).items():
                special = name.startswith("__") and callable(getattr(kind, name))
                if (special and member is not None) or not name.startswith("_"):
                    names.add(f"{kind.__name__}.{name}")
    return names


def _members_used(node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Yield the operands of an expression, each with the member of it that Python looks up."""
    match node:
        case ast.Attribute(value, name):
            yield value, name
        case ast.Subscript(value):
            yield value, "__getitem__"
        case ast.UnaryOp(op, value) | ast.Compare(value, [op]) if type(op) in _OPERATORS:
            yield value, f"__{_OPERATORS[type(op)]}__"
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            yield left, f"__{_OPERATORS[type(op)]}__"
            if getattr(left, "id", None) not in CLASSES:
                yield right, f"__r{_OPERATORS[type(op)]}__"
        case ast.Call(ast.Name("abs" | "len" as name), [value]):
            yield value, f"__{name}__"
        case ast.Call(ast.Attribute(ast.Name("np"), name), [value, *_]):
            is_ufunc = isinstance(getattr(np, name), np.ufunc)
            yield value, "__array_ufunc__" if is_ufunc else "__array_function__"


def names_used(code: str) -> set[str]:
    owners, names = {"rs": "rs", **CLASSES}, set()
    for node in ast.walk(ast.parse(code)):
        for value, member in _members_used(node):
            if isinstance(value, ast.Name) and value.id in owners:
                names.add(f"{owners[value.id]}.{member}")
    return names | {f"{kind}.__init__" for kind in CLASSES.values() if f"rs.{kind}" in names}


def uncovered(cases: Iterable[Case]) -> list[str]:
    """Return the public names that no case uses, and that have no reason to go without one."""
    used = {name for case in cases for name in names_used(case.ours)}
    return sorted(name for name in public_names() - used if name.split(".")[1] not in UNTIMED)
