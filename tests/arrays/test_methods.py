"""The arrays' methods and NumPy's functions on them, and SciPy's matrices beside them."""

import operator

import numpy as np
import pytest
import scipy.sparse as sp

import rowsparse as rs
from tests.support.arrays import C, R, dense, random_array
from tests.support.assertions import assert_close, fallbacks

SHAPES = {
    "ravel": lambda x: x.ravel(),
    "np.ravel": np.ravel,
    "squeeze": lambda x: x.squeeze(),
    "np.squeeze": lambda x: np.squeeze(x, axis=-1),
    "np.expand_dims": lambda x: np.expand_dims(x, (1, -1)),
    "np.expand_dims 0": lambda x: np.expand_dims(x, axis=0),
    "transpose": lambda x: x.transpose(),
    "transpose axes": lambda x: x.transpose(1, 0),
}


@pytest.mark.parametrize("storage", [C, R])
@pytest.mark.parametrize("name", SHAPES)
def test_changes_of_shape_are_numpys_also_under_grad_and_fuse(rng, name, storage):
    x, f = random_array(rng, (6, 1), storage), SHAPES[name]
    expected = f(dense(x))
    head = rng.normal(size=expected.shape)
    with fallbacks():
        for given in (x, dense(x)):
            assert_close(f(given), expected)
            assert_close(rs.fuse(f)(given), expected)
            assert_close(rs.grad(lambda x: rs.sum(f(x) * head))(given), head.reshape(6, 1))


def test_bad_axes_are_refused():
    x = rs.zeros((3, 1))
    for bad in (lambda: x.squeeze(0), lambda: x.squeeze(2), lambda: np.expand_dims(x, (1, 1))):
        with pytest.raises(ValueError, match="ax"):
            bad()


@pytest.mark.parametrize("storage", [C, R])
def test_scipys_methods_give_the_dense_results(rng, storage):
    source = random_array(rng, (5, 5), storage)
    for x in (source, source.T):
        full, v = dense(x), rng.normal(size=5)
        assert_close(x.toarray(), full, "dense")
        assert_close(x.multiply(v), full * v, x.stype)
        assert_close(x.dot(v), full @ v)
        assert_close(x.matvec(v), full @ v, "dense")
        assert_close(x.rmatvec(v), v @ full, "dense")
        assert_close(x.diagonal(1), full.diagonal(1))
        assert_close(np.stack(x.nonzero()), np.stack(full.nonzero()))
        for axis in (None, 0, 1):
            assert_close(x.argmax(axis), np.asarray(full.argmax(axis)))
            assert_close(x.argmin(axis), np.asarray(full.argmin(axis)))


def test_the_error_for_a_function_of_numpy_names_it_as_users_write_it():
    x, named = rs.zeros((3, 3)), 0
    for module in (np.linalg, np.fft):
        for name in module.__all__:
            function = getattr(module, name)
            if type(function) is not type(np.sum) or name == "matmul":
                continue
            for args in ([x], [x, x]):
                try:
                    function(*args)
                except TypeError as error:
                    if "has no version" in str(error):
                        assert str(error).startswith(f"np{module.__name__[5:]}.{name} ")
                        named += 1
    assert named > 40
    with pytest.raises(TypeError, match=r"np\.linalg\.norm "):
        np.linalg.norm(x)
    with pytest.raises(TypeError, match=r"np\.lib\.(scimath\.)?sqrt "):  # as NumPy has it
        np.emath.sqrt(x)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array, sp.coo_array, sp.csr_matrix])
def test_a_scipy_matrix_stands_on_the_left_of_a_product(rng, kind):
    full, w = dense(random_array(rng, (4, 4), C)), rng.normal(size=(4, 4))
    a = kind(full)
    gradient = rs.grad(lambda w: rs.square_sum(a @ w))
    for f in (gradient, rs.fuse(gradient)):
        assert_close(f(w), 2 * full.T @ full @ w)
    assert_close(a @ rs.asarray(w, R), full @ w)


@pytest.mark.parametrize("f", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_a_scipy_array_stands_on_the_left_of_arithmetic(rng, f):
    full, w = dense(random_array(rng, (4, 4), C)), rng.uniform(1, 2, (4, 4))
    with fallbacks():
        found = rs.grad(lambda w: rs.square_sum(f(sp.csr_array(full), w)))(w)
    assert_close(found, rs.grad(lambda w: rs.square_sum(f(full, w)))(w))


def test_only_scipys_operators_hand_over():
    a = sp.csr_matrix(np.eye(2))
    for f in (lambda w: a * w, a.multiply, a.maximum, np.asarray):
        # SciPy 1.15 refuses the operand of `maximum` by itself.
        with pytest.raises((TypeError, ValueError), match=r"become a NumPy array|not compatible"):
            rs.grad(lambda w, f=f: rs.sum(f(w)))(np.ones((2, 2)))


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csc_array])
def test_a_scipy_operand_is_read_anew_after_any_change_in_place(kind):
    a, v = kind(np.eye(3000)[:, ::-1][:, :2999]), np.arange(2999.0)
    changes = [
        lambda: None,
        lambda: a.data.__imul__(2),
        lambda: a.indices.__setitem__(5, 0),
        lambda: a.indptr.__setitem__(7, a.indptr[6]),
        lambda: a.resize(a.shape[0] + 1, 2999),
    ]
    for change in changes:
        change()
        assert_close(rs.matmul(a, v), a @ v)
    a.indices[0] = 10**6
    with pytest.raises(IndexError):
        rs.matmul(a, v)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(
    "kind", [sp.csr_array, sp.csc_array, lambda x: rs.asarray(x, C), lambda x: rs.asarray(x, R)]
)
def test_grad_copies_a_small_sparse_constant_that_the_function_overwrites(kind, transpose):
    a = kind(np.ones((2, 2)))

    def loss(w):
        total = rs.sum((a.T if transpose else a) @ w)
        a.data[...] = 0
        return total

    assert_close(rs.grad(loss)(np.ones(2)), np.full(2, 2.0))


def test_arguments_that_mean_something_else_to_numpy_are_refused():
    x = rs.asarray(np.eye(2), "csr")
    for call in (lambda: x.sum(0, np.float64), lambda: x.max(0, np.empty(2))):
        with pytest.raises(TypeError, match="keepdims must be a bool"):
            call()
    with pytest.raises(TypeError, match="axis must be an integer"):
        np.concatenate([x, x], axis=None)


def test_a_converted_matrix_outlives_changes_to_its_source():
    source = pytest.importorskip("scipy.sparse").csr_array(np.diag([1.0, 2.0, 3.0]))
    x = rs.asarray(source)
    source.data[0] = 0
    source.eliminate_zeros()
    assert x.diagonal().tolist() == [1, 2, 3]


def test_a_single_column_of_tensors_can_be_reversed():
    torch = pytest.importorskip("torch")
    x = rs.RowSparseArray(torch.ones(2, 1), [0, 1], (3, 1))
    assert x[:, ::-1].todense().tolist() == [[1], [1], [0]]
