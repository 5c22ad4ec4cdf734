"""Writes one LLVM function as text: control flow, memory access and the primitives, on vectors."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np

from rowsparse.backends.cpu import native
from rowsparse.backends.cpu.memory import CACHE_LINE
from rowsparse.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    UINT32,
    DType,
    is_bfloat16,
)
from rowsparse.program.expr import Expr, in_order
from rowsparse.program.primitives import find_primitive, spelling

Word: TypeAlias = str | int  # an i64 operand: a register's name or a literal

_UINT16: DType = np.dtype(np.uint16)
_UINT8: DType = np.dtype(np.uint8)
_FLUSH_SUBNORMALS = 0x8040  # the bits of the MXCSR register for results and for operands
_BIAS_DIFFERENCE = (127 - 15) << 23  # float32's exponent bias less float16's, shifted into place
_FLOAT_NAMES = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}

# Each primitive's instruction for floats, signed integers and unsigned integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


class Value(NamedTuple):
    """A typed register or constant, which is a scalar if `lanes` is 1 and a vector otherwise."""

    text: str
    dtype: DType
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def type_name(dtype: DType, lanes: int) -> str:
    """Return LLVM's name for `lanes` elements of `dtype`."""
    element = _FLOAT_NAMES.get(dtype) or ("i1" if dtype == BOOL else f"i{8 * dtype.itemsize}")
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _in_memory(dtype: DType) -> DType:
    """Return the type that kernels load and store for `dtype`."""
    if is_bfloat16(dtype) or (dtype == FLOAT16 and not native.converts_float16()):
        return _UINT16
    return _UINT8 if dtype == BOOL else dtype


def _fuses_multiply_add() -> bool:
    """Return whether the processor computes the primitive "fma" with a single rounding."""
    triple, _, features = native.host()
    return "+fma" in features.split(",") or triple.startswith(("aarch64", "arm64"))


def _suffix(x: Value) -> str:
    """Return the suffix that selects an overloaded intrinsic for the type of `x`, as in `v8f32`."""
    element = f"{'f' if x.dtype in FLOATS else 'i'}{8 * x.dtype.itemsize}"
    return element if x.lanes == 1 else f"v{x.lanes}{element}"


def _kind(dtype: DType) -> int:
    """Return 0 for a float, 1 for a signed integer and 2 otherwise, as `_INSTRUCTIONS` does."""
    return 0 if dtype in FLOATS else 1 if dtype.kind == "i" else 2


def constant(number: float, dtype: DType, lanes: int = 1) -> Value:
    """Return `number` as a constant of `dtype`, repeated in every lane."""
    if dtype in FLOATS:
        text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    else:
        text = str(bool(number)).lower() if dtype == BOOL else str(int(number))
    return Value(text if lanes == 1 else f"splat ({type_name(dtype, 1)} {text})", dtype, lanes)


class Assembler:
    """A builder of the function `void kernel(ptr %block)`.

    Numbers of a program are `Value`s. Pointers, counters and conditions are the bare names of their
    registers.
    """

    def __init__(self) -> None:
        self._globals: dict[str, None] = {}
        self._variables: list[str] = []
        self._lines: list[str] = []

    def finish(self) -> str:
        """Return the text of the whole module."""
        head = "define void @kernel(ptr %block) nounwind {"
        return "\n".join([*self._globals, head, *self._variables, *self._lines, "ret void", "}"])

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Append an instruction, and return the name of the register that holds its result."""
        name = f"%v{len(self._lines)}"
        self.do(f"{name} = {instruction}")
        return name

    def declare(self, line: str) -> None:
        """Add a line at the module's level, unless it is there already."""
        self._globals[line] = None

    def intrinsic(self, name: str, returns: str, *args: Value | str) -> str:
        """Declare and call `llvm.<name>`, and return its result's register, or "" if it is void."""
        types = ", ".join(arg.type if isinstance(arg, Value) else arg.split()[0] for arg in args)
        self.declare(f"declare {returns} @llvm.{name}({types})")
        call = f"call {returns} @llvm.{name}({', '.join(map(str, args))})"
        if returns != "void":
            return self.let(call)
        self.do(call)
        return ""

    def variable(self, type: str) -> str:
        """Reserve stack space, and return a pointer to it.

        LLVM keeps it in registers where all its uses are at known offsets.
        """
        name = f"%s{len(self._variables)}"
        self._variables.append(f"{name} = alloca {type}, align 64")
        return name

    def offset(self, pointer: str, count: Word, size: int) -> str:
        """Return `pointer` advanced by `count` items of `size` bytes."""
        return self.let(f"getelementptr [{size} x i8], ptr {pointer}, i64 {count}")

    def smaller(self, a: Word, b: Word) -> str:
        """Return the smaller of two signed words."""
        return self.intrinsic("smin.i64", "i64", f"i64 {a}", f"i64 {b}")

    # Control flow

    @contextmanager
    def forever(self, is_short: bool = False) -> Iterator[str]:
        """Wrap the `with` block in a loop that only `leave_unless` ends, and yield its label.

        A loop that `is_short` is not unrolled, which would add a branch that is hard to predict.
        """
        label = f"loop{len(self._lines)}"
        self.do(f"br label %{label}\n{label}:")
        yield label
        if is_short:
            self.declare('!1 = distinct !{!1, !2}\n!2 = !{!"llvm.loop.unroll.disable"}')
        self.do(f"br label %{label}{', !llvm.loop !1' * is_short}\n{label}.end:")

    def leave_unless(self, label: str, condition: str) -> None:
        """Jump to the end of the loop or branch called `label` if `condition` is false."""
        self.do(f"br i1 {condition}, label %{label}.body, label %{label}.end\n{label}.body:")

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Make the `with` block's instructions run only if `condition` is true."""
        label = f"if{len(self._lines)}"
        self.leave_unless(label, condition)
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def loop(self, start: Word, stop: Word, step: int = 1, is_short: bool = False) -> Iterator[str]:
        """Wrap the `with` block in a loop over `range(start, stop, step)`; yield the counter."""
        counter = self.variable("i64")
        self.do(f"store i64 {start}, ptr {counter}")
        with self.forever(is_short) as label:
            i = self.let(f"load i64, ptr {counter}")
            self.leave_unless(label, self.let(f"icmp slt i64 {i}, {stop}"))
            yield i
            self.do(f"store i64 {self.let(f'add nsw i64 {i}, {step}')}, ptr {counter}")

    def lower_bound(self, count: str, value_at: Callable[[str], str], wanted: str) -> str:
        """Return the first position below `count` whose value is at least `wanted`, or `count`."""
        bounds = self.variable("i64"), self.variable("i64")
        self.do(f"store i64 0, ptr {bounds[0]}\nstore i64 {count}, ptr {bounds[1]}")
        with self.forever() as label:
            low, high = (self.let(f"load i64, ptr {bound}") for bound in bounds)
            self.leave_unless(label, self.let(f"icmp slt i64 {low}, {high}"))
            middle = self.let(f"lshr i64 {self.let(f'add i64 {low}, {high}')}, 1")
            below = self.let(f"icmp slt i64 {value_at(middle)}, {wanted}")
            after = self.let(f"add i64 {middle}, 1")
            for bound, (yes, no) in zip(bounds, [(after, low), (high, middle)], strict=True):
                new = self.let(f"select i1 {below}, i64 {yes}, i64 {no}")
                self.do(f"store i64 {new}, ptr {bound}")
        return low

    @contextmanager
    def flushing_subnormals(self, wanted: bool) -> Iterator[None]:
        """If `wanted`, take subnormal numbers for zero in the `with` block.

        This is only for x86, where arithmetic on them can be a hundred times slower.
        """
        if not wanted or not native.is_x86():
            yield
            return
        old, new = self.variable("i32"), self.variable("i32")
        self.intrinsic("x86.sse.stmxcsr", "void", f"ptr {old}")
        self.store(new, UINT32, self.apply("or", self.load(old, UINT32, 1), _FLUSH_SUBNORMALS))
        self.intrinsic("x86.sse.ldmxcsr", "void", f"ptr {new}")
        yield
        self.intrinsic("x86.sse.ldmxcsr", "void", f"ptr {old}")

    # Memory

    def load(self, pointer: str, dtype: DType, lanes: int, mask: Value | None = None) -> Value:
        """Read `dtype` from memory as its compute type. Lanes outside `mask` are not touched."""
        x = constant(0, _in_memory(dtype), lanes)
        if mask is None:
            text = self.let(f"load {x.type}, ptr {pointer}, align 1")
        else:
            name = f"masked.load.{_suffix(x)}.p0"
            text = self.intrinsic(name, x.type, f"ptr {pointer}", "i32 1", mask, x)
        return self.widen(x._replace(text=text), dtype)

    def gather(self, pointer: str, dtype: DType, ids: Value, mask: Value | None) -> Value:
        """Read the elements `ids` of an array as `load` does, one into each lane."""
        x, mask = constant(0, _in_memory(dtype), ids.lanes), mask or constant(1, BOOL, ids.lanes)
        places = self.let(f"getelementptr [{dtype.itemsize} x i8], ptr {pointer}, {ids}")
        name, kind = f"@llvm.masked.gather.{_suffix(x)}.v{x.lanes}p0", f"<{x.lanes} x ptr>"
        self.declare(f"declare {x.type} {name}({kind}, i32, {mask.type}, {x.type})")
        text = self.let(f"call {x.type} {name}({kind} {places}, i32 1, {mask}, {x})")
        return self.widen(x._replace(text=text), dtype)

    def widen(self, x: Value, dtype: DType) -> Value:
        """Convert `x` from the form that `dtype` has in memory to its compute type."""
        if is_bfloat16(dtype):
            return self.view(self.apply("shl", self.cast(x, UINT32), 16), FLOAT32)
        if dtype == FLOAT16:
            return self.cast(x, FLOAT32) if x.dtype == FLOAT16 else self._from_float16_bits(x)
        return self.cast(x, dtype)

    def narrow(self, x: Value, dtype: DType) -> Value:
        """Convert `x` from its compute type to the form that `dtype` has in memory."""
        if is_bfloat16(dtype):  # round to nearest even, and keep NaN from becoming infinity
            bits = self.view(x, UINT32)
            odd = self.apply("and", self.apply("shr", bits, 16), 1)
            rounded = self.apply("add", self.apply("add", bits, 0x7FFF), odd)
            kept = self.apply("where", self.apply("eq", x, x), rounded, 0x7FC00000)
            x = self.apply("shr", kept, 16)
        elif dtype == FLOAT16 and not native.converts_float16():
            x = self._to_float16_bits(x)
        return self.cast(x, _in_memory(dtype))

    # The next two methods convert float16 with integer arithmetic. On a processor that has no
    # instructions for that, LLVM would otherwise call a library that may not be loaded.

    def _from_float16_bits(self, x: Value) -> Value:
        """Return the float32 value of the float16 whose bits are the integer `x`."""
        apply, bits = self.apply, self.cast(x, UINT32)
        size, sign = apply("and", bits, 0x7FFF), apply("shl", apply("and", bits, 0x8000), 16)
        subnormal = self.view(apply("mul", self.cast(size, FLOAT32), 2.0**-24), UINT32)
        normal = apply("add", apply("shl", size, 13), _BIAS_DIFFERENCE)
        finite = apply("where", apply("lt", size, 0x0400), subnormal, normal)
        size = apply("where", apply("lt", size, 0x7C00), finite, apply("or", normal, 0x7F800000))
        return self.view(apply("or", size, sign), FLOAT32)

    def _to_float16_bits(self, x: Value) -> Value:
        """Round the float32 `x` to the nearest float16, ties to even, and return its bits."""
        apply, size = self.apply, self.apply("abs", x)
        bits = self.view(size, UINT32)
        rounded = apply("add", apply("add", bits, 0x0FFF), apply("and", apply("shr", bits, 13), 1))
        normal = apply("shr", apply("sub", rounded, _BIAS_DIFFERENCE), 13)
        # Just above 0.5, float32 has the spacing of subnormal float16, so this addition rounds.
        subnormal = apply("and", self.view(apply("add", size, 0.5), UINT32), 0x07FF)
        bits = apply("where", apply("lt", size, 2.0**-14), subnormal, normal)
        bits = apply("where", apply("lt", size, 2.0**16), bits, 0x7C00)
        sign = apply("and", apply("shr", self.view(x, UINT32), 16), 0x8000)
        return apply("or", apply("where", apply("eq", x, x), bits, 0x7E00), sign)

    def store(self, pointer: str, dtype: DType, x: Value, mask: Value | None = None) -> None:
        """Write `x` to memory as `dtype`. Lanes outside `mask` are not touched."""
        x = self.narrow(x, dtype)
        if mask is None:
            self.do(f"store {x}, ptr {pointer}, align 1")
        else:
            name = f"masked.store.{_suffix(x)}.p0"
            self.intrinsic(name, "void", x, f"ptr {pointer}", "i32 1", mask)

    def stream(self, pointer: str, dtype: DType, x: Value) -> None:
        """Store a whole aligned vector past the cache, which spares reading its line first."""
        self.declare("!0 = !{i32 1}")
        alignment = min(x.lanes * dtype.itemsize, CACHE_LINE)
        self.do(f"store {self.narrow(x, dtype)}, ptr {pointer}, align {alignment}, !nontemporal !0")

    def prefetch(self, pointer: str, level: int, to_write: bool = False) -> None:
        """Fetch a line into that `level` of the cache. Level 2 can await more lines at once.

        With `to_write`, it is also taken from the caches of other cores.
        """
        options = f"i32 {int(to_write)}", f"i32 {4 - level}", "i32 1"
        self.intrinsic("prefetch.p0", "void", f"ptr {pointer}", *options)

    # Values

    def splat(self, x: Value, lanes: int) -> Value:
        """Repeat a scalar in `lanes` lanes. A vector of that length is returned as it is."""
        if x.lanes == lanes:
            return x
        first = self.let(f"insertelement {type_name(x.dtype, lanes)} poison, {x}, i32 0")
        return self.shuffle(Value(first, x.dtype, lanes), [0] * lanes)

    def shuffle(self, x: Value, order: Sequence[int]) -> Value:
        """Return the lanes of `x` that `order` names, as a scalar if there is only one."""
        if len(order) == 1:
            return Value(self.let(f"extractelement {x}, i32 {order[0]}"), x.dtype)
        picks = f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"
        return Value(self.let(f"shufflevector {x}, {x.type} poison, {picks}"), x.dtype, len(order))

    def view(self, x: Value, dtype: DType) -> Value:
        """Reinterpret the bits of `x` as `dtype`."""
        return Value(self.let(f"bitcast {x} to {type_name(dtype, x.lanes)}"), dtype, x.lanes)

    def cast(self, x: Value, dtype: DType) -> Value:
        """Convert `x` by value. A float that is out of an integer type's range saturates."""
        if dtype == x.dtype:
            return x
        if dtype == BOOL:
            return self.apply("ne", x, 0)
        result = x._replace(dtype=dtype)
        source, target = _kind(x.dtype), _kind(dtype)
        grows = dtype.itemsize > x.dtype.itemsize or x.dtype == BOOL
        if source == 0 and target:
            return self._to_integer(x, dtype)
        if target == 0:
            how = ("fpext" if grows else "fptrunc", "sitofp", "uitofp")[source]
        elif result.type == x.type:
            return result
        else:
            how = ("sext" if source == 1 else "zext") if grows else "trunc"
        return result._replace(text=self.let(f"{how} {x} to {result.type}"))

    def _to_integer(self, x: Value, dtype: DType) -> Value:
        """Truncate the float `x`, saturating out of range, and with 0 for NaN.

        The plain instruction is undefined there, and LLVM's saturating one takes a lane at a time.
        """
        apply, limits = self.apply, np.iinfo(dtype)
        wide = dtype if dtype.itemsize >= 4 else INT32
        result = x._replace(dtype=wide)
        result = result._replace(
            text=self.let(f"fpto{'su'[wide.kind == 'u']}i {x} to {result.type}")
        )
        result = apply("where", apply("lt", x, limits.max + 1), result, limits.max)
        result = apply("where", apply("le", x, limits.min), limits.min, result)
        return self.cast(apply("where", apply("eq", x, x), result, 0), dtype)

    def apply(self, op: str, *operands: Value | float) -> Value:
        """Apply the primitive `op`. Python numbers take the type of the last `Value` operand."""
        x = [a for a in operands if isinstance(a, Value)][-1]
        args = [a if isinstance(a, Value) else constant(a, x.dtype, x.lanes) for a in operands]
        kind = _kind(x.dtype)
        if op == "max":  # NaN wins
            a, b = args  # Only one instruction waits for `a`, which is the running maximum.
            larger = self.apply("where", self.apply("lt", a, b), b, a)
            return larger if kind else self.apply("where", self.apply("eq", b, b), larger, b)
        if kind and op == "neg":
            return self.apply("sub", 0, x)
        if kind and op == "abs":
            return self.apply("where", self.apply("lt", x, 0), self.apply("neg", x), x)
        if kind and op == "div":
            args = self._without_traps(*args)
        if op in _INSTRUCTIONS:
            instruction = _INSTRUCTIONS[op][kind]
            text = self.let(f"{instruction} {args[0]}, {args[1].text}")
            return Value(text, BOOL if "cmp" in instruction else x.dtype, x.lanes)
        if op in ("where", "neg"):
            text = self.let(f"{'fneg' if op == 'neg' else 'select'} {', '.join(map(str, args))}")
            return x._replace(text=text)
        if (shortcut := find_primitive(op).shortcut) and _fuses_multiply_add():
            return self._by_shortcut(op, shortcut, args)
        return self._by_intrinsic(op, args)

    def _by_intrinsic(self, op: str, args: Sequence[Value]) -> Value:
        x = args[0]
        return x._replace(
            text=self.intrinsic(f"{spelling(op, 'llvm')}.{_suffix(x)}", x.type, *args)
        )

    def _by_shortcut(
        self, op: str, shortcut: Callable[..., tuple[Expr, Expr]], args: Sequence[Value]
    ) -> Value:
        """Apply a primitive's shortcut, and its intrinsic to each lane for which that fails."""
        _, dtype, lanes = args[0]
        values = {Expr("argument", dtype): x for x in args}
        roots = shortcut(*values)
        for x in in_order(roots):
            if x.op == "const":
                values[x] = constant(x.attr, x.dtype, lanes)
            elif x.op in ("cast", "view"):
                values[x] = getattr(self, x.op)(values[x.args[0]], x.dtype)
            elif x.args:
                values[x] = self.apply(x.op, *(values[a] for a in x.args))
        quick, holds = (values[x] for x in roots)
        result, flags, *places = (self.variable(quick.type) for _ in range(2 + len(args)))
        self.store(result, dtype, quick)
        fails = self.let(f"icmp ne i{lanes} {self.let(f'bitcast {holds} to i{lanes}')}, -1")
        with self.when(self.intrinsic("expect.i1", "i1", f"i1 {fails}", "i1 false")):
            mended = self.variable(quick.type)  # apart from `result`, which stays in registers
            for place, value in zip([mended, *places], [quick, *args], strict=True):
                self.store(place, dtype, value)
            self.store(flags, BOOL, holds)
            with self.loop(0, lanes, is_short=True) as lane:
                held = self.load(self.offset(flags, lane, 1), BOOL, 1)
                with self.when(self.apply("eq", held, 0).text):
                    out, *ins = (self.offset(p, lane, dtype.itemsize) for p in (mended, *places))
                    exact = self._by_intrinsic(op, [self.load(p, dtype, 1) for p in ins])
                    self.store(out, dtype, exact)
            self.store(result, dtype, self.load(mended, dtype, lanes))
        return self.load(result, dtype, lanes)

    def _without_traps(self, x: Value, y: Value) -> list[Value]:
        """Return operands with which the integer division `x / y` cannot trap.

        The instruction kills the process on `x / 0`, and on the smallest `x` divided by -1.
        """
        unsafe = self.apply("eq", y, 0)
        if x.dtype.kind == "i":
            flips = self.apply("eq", y, -1)
            x = self.apply("where", flips, self.apply("neg", x), x)
            unsafe = self.apply("or", unsafe, flips)
        return [x, self.apply("where", unsafe, 1, y)]
