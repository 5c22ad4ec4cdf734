"""Tests the arithmetic of sizes that vary, and the assumptions that their uses leave."""

import itertools
import operator

import numpy as np

from rowsparse.sizes import Assumptions, Size, Variable, at_values, length_of_slice

ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max
COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


def test_a_result_holds_wherever_its_assumptions_do(rng):
    def compute(steps, a, b):
        values = [a, b, 1, 2, 6]
        for op, i, j in steps:
            x, y = values[i], values[j]
            values.append(x if op in (operator.floordiv, operator.mod) and not y else op(x, y))
        return values[-1]

    reused, choices = 0, [*ARITHMETIC * 2, *COMPARISONS, lambda x, y: int(x) + y]
    for _ in range(150):
        steps = [(rng.choice(choices), *rng.integers(0, 5 + k, 2)) for k in range(5)]
        variables = [Variable(int(n), 2) for n in rng.integers(2, 8, 2)]
        with Assumptions({x: x.example for x in variables}) as assumptions:
            result = compute(steps, *map(Size.of, variables))
        for sizes in itertools.product(range(2, 8), repeat=2):
            if assumptions.hold_for(values := dict(zip(variables, sizes, strict=True))):
                assert at_values(result, values) == compute(steps, *sizes)
                reused += 1
    assert reused > 2000


def test_the_length_of_a_slice():
    for *bounds, step in itertools.product(*[(None, -9, -2, 0, 1, 4)] * 2, (None, -2, -1, 3)):
        n, key = Variable(6, 2), slice(*bounds, step)
        with Assumptions({n: 6}) as assumptions:
            length = length_of_slice(Size.of(n), key)
        for k in (k for k in range(2, 12) if assumptions.hold_for({n: k})):
            assert at_values(length, {n: k}) == len(range(k)[key])


def test_numpy_sees_an_integer():
    n = Size.of(variable := Variable(5, 2))
    with Assumptions({variable: 5}) as assumptions:
        made = np.ones(1, "float32") * n, np.array([n, 1]), np.full(1, n), np.ones(1, bool) * n
    assert [(x.dtype.name, x[0]) for x in made] == [("float32", 5), *[("int64", 5)] * 3]
    assert assumptions.fixed() == {variable: 5}


def test_equal_polynomials_are_equal_without_an_assumption():
    n = Size.of(variable := Variable(5, 2))
    with Assumptions({variable: 5}) as assumptions:
        assert {n * 6 * 100 // 600, n + 1 - 1} == {n}
        assert n != 1
        assert n * n > 3
    assert not assumptions.facts
