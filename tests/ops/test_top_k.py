"""`rs.top_k` on arrays, against a full sort of float64 scores."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import rowsparse as rs
from tests.support.top_k import assert_best, best_by_sorting, small_integers


@pytest.mark.parametrize("count", [1, 5, 40, 530])
@pytest.mark.parametrize(("height", "k"), [(0, 2), (3, 0), (3, 7), (2500, 1), (2500, 90)])
def test_ties_go_to_the_smaller_id_and_excluded_ids_are_left_out(count, height, k):
    rng = np.random.default_rng(count + height)
    table, queries = small_integers(rng, height, 19), small_integers(rng, count, 19)
    best = best_by_sorting(queries, table, None, 6)[1]
    for exclude in (None, best, [x[: n % 7] for n, x in enumerate(best)]):
        found = rs.top_k(queries, table, k, exclude=exclude)
        assert_best(found, best_by_sorting(queries, table, None, k, exclude))


LAYOUTS = {
    "Fortran order": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "every other row": lambda x: x[::2],
    "one row repeated": lambda x: np.broadcast_to(x[0], x.shape),
    "float16": lambda x: x.astype(np.float16),
    "float64": lambda x: x.astype(np.float64),
    "long double": lambda x: x.astype(np.longdouble),
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_float_matrix_is_a_table(layout):
    rng = np.random.default_rng(0)
    table, queries = LAYOUTS[layout](small_integers(rng, 15000, 19)), small_integers(rng, 20, 19)
    for some in (queries, queries[:2]):
        assert_best(found := rs.top_k(some, table, 9), best_by_sorting(some, table, None, 9))
        assert found[0].dtype == (np.float64 if table.itemsize >= 8 else np.float32)


@pytest.mark.parametrize("width", [0, 1, 128, 291])
def test_any_width(width):
    rng = np.random.default_rng(width)
    table, queries = small_integers(rng, 4000, width), small_integers(rng, 20, width)
    for some in (queries, queries[:2]):
        assert_best(rs.top_k(some, table, 9), best_by_sorting(some, table, None, 9))


def test_threads_divide_the_rows_or_the_queries():
    rng, before = np.random.default_rng(4), rs.get_num_threads()
    table, queries = small_integers(rng, 9000, 19), small_integers(rng, 200, 19)
    scores, keys = best_by_sorting(queries, table, None, 30)
    try:
        rs.set_num_threads(3)
        for k in (2, 30):
            assert_best(rs.top_k(queries, table, k), (scores[:, :k], keys[:, :k]))
    finally:
        rs.set_num_threads(before)


@pytest.mark.parametrize("scale", [1, 1e-24, 1e17])
def test_rounding_in_blas_threads_and_other_queries_change_nothing(scale):
    rng = np.random.default_rng(1)
    table, queries = rng.normal(size=(9000, 19)), rng.normal(size=(33, 19))
    table[:, 0], table[:, 9], queries[:, 9] = 1e6, -1e6, queries[:, 0]  # float32 sums lose digits
    table[4500:] = table[:4500]
    table, queries = (scale * table).astype(np.float32), (scale * queries).astype(np.float32)
    before, (scores, keys) = rs.get_num_threads(), rs.top_k(queries, table, 10)
    np.testing.assert_array_equal(keys, best_by_sorting(queries, table, None, 10)[1])
    try:
        for n in (1, 3):
            rs.set_num_threads(n)
            assert_best(rs.top_k(queries, table, 10), (scores, keys))
            assert_best(rs.top_k(queries[:8], table, 10), (scores[:8], keys[:8]))
    finally:
        rs.set_num_threads(before)


@pytest.mark.parametrize("count", [4, 40])
def test_scores_of_nan_and_minus_infinity_are_left_out(count):
    rng = np.random.default_rng(2)
    table, queries = small_integers(rng, 3000, 19), small_integers(rng, count, 19)
    table[5, 0], table[2000, 18], table[2999, 3] = np.nan, np.inf, -np.inf
    queries[0, 0], queries[1, 1], queries[2] = np.nan, np.inf, 0
    for k in (4, 3000):
        assert_best(found := rs.top_k(queries, table, k), best_by_sorting(queries, table, None, k))
        assert (found[1][0] == -1).all()


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0)])
def test_results_have_the_leading_shape_of_the_queries(shape):
    exclude = np.full((*shape, 1), 18, np.uint8)
    scores, keys = rs.top_k(np.ones((*shape, 19)), np.tri(19), 2, exclude=exclude)
    assert_best((scores, keys), [np.broadcast_to(x, (*shape, 2)) for x in ([18, 17], [17, 16])])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": -1}, ValueError, "k must be"),
        ({"k": 2.0}, TypeError, "k must be"),
        ({"queries": np.ones((2, 4))}, ValueError, r"\(\.\.\., 3\)"),
        ({"queries": 1.0}, ValueError, "queries must"),
        ({"queries": np.ones((2, 3), complex)}, TypeError, "real numbers"),
        ({"table": np.ones(3)}, ValueError, "matrix"),
        ({"table": np.ones((3, 3), int)}, TypeError, "floats"),
        ({"table": [[1.0] * 3]}, TypeError, "load_tables"),
        ({"exclude": [[1]]}, ValueError, "each of the 2 queries"),
        ({"exclude": [1, 2]}, ValueError, "each of the 2 queries"),
        ({"exclude": np.ones(2, int)}, ValueError, r"\(2, n\)"),
        ({"exclude": np.ones((2, 3), bool)}, TypeError, "in exclude"),
        ({"exclude": [[1], [0.5]]}, TypeError, "in exclude"),
        ({"exclude": {1, 2}}, TypeError, "exclude must"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        rs.top_k(**{"queries": np.ones((2, 3)), "table": np.ones((5, 3)), "k": 1} | change)


def test_memory_is_needed_for_neither_all_scores_nor_a_copy():
    rng, before = np.random.default_rng(3), rs.get_num_threads()
    table, queries = small_integers(rng, 200_000, 19).astype("f2"), small_integers(rng, 64, 19)
    rs.top_k(queries, table[:9000], 5)
    rs.set_num_threads(2)
    tracemalloc.start()
    try:
        rs.top_k(queries, table, 5)
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()
        rs.set_num_threads(before)


def test_pytorch_is_not_imported():
    code = "import sys, numpy as np, rowsparse as rs; rs.top_k(np.ones(19), np.tri(19), 2); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
