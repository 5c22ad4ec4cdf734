"""Values that change after a function has been traced, or before its gradient is computed."""

import collections
import dataclasses
import functools
import pickle
import sys
import types

import numpy as np
import pytest
import scipy.sparse

import rowsparse as rs

SCALE = 1.0
X = np.array([1.0, 2.0])


def scaled_globally(x):
    return x * SCALE


@dataclasses.dataclass(slots=True, eq=False)
class Slotted:
    scale: float = 1.0

    def __call__(self, x):
        return x * self.doubled / 2

    @property
    def doubled(self):
        return 2 * self.scale


def in_cell(patch):
    scale = 1.0

    def change():
        nonlocal scale
        scale = 2.0

    return lambda x: x * scale, change


def in_global_of_callee(patch):
    return lambda x: scaled_globally(x), lambda: patch.setitem(globals(), "SCALE", 2.0)


def in_attribute(patch):
    config = types.SimpleNamespace(groups=[{"lr": 1.0}])
    return lambda x: x * config.groups[0]["lr"], lambda: config.groups[0].update(lr=2.0)


def in_slot(patch):
    return (f := Slotted()), lambda: setattr(f, "scale", 2.0)


def in_partial(patch):
    scales = [1.0]
    return functools.partial(lambda s, x: x * s[-1], scales), lambda: scales.append(2.0)


def in_array_that_numpy_reads(patch):
    scales = np.ones(2)
    return lambda x: x * scales.mean(), lambda: scales.fill(2)


def in_operand_that_numpy_reads_too(patch):
    scales = np.ones(2)
    return lambda x: x * scales / scales[0] * scales[1], lambda: scales.fill(2)


def in_wrapped_containers(patch):
    class Config:
        def __init__(self):
            self._values = collections.UserDict(scales=collections.deque([1.0]))

        def __getattr__(self, name):
            return self._values[name]

    config = Config()
    return lambda x: x * config.scales[-1], lambda: config.scales.append(2.0)


def in_tensor(patch):
    torch = pytest.importorskip("torch")
    tensors = torch.ones((), device="cpu"), torch.eye(2, device="cpu").to_sparse()
    return lambda x: x * tensors[0].item(), lambda: tensors[0].fill_(2)


def in_option_of_an_optimizer(patch):
    optimizer = rs.optim.SGD([np.ones(1)], lr=1.0)
    return lambda x: x * optimizer.lr, lambda: setattr(optimizer, "lr", 2.0)


def in_attribute_of_a_function(patch):
    def f(x):
        return x * f.scale

    f.scale = 1.0
    return f, lambda: setattr(f, "scale", 2.0)


def in_constructor(patch):
    class Scaler:
        def __init__(self):
            self.factor = SCALE

    return lambda x: x * Scaler().factor, lambda: patch.setitem(globals(), "SCALE", 2.0)


def in_special_method(patch):
    class Scaler:
        def __init__(self):
            self.factor = 1.0

        def __mul__(self, x):
            return x * self.factor

    scaler = Scaler()
    return lambda x: scaler * x, lambda: setattr(scaler, "factor", 2.0)


def in_dispatched_function(patch):
    f = functools.singledispatch(scaled_globally)
    return lambda x: f(x), lambda: patch.setitem(globals(), "SCALE", 2.0)


def in_views_of_dicts(patch):
    options = {"scale": 1.0}
    get = types.MappingProxyType(options).get
    return lambda x: x * get("scale"), lambda: options.update(scale=2.0)


def in_module_that_it_imports(patch):
    module = types.ModuleType("settings_of_a_job")
    module.scale = 1.0
    patch.setitem(sys.modules, module.__name__, module)

    def f(x):
        import settings_of_a_job

        return x * settings_of_a_job.scale

    return f, lambda: setattr(module, "scale", 2.0)


def under_grad(patch):
    f, change = in_cell(patch)
    return rs.grad(lambda x: rs.sum(f(x) * x) / 2), change


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        *(in_cell, in_global_of_callee, in_attribute, in_slot, in_partial),
        *(in_array_that_numpy_reads, in_operand_that_numpy_reads_too, in_wrapped_containers),
        *(in_tensor, under_grad, in_option_of_an_optimizer, in_attribute_of_a_function),
        *(in_constructor, in_special_method, in_dispatched_function, in_views_of_dicts),
        in_module_that_it_imports,
    ],
)
def test_a_fused_function_sees_a_captured_number_change(case, is_argument, monkeypatch):
    f, change = case(monkeypatch)
    fused = functools.partial(rs.fuse(lambda g, x: g(x)), f) if is_argument else rs.fuse(f)
    assert fused(X).tolist() == [1, 2]
    change()
    assert fused(X).tolist() == [2, 4]


def test_a_large_captured_operand_may_change_in_place_without_a_new_trace():
    traces, w = [], np.ones((10_000, 2))
    fused = rs.fuse(lambda x: traces.append(1) or x * w)
    for k in range(3):
        w[:] = k
        assert fused(X)[0].tolist() == [k, 2 * k]
    assert len(traces) == 1


def decayed(g, w):
    return w - SCALE * g


def test_a_row_update_sees_a_captured_number_change_also_after_pickling(monkeypatch):
    update, w = rs.row_update(decayed), np.zeros(2)
    update(X, w)
    copy = pickle.loads(pickle.dumps(update))
    copy(X, np.zeros(2))
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    update(X, w)
    copy(X, w)
    assert w.tolist() == [-5, -10]


USES = {
    "operand": lambda a, x: a @ x,
    "transposed": lambda a, x: a.T @ x,
    "scaled first": lambda a, x: rs.multiply(rs.asarray(a), 2) @ x,
    "reduced": lambda a, x: rs.square_sum(a) * x,
    "norm": lambda a, x: rs.global_norm([a]) * x,
    "norm with an argument": lambda a, x: rs.global_norm([a, x]),
    "from an iterator": lambda a, x: rs.multi_sum_sq(iter([a])) * x,
    "in a fused function": lambda a, x: rs.fuse(rs.square_sum)(a) * x,
    "differentiated": lambda a, x: rs.grad(lambda a: rs.square_sum(a) + rs.sum(a @ x))(a),
}


def dense(x):
    return rs.asarray(x, "dense")


@pytest.mark.filterwarnings("ignore::rowsparse.StorageFallbackWarning")
@pytest.mark.parametrize("size", [6, 200], ids=["small", "large"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "kind", ["dense", "row_sparse", "csr", "csr_array", "csc_array", "coo_array"]
)
def test_a_fused_function_follows_a_captured_array(kind, use, size):
    rng = np.random.default_rng(0)
    values, x = rng.normal(size=(size, size)), rng.normal(size=size)
    values[::3] = 0
    is_scipy = kind.endswith("_array")
    a = getattr(scipy.sparse, kind)(values) if is_scipy else rs.asarray(values, kind)
    f = functools.partial(USES[use], a)
    fused = rs.fuse(f)

    def check():
        for _ in range(10):  # which is enough for an eager call to get a shortcut
            np.testing.assert_allclose(dense(fused(x)), dense(f(x)), atol=1e-9)

    check()
    stored = a if kind == "dense" else a.data
    stored *= 3
    check()
    if is_scipy:
        a.data[::2] = 0
        a.eliminate_zeros()
        check()
        a.data = a.data + 1
    else:
        a *= 0.5
    check()


@pytest.mark.parametrize(
    "use",
    [
        lambda big: rs.top_k(np.ones(3), big, 1)[0],
        lambda big: rs.RowSparseArray(big[:2], [1, 0], (2, 3)),
        lambda big: rs.RowSparseArray(big[:2], [0, 1], (2, 3)),
        lambda big: rs.CSRArray(big[0], [2, 1, 0], [0, 3], (1, 3)),
    ],
)
def test_a_fused_function_follows_a_large_array_through_a_search_or_a_constructor(use):
    big = np.ones((10_000, 3))
    fused = rs.fuse(lambda x: rs.sum(x[0] * use(big)))
    before = fused(X)
    big *= 2
    assert fused(X) == 2 * before != 0


@pytest.mark.parametrize("convert", [rs.asarray, lambda a: a], ids=["ours", "scipy"])
def test_a_large_captured_sparse_operand_is_traced_once(convert):
    traces, a = [], convert(scipy.sparse.csr_array(np.ones((200, 200))))
    fused = rs.fuse(lambda x: traces.append(1) or a @ x + a.T @ x)
    for k in range(3):
        a.data[:] = k
        assert fused(np.ones(200))[0] == 400 * k
    assert len(traces) == 1


@pytest.mark.parametrize("stype", ["dense", "csr"])
def test_a_constant_that_changes_during_a_trace_counts_as_it_was_at_each_use(stype):
    def f(x):
        a, total = rs.asarray(np.eye(2), stype), 0
        for _ in range(3):
            total = total + a @ x
            a *= 2
        return total

    assert rs.fuse(f)(X).tolist() == [7, 14]


FUNCTIONS = {
    "product": lambda a, b, ids: a * b,
    "result": lambda a, b, ids: rs.exp(a) + b,
    "only result": lambda a, b, ids: rs.exp(a),
    "views": lambda a, b, ids: a.T @ b[:, :2],
    "lookup": lambda a, b, ids: rs.embedding(a, ids) ** 2,
    "max": lambda a, b, ids: rs.embedding_bag(a, ids[0], [0, 1], mode="max"),
    "weights": lambda a, b, ids: rs.embedding_bag(a, ids[0], [0, 1], weights=b[:2, 0]),
}


@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_pullback_is_that_of_the_values_at_the_call(name, wrap):
    a, b = np.random.default_rng(0).normal(size=(2, 4, 3))
    ids, f = np.array([[0, 3], [3, 1]]), wrap(FUNCTIONS[name])
    expected = rs.grad(lambda a, b: rs.sum(f(a, b, ids)), (0, 1))(a, b)
    y, pullback = rs.vjp(lambda a, b: f(a, b, ids), a, b)
    for x in (a, b, y):
        x *= -3
    ids[:] = 2
    for found, wanted in zip(pullback(np.ones_like(y)), expected, strict=True):
        np.testing.assert_allclose(rs.asarray(found, "dense"), rs.asarray(wanted, "dense"))


@pytest.mark.parametrize("wrap", [lambda f: f, rs.fuse], ids=["eager", "fused"])
def test_a_function_may_refill_a_buffer_while_it_is_differentiated(wrap):
    buffer, product = np.empty(2), wrap(lambda a, b: rs.sum(a * b))

    def f(a):
        return sum(buffer.fill(v) or product(a, buffer) for v in (1, 2))

    assert rs.grad(f)(X).tolist() == rs.vjp(f, X)[1](1.0)[0].tolist() == [3, 3]


def test_autograd_keeps_the_values_of_a_large_numpy_operand():
    torch = pytest.importorskip("torch")
    data, w = np.ones((50, 40)), torch.ones(40, dtype=torch.float64, requires_grad=True)
    out = rs.matmul(data, w)
    data[:] = 7
    out.sum().backward()
    assert w.grad.tolist() == [50] * 40
