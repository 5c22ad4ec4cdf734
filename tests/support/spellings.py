"""Cases of MXNet's further operators. Run this file with MXNet 1.9.1 to record them again.

Each case is an expression of the arrays `x` and `y`. The tests evaluate it with the same `observe`.
"""

import itertools
import json
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).parents[1] / "conformance" / "spellings" / "cases.jsonl"
X = [[0, 0.5, -0.25], [0, 0, 0], [0.75, 0, 0.5]]
Y = [[0.5, 0.5, 0], [0.25, 0, -1.5], [0, 0, 0]]
STYPES = ["default", "row_sparse", "csr"]

FUNCTIONS = "cos tan arcsin arccos arctan sinh cosh arcsinh arctanh cbrt degrees radians"
COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal"
OF_ONE = [
    *(f"F.{name}(x)" for name in FUNCTIONS.split()),
    *(f"F.{name}(x + 2)" for name in ["arccosh", "rsqrt", "log2", "log10", "gamma", "gammaln"]),
    *(f"F.{name}(x * 10)" for name in ["rint", "round", "fix"]),
    *(f"x {sign} {n}" for sign in ["==", "!=", "<", "<=", ">", ">="] for n in (0, 0.5)),
    *(f"F.{name}(x, {n})" for name in ["maximum", "minimum"] for n in (0, 0.5, -0.25)),
    *["F.maximum(0.3, x)", "F.minimum(0.3, x)", "x % 0.5", "x % -0.5", "2 % (x + 1)", "2 ** x"],
    *["F._internal._hypot_scalar(x, scalar=2)", "F._internal._greater_scalar(x, scalar=0.25)"],
    *["F.reshape(x, (-1,))", "x.reshape((0, -1, 1))", "F.reshape(x, shape=(-3,))"],
    *["F.reshape(x, (-4, 1, -1, -2))", "F.reshape(x, (-1, 0, 1), reverse=True)"],
    *["F.transpose(x)", "x.transpose(axes=(0, 1))", "F.broadcast_to(x.reshape((1, 9)), (2, 0))"],
    *["F.slice(x, begin=(1,), end=(3,))", "F.crop(x, begin=(0, 1), end=(2, None))"],
    *["F.slice(x, begin=(None,), end=(None,), step=(-1,))", "F.zeros_like(x)", "F.ones_like(x)"],
    *["F.take(x, F.arange(-1, 5, 2))", "x.take(F.arange(4), axis=0, mode='wrap')"],
    *["F.take(x, F.arange(2, repeat=2), axis=1)", "x.cos()", "x.fix()", "x.softmax(axis=0)"],
    *[
        "F.max(x)",
        "F.min(x, axis=0)",
        "x.max(axis=1, keepdims=True)",
        "x.min(axis=1, exclude=True)",
    ],
    *["F.softmax(x, temperature=2.0)", "F.contrib.getnnz(x)", "F.contrib.getnnz(x, axis=1)"],
    "F.contrib.SparseEmbedding(F.arange(2, repeat=2), x, input_dim=3, output_dim=3)",
]
OF_TWO = [
    *(f"x {sign} y" for sign in ["==", "!=", "<", "<=", ">", ">=", "%"]),
    *(f"F.broadcast_{name}(x, y)" for name in COMPARISONS.split()),
    *(f"F.{name}(x, y)" for name in ["maximum", "minimum", "broadcast_hypot", "broadcast_mod"]),
    *["(x + 1) ** y", "F.broadcast_power(x + 1, y)", "F._internal._hypot(x + 1, y)"],
    *["F.broadcast_maximum(x, F.slice(y, begin=(1,), end=(2,)))", "F.broadcast_minimum(x, y)"],
    *["F.where(x, y, y * 2)", "F.where(F.arange(3), x, y)"],
    *[
        "F.concat(x, y, dim=0)",
        "F.Concat(x, y)",
        "F.FullyConnected(x, y, F.arange(3), num_hidden=3)",
    ],
    "F.FullyConnected(x, y, num_hidden=3, no_bias=True)",
]


def observe(mx, expression, stypes, interface):
    """Return the storage type and values of a case's result, and the gradients of its inputs."""
    arrays = {k: mx.nd.array(v).tostype(s) for k, v, s in zip("xy", (X, Y), stypes)}  # noqa: B905
    grads = {name: mx.nd.zeros((3, 3)) for name in arrays}
    if interface == "nd":
        out = eval(expression, {"F": mx.nd, **arrays})
        return out.stype, np.dtype(out.dtype).name, out.asnumpy().tolist(), []
    symbol = eval(expression, {"F": mx.sym, **{name: mx.sym.var(name) for name in arrays}})
    executor = symbol.bind(mx.cpu(), arrays, grads)
    (out,) = executor.forward(is_train=True)
    values = out.asnumpy()
    executor.backward(mx.nd.array(np.arange(1, out.size + 1).reshape(out.shape)))
    return (
        out.stype,
        values.dtype.name,
        values.tolist(),
        [g.asnumpy().tolist() for g in grads.values()],
    )


if __name__ == "__main__":
    import mxnet

    cases = [(e, [s]) for e in OF_ONE for s in STYPES]
    cases += [(e, list(s)) for e in OF_TWO for s in itertools.product(STYPES, STYPES)]
    with RECORDED.open("w") as file:
        for expression, stypes in cases:
            for interface in ["nd", "sym"][: 1 + (len(set(stypes)) == 1)]:
                try:
                    result = observe(mxnet, expression, stypes, interface)
                except Exception:  # MXNet refuses the case.
                    continue
                print(json.dumps([expression, stypes, interface, *result]), file=file)
