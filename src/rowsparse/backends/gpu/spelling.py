"""Spells a row program's types, constants and primitives in Triton."""

import numpy as np

from rowsparse.dtypes import BOOL, FLOAT16, FLOAT32, FLOATS, DType, is_bfloat16
from rowsparse.program.primitives import spelling

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="},
}
_ROUNDED_TO_NEAREST = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}  # float32's own are approximate


def type_name(dtype: DType) -> str:
    """Return the name of `dtype` in Triton."""
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


def in_memory(dtype: DType) -> str:
    """Return the name of the type that kernels load and store for `dtype`.

    Triton's interpreter rounds bfloat16 wrongly, so kernels handle its bits.
    """
    return "tl.int16" if is_bfloat16(dtype) else "tl.int8" if dtype == BOOL else type_name(dtype)


def widen(x: str, dtype: DType) -> str:
    """Spell the conversion of `x` from the form that `dtype` has in memory to its compute type."""
    if is_bfloat16(dtype):
        return f"from_bfloat16({x})"
    return f"({x} != 0)" if dtype == BOOL else f"{x}.to(tl.float32)" if dtype == FLOAT16 else x


def narrow(x: str, dtype: DType) -> str:
    """Spell the conversion of `x` from its compute type to the form that `dtype` has in memory."""
    return f"to_bfloat16({x})" if is_bfloat16(dtype) else f"{x}.to({in_memory(dtype)})"


def view(x: str, dtype: DType) -> str:
    """Spell the reinterpretation of the bits of `x` as `dtype`."""
    return f"{x}.to({type_name(dtype)}, bitcast=True)"


def constant(number: float, dtype: DType, shape: str = "(1, 1)") -> str:
    """Spell a constant by its bits, since Triton reads a literal as float32 or a signed integer."""
    if dtype == BOOL:
        return f"(tl.full({shape}, {int(number)}, tl.int32) != 0)"
    bits = np.array(number, dtype).view(f"i{dtype.itemsize}")
    text = f"tl.full({shape}, {bits}, {type_name(bits.dtype)})"
    return text if bits.dtype == dtype else view(text, dtype)


def cast(x: str, source: DType, dtype: DType) -> str:
    """Spell the conversion of `x` by value from `source` to `dtype`."""
    if dtype == BOOL:
        return f"(({x} == 0) == 0)"
    text = f"{x}.to({type_name(dtype)})"
    if source in FLOATS and dtype not in FLOATS:  # saturating, as on the CPU
        limits = np.iinfo(dtype.name)
        for sign, limit in ((">=", limits.max), ("<=", limits.min)):
            text = (
                f"tl.where({x} {sign} {constant(limit, source)}, {constant(limit, dtype)}, {text})"
            )
        return f"tl.where({x} == {x}, {text}, {constant(0, dtype)})"
    return text


def primitive(op: str, dtype: DType, *args: str) -> str:
    """Spell the primitive `op` applied to `args`, with a result of type `dtype`."""
    x, listed = args[0], ", ".join(args)
    if op in _INFIX:
        return f"({x} {_INFIX[op]} {args[1]})"
    if op == "neg":
        return f"({x} * -1)" if dtype in FLOATS else f"({constant(0, dtype)} - {x})"
    if dtype == FLOAT32 and op in ("floor", "ceil"):  # float32's own take subnormals for zero
        return f"tl.{op}({x}.to(tl.float64)).to(tl.float32)"
    if dtype == FLOAT32 and op in _ROUNDED_TO_NEAREST:
        return f"{_ROUNDED_TO_NEAREST[op]}({listed})"
    if op == "div":
        y, one = args[1], constant(1, dtype)
        return f"({x} / {y})" if dtype in FLOATS else f"({x} // tl.where({y} == 0, {one}, {y}))"
    return f"larger({listed})" if op == "max" else f"{spelling(op, 'triton')}({listed})"
