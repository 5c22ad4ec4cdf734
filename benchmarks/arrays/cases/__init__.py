"""The cases, by family. A and B are CSR, R and Q row-sparse, and X and Y dense."""

from arrays.case import CASES
from arrays.cases import binary, indexing, products, reductions, storage, transforms, unary

__all__ = [
    "CASES",
    "binary",
    "indexing",
    "products",
    "reductions",
    "storage",
    "transforms",
    "unary",
]
