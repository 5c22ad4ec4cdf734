"""Wraps a kernel as a Python built-in function that takes NumPy arrays in place of pointers.

Finding each array's address in Python, and passing it through ctypes, takes longer than a small
kernel runs. The wrapper is one native function, written against CPython's stable ABI.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from rowsparse.backends.cpu import native
from rowsparse.backends.cpu.memory import DATA_FIELD

MOST_WORDS = 64  # the most 64-bit words that the arguments of one call may be converted to

_ARGUMENTS = 16  # words passed to every kernel; in C's calling convention it ignores the surplus
_METH_FASTCALL = 0x80
# The byte offsets of the type pointer in any Python object, and of the flags in a NumPy array.
_TYPE_FIELD, _FLAGS_FIELD = DATA_FIELD - 8, DATA_FIELD + 48
_API = (
    *("PyLong_AsLongLong", "PyLong_FromLongLong", "PyTuple_GetItem", "PyErr_Occurred"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyFloat_AsDouble"),
)
# The wrapper's `self` is an array of these addresses, so that its cached code holds none.
_CONTEXT = ("kernel", "takes_block", "ndarray", "tuple", "list", "float", *_API)


def _load(*names: str) -> str:
    """Return the instructions that read these entries of `%context` into registers so named."""
    return "\n".join(
        f"%{name}.at = getelementptr ptr, ptr %context, i64 {_CONTEXT.index(name)}\n"
        f"%{name} = load ptr, ptr %{name}.at"
        for name in names
    )


_LOAD_WORDS = "\n".join(
    f"%w{k}.at = getelementptr i64, ptr %words, i64 {k}\n%w{k} = load volatile i64, ptr %w{k}.at"
    for k in range(_ARGUMENTS)
)
_SOURCE = f"""
; Appends the words for one argument, and returns where the next one goes.
define ptr @append(ptr %context, ptr %x, ptr %word, ptr %contiguous) nounwind {{
  {_load("ndarray", "tuple", "list", "float")}
  {_load("PyTuple_GetItem", "PyLong_AsLongLong", "PyFloat_AsDouble")}
  %next = getelementptr i64, ptr %word, i64 1
  %type.at = getelementptr i8, ptr %x, i64 {_TYPE_FIELD}
  %type = load ptr, ptr %type.at
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %array, label %no_array
array:
  %data.at = getelementptr i8, ptr %x, i64 {DATA_FIELD}
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %word
  %flags.at = getelementptr i8, ptr %x, i64 {_FLAGS_FIELD}
  %flags = load i32, ptr %flags.at
  %before = load i32, ptr %contiguous
  %after = and i32 %before, %flags
  store i32 %after, ptr %contiguous
  ret ptr %next
no_array:
  %is_pair = icmp eq ptr %type, %tuple
  br i1 %is_pair, label %pair, label %no_pair
pair:
  %first = call ptr %PyTuple_GetItem(ptr %x, i64 0)
  %second = call ptr %PyTuple_GetItem(ptr %x, i64 1)
  %middle = call ptr @append(ptr %context, ptr %first, ptr %word, ptr %contiguous)
  %end = call ptr @append(ptr %context, ptr %second, ptr %middle, ptr %contiguous)
  ret ptr %end
no_pair:
  %is_list = icmp eq ptr %type, %list
  br i1 %is_list, label %skip, label %no_list
no_list:
  %is_float = icmp eq ptr %type, %float
  br i1 %is_float, label %real, label %number
real:
  %bits = call double %PyFloat_AsDouble(ptr %x)
  store double %bits, ptr %word
  ret ptr %next
skip:
  store i64 0, ptr %word
  ret ptr %next
number:
  %value = call i64 %PyLong_AsLongLong(ptr %x)
  store i64 %value, ptr %word
  ret ptr %next
}}

define ptr @wrapper(ptr %self, ptr %arguments, i64 %count) nounwind {{
entry:
  %words = alloca [{MOST_WORDS} x i64], align 64
  %contiguous = alloca i32
  store i32 1, ptr %contiguous
  %context.at = getelementptr i8, ptr %self, i64 {DATA_FIELD}
  %context = load ptr, ptr %context.at
  {_load("kernel", "takes_block", "PyErr_Occurred", "PyLong_FromLongLong")}
  {_load("PyEval_SaveThread", "PyEval_RestoreThread")}
  br label %loop
loop:
  %k = phi i64 [0, %entry], [%k.next, %loop]
  %word = phi ptr [%words, %entry], [%word.next, %loop]
  %x.at = getelementptr ptr, ptr %arguments, i64 %k
  %x = load ptr, ptr %x.at
  %word.next = call ptr @append(ptr %context, ptr %x, ptr %word, ptr %contiguous)
  %k.next = add i64 %k, 1
  %more = icmp slt i64 %k.next, %count
  br i1 %more, label %loop, label %converted
converted:
  %error = call ptr %PyErr_Occurred()
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %raise, label %choose
raise:
  ret ptr null
choose:
  %is_block = icmp ne ptr %takes_block, null
  br i1 %is_block, label %check, label %function
check:
  %flag = load i32, ptr %contiguous
  %can_run = icmp ne i32 %flag, 0
  br i1 %can_run, label %block, label %done
block:
  %thread = call ptr %PyEval_SaveThread()
  call void %kernel(ptr %words)
  call void %PyEval_RestoreThread(ptr %thread)
  br label %done
function:
  {_LOAD_WORDS}
  %state = call ptr %PyEval_SaveThread()
  %answer = call i64 %kernel({", ".join(f"i64 %w{k}" for k in range(_ARGUMENTS))})
  call void %PyEval_RestoreThread(ptr %state)
  br label %done
done:
  %result = phi i64 [0, %check], [1, %block], [%answer, %function]
  %object = call ptr %PyLong_FromLongLong(i64 %result)
  ret ptr %object
}}
"""


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition() -> _MethodDefinition:
    wrapper = native.function_address(_SOURCE, lambda: (_SOURCE, "wrapper"))
    definition = _MethodDefinition(b"kernel", wrapper, _METH_FASTCALL, None)
    # The functions point to it until the interpreter's very end, so it must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


def wrap(kernel: int, takes_block: bool) -> Callable[..., int]:
    """Return a function that turns its arguments into words, and calls the kernel at an address.

    An integer is one word, an array is its address, a pair is its two items, and a list is 0.

    Args:
        kernel: The address of a function that takes up to 16 words, and returns one.
        takes_block: Whether it instead takes a pointer to all the words. A float is then one word
            too. The result is 1, or 0 if the kernel was not called because an array is not
            contiguous.
    """
    api = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]
    types = id(np.ndarray), id(tuple), id(list), id(float) if takes_block else 0
    context = np.array([kernel, takes_block, *types, *api], np.uint64)
    signature = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    return signature(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(_definition()), context, None
    )
