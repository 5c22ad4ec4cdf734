"""Lets a SciPy matrix stand on the left of an operator whose right operand is one of our arrays.

SciPy calls `np.asarray` on the right operand, and hands the operation over only if that gives one
opaque object. Any other caller of `np.asarray` must get an error, since NumPy would compute wrong
results with such an object. No protocol tells the two apart, so the calling frames are read.
"""

from types import FrameType

import numpy as np

SCIPY_ADVICE = "With a SciPy matrix `a`, write `a @ x`, or convert it by rs.asarray(a)"

_ELEMENTWISE = {f"__{name}__" for name in ("mul", "truediv", "eq", "ne", "lt", "le", "gt", "ge")}


def opaque_for_scipy(caller: FrameType) -> np.ndarray | None:
    """Return what makes SciPy's operator hand over, or None if `caller` is no such operator."""
    names: set[str] = set()
    frame: FrameType | None = caller
    while frame and frame.f_globals.get("__name__", "").startswith("scipy.sparse._"):
        names.add(frame.f_code.co_name)
        frame = frame.f_back
    # For SciPy's older matrix classes `*` is the matrix product, which ours must not stand in for.
    operators = {"__matmul__"} if "_matmul_dispatch" in names else _ELEMENTWISE
    hands_over = names & operators and "NotImplemented" in caller.f_code.co_names
    return np.empty((), object) if hands_over else None
