"""Tests how a kernel that is wrapped as a built-in function is given its arguments."""

import ctypes

import numpy as np
import pytest

from rowsparse.backends.cpu import builtin


def wrapped(signature, function, takes_block):
    kernel = signature(function)
    return builtin.wrap(ctypes.cast(kernel, ctypes.c_void_p).value, takes_block), kernel


def test_a_function_gets_a_word_for_each_argument():
    seen, x = [], np.arange(5)[1:]
    signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)
    call, _ = wrapped(signature, lambda *words: seen.append(words) or -(2**40), False)
    assert call(-3, x, ([x], x), True, np.int32(7)) == -(2**40)
    for bad, error in ((0.5, TypeError), (None, TypeError), (2**63, OverflowError)):
        with pytest.raises(error):
            call(1, bad, 2)
    assert seen == [(-3, x.ctypes.data, 0, x.ctypes.data, 1, 7)]


def test_a_block_is_run_only_on_contiguous_arrays():
    seen, x = [], np.arange(6)
    signature = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
    call, _ = wrapped(signature, lambda block: seen.append(block[: builtin.MOST_WORDS]), True)
    numbers = range(builtin.MOST_WORDS - 1)
    assert (call(*numbers, x), call(1, (x[::2], x))) == (1, 0)
    assert seen == [[*numbers, x.ctypes.data]]
