"""Tests that one trace serves many sizes, and that a replay gives what eager calls give."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rowsparse as rs
from rowsparse.backends.cpu import threads
from rowsparse.engine import executor, tree
from rowsparse.engine.calls import current_call
from tests.support.interrupts import interrupted

HEIGHT, WIDTH = 50, 8
SIZES = 12, 7, 33, 2, WIDTH, HEIGHT, 6, 140, 1, 0, 12  # some equal another size in the call


def dense(x):
    return x.todense() if hasattr(x, "todense") else x


def assert_same(found, expected):
    found, expected = tree.flatten(found)[0], tree.flatten(expected)[0]
    for x, y in zip(found, expected, strict=True):
        assert (type(x), x.shape, x.dtype) == (type(y), y.shape, y.dtype)
        assert all(type(n) is int for n in x.shape)
        np.testing.assert_allclose(dense(x), dense(y), rtol=1e-9, atol=1e-11)


def counted(f):
    """Return `f` fused, and a list that gains an item at each trace."""
    traces = []
    return rs.fuse(lambda *args: traces.append(0) or f(*args)), traces


@pytest.fixture
def in_python(monkeypatch):
    """Return a list that gains each launch that is not replayed."""
    launches, run = [], executor._Step.run_in_python

    def noted(step, *args):
        launches.append(step.launch.roots[0].op.name)
        run(step, *args)

    monkeypatch.setattr(executor._Step, "run_in_python", noted)
    return launches


def table(rng):
    return rng.standard_normal((HEIGHT, WIDTH))


def bags(rng, n):
    offsets = np.sort(rng.integers(0, n + 1, n // 3 + 3))
    return table(rng), rng.integers(0, HEIGHT, n), offsets - offsets[0]


def pairs(rng, n):
    return table(rng), rng.integers(0, HEIGHT, n), rng.integers(0, HEIGHT, (n, 3))


def examples(rng, n):
    x = rng.standard_normal((n, 1000)) * (rng.random((n, 1000)) < 0.004)
    return rng.standard_normal((1000, WIDTH)), rs.asarray(x, "csr"), rng.standard_normal((n, 1))


def rows(rng, n):
    return rng.standard_normal((n, WIDTH)), rng.standard_normal(WIDTH), float(n) / 7


def pooled(mode):
    return lambda w, ids, offsets: rs.mean(rs.tanh(rs.embedding_bag(w, ids, offsets, mode)))


def skip_gram(w, words, contexts):
    return rs.sum(rs.softplus(rs.sum(w[contexts] * w[words][:, None], axis=2)))


def machine(v, x, y):
    return rs.square_sum(rs.sum(rs.square(x @ v) - rs.square(x) @ rs.square(v), 1, True) - y)


def layer(x, bias, scale):
    return rs.sum(rs.mean(rs.tanh(x * scale + bias), axis=0) * bias)


def with_dense_product(w, words, contexts):
    hidden = rs.tanh(w[words]) @ np.eye(WIDTH, 3)
    return rs.sum(rs.exp(hidden) * rs.sum(w[contexts], axis=2))


REPLAYED = {
    "sums of bags": (pooled("sum"), bags),
    "means of bags": (pooled("mean"), bags),
    "maxima of bags": (pooled("max"), bags),
    "skip-gram": (skip_gram, pairs),
    "factorization machine": (machine, examples),
    "dense layer": (layer, rows),
}


@pytest.mark.parametrize(("loss", "make"), [*REPLAYED.values(), (with_dense_product, pairs)])
def test_fused_equals_eager_at_every_size(rng, loss, make):
    eager = rs.value_and_grad(loss)
    fused, results = rs.fuse(eager), []
    for n in SIZES:
        args = make(rng, n)
        results.append((fused(*args), eager(*args)))
    for found, expected in results:  # No later call has overwritten an earlier result.
        assert_same(found, expected)


@pytest.mark.parametrize("name", REPLAYED)
def test_a_new_size_is_neither_traced_nor_run_in_python(rng, in_python, name):
    loss, make = REPLAYED[name]
    fused, traces = counted(rs.value_and_grad(loss))
    for n in (12, 7, 33, 140, 3, HEIGHT):
        fused(*make(rng, n))
    assert (len(traces), in_python) == (1, [])


def test_only_a_dense_product_runs_in_python(rng, in_python):
    fused, traces = counted(with_dense_product)
    for n in (12, 7, 33):
        fused(*pairs(rng, n))
    assert (len(traces), in_python) == (1, ["matmul"] * 3)


@pytest.mark.both_backends
def test_sizes_vary_on_either_backend(rng):
    fused, traces = counted(rs.grad(pooled("sum")))
    for n in (12, 7):
        args = bags(rng, n)
        assert_same(fused(*args), rs.grad(pooled("sum"))(*args))
    assert len(traces) == 1


LOOKS = [
    lambda x: x / x.shape[0],
    lambda x: x / len(x),
    lambda x: x * x.size,
    lambda x: x if x.shape[0] > 8 else -x,
    lambda x: x if x.shape == (7, WIDTH) else -x,
    lambda x: x if x.shape in {(7, WIDTH)} else -x,
    lambda x: x if x.shape[0] in {7, 33} else -x,
    lambda x: x if isinstance(x.shape[0], int) else -x,
    lambda x: x + np.ones(x.shape) * np.prod(x.shape),
    lambda x: x * sum(x.shape + (1,)) * sum((1,) + x.shape[:1]),  # noqa: RUF005
    lambda x: x * len(f"{x.shape}{np.shape(x)}"),
    lambda x: x.reshape((x.shape[0] * 2, -1)),
    lambda x: x.reshape((-1, 4)) * 2,
    lambda x: x[1:] - x[:-1],
    lambda x: rs.sum(x.reshape((-1, 1)).reshape((1, -1)) * 2, 0),
    lambda x: x[-1] + x[::2],
    lambda x: rs.concatenate([x, x * x]),
    lambda x: x @ x.T,
    lambda x: rs.fuse(lambda y: y * (y.shape[0] in {7}))(x),
    lambda x: rs.grad(lambda y: rs.sum(y * y) / y.shape[0] * (y.shape[0] in {7}))(x),
    lambda x: rs.grad(lambda y, z: rs.sum(z))(x, x),
]


@pytest.mark.parametrize("f", LOOKS)
def test_a_function_may_look_at_a_size(rng, f):
    fused = rs.fuse(f)
    for n in (12, 7, 33, WIDTH, 1):
        x = rng.standard_normal((n, WIDTH))
        assert_same(fused(x), f(x))


def test_a_look_at_the_width_leaves_the_batch_size_free(rng):
    fused, traces = counted(lambda x: x / x.shape[1] / x.shape[-1] * x.ndim)
    for n in (5, 6, 7):
        assert_same(fused(x := rng.random((n, 4))), x / 8)
    assert len(traces) == 1


def test_sizes_that_were_equal_by_chance_may_differ_later():
    fused = rs.fuse(lambda x, y: rs.mean(x) - rs.mean(y))
    for m, n in ((4, 4), (4, 6), (5, 5), (1, 3)):
        assert fused(np.arange(float(m)), np.arange(float(n))) == (m - n) / 2


def test_sizes_that_do_not_fit_are_refused_after_some_that_did():
    fused = rs.fuse(lambda x, y: x + y[1:])
    fused(np.ones(4), np.ones(5))
    with pytest.raises(ValueError, match=r"\(4,\) and \(5,\)"):
        fused(np.ones(4), np.ones(6))


def test_a_replay_checks_ids_and_offsets(rng):
    fused, (w, ids, offsets) = rs.fuse(rs.grad(pooled("sum"))), bags(rng, 12)
    good = fused(w, ids, offsets)
    for bad in (-1, HEIGHT, 2**62):
        with pytest.raises(IndexError, match=str(bad)):
            fused(w, np.append(ids, bad), offsets)
    for bad in ([1, 2, 3], [0, 5, 4], [0, 2, 13]):
        with pytest.raises(ValueError, match="offsets"):
            fused(w, ids, np.array(bad))
    assert_same(fused(w, ids, offsets), good)


def test_operands_that_a_replay_refuses_are_taken_by_python(rng):
    eager, (w, words, contexts) = rs.grad(skip_gram), pairs(rng, 12)
    fused = rs.fuse(eager)
    for args in (
        (w, words, contexts),
        (np.asfortranarray(w), words, contexts),
        (w, words[::2], contexts[::2]),
        (w, words - HEIGHT, contexts),
        (w, words.astype("int32"), contexts.astype("uint8")),
    ):
        assert_same(fused(*args), eager(*args))


def test_a_replay_tells_shared_patterns_from_others(rng):
    fused = rs.fuse(f := lambda x, y: rs.tanh(x) * 2 + y)
    x, y = (rs.RowSparseArray(rng.random((2, 4)), ids, (9, 4)) for ids in ([1, 2], [2, 5]))
    for args in ((x, x * 2), (x, y), (y, y)):
        assert_same(fused(*args), f(*args))


@pytest.mark.parametrize("has_openmp", [True, False])
def test_threads_share_a_function_and_its_work(rng, monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    eager, batches = rs.grad(skip_gram), [pairs(rng, n) for n in (9000, 40, 40_000, 300) * 2]
    fused = rs.fuse(eager)
    rs.set_num_threads(1)
    alone = [fused(*args) for args in batches]
    rs.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda args: fused(*args), batches))
    for found, expected in zip(shared, alone, strict=True):
        np.testing.assert_array_equal(found.data, expected.data)
    assert_same(shared[0], eager(*batches[0]))


def test_a_replayed_step_follows_its_options_and_state(rng):
    """Strided parameters are updated without a replay, and so are the reference."""
    plain = [table(rng) for _ in range(25)]
    strided = [np.asfortranarray(x) for x in plain]
    optimizers = [rs.optim.Adam(x, lr=0.1) for x in (plain, strided)]
    for step in range(6):
        ids = rng.integers(0, HEIGHT, step)
        sparse = rs.RowSparseArray(rng.random((step, WIDTH)), ids, (HEIGHT, WIDTH))
        gradients = [None if step == 2 else sparse, *[sparse, table(rng)] * 12]
        for optimizer in optimizers:
            optimizer.lr = 0.1 / (1 + step // 2)
            optimizer.step(gradients)
            if step == 3:
                optimizer.load_state_dict(optimizer.state_dict())
    assert_same(plain, strided)
    assert_same(*(optimizer.state_dict() for optimizer in optimizers))
    for other in (copy.deepcopy(optimizers[0]), pickle.loads(pickle.dumps(optimizers[0]))):
        other.step(gradients)
    assert_same(plain, strided)


@pytest.mark.both_backends
@pytest.mark.parametrize(("count", "width"), [(16, 256), (700, 4), (2, 3000)])
def test_sums_of_looked_up_products_stay_at_rounding(rng, count, width):
    def f(w, ids, x):
        return rs.sum(w[ids] * x[:, None], axis=2), rs.sum(w[ids] * x[:, None], axis=1)

    w, x = (rng.random((n, width), "float32") for n in (HEIGHT, 3))
    ids = rng.integers(0, HEIGHT, (3, count))
    products = w[ids].astype("float64") * x[:, None]
    for found, axis in zip(rs.fuse(f)(w, ids, x), (2, 1), strict=True):
        np.testing.assert_allclose(found, products.sum(axis), rtol=3e-7)


@pytest.mark.parametrize("has_openmp", [True, False])
def test_an_interrupted_step_is_taken_whole_or_not_at_all(monkeypatch, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    rs.set_num_threads(2)
    params = [np.zeros((3000, 64), "float32"), np.zeros(3)]
    optimizer = rs.optim.SGD(params, lr=1.0)
    gradients = rs.fuse(lambda xs: [x * 0 - 1 for x in xs])
    optimizer.step(gradients(params))
    for at in itertools.count():
        was_interrupted = interrupted(lambda: optimizer.step(gradients(params)), at)
        assert current_call() is None
        state = optimizer.state_dict()
        assert all((x == state[f"params[{k}].step"]).all() for k, x in enumerate(params))
        if not was_interrupted:
            break
    assert at > 20
