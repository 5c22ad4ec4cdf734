"""Cases of MXNet's layers, and models made of them. Run this file with MXNet 1.9.1 to record them.

The tests call the same `observe` and `train` with `rowsparse.mxnet`.
"""

import itertools
import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "conformance" / "layers"


def cases():
    """Yield an expression of `x` and the label `y`, the shape of `x`, the label and the stypes."""
    plain = ["default", "default"]
    of_one = [f"F.Activation(x, act_type='{name}')" for name in ACTIVATIONS]
    of_one += ["F.Flatten(x)", "F.split(x, num_outputs=2)"]
    for expression, stype in itertools.product(of_one, ["default", "row_sparse", "csr"]):
        yield expression, (3, 4), None, [stype]
    for name in ACTIVATIONS:
        yield f"F.Activation(x * 200, '{name}')", (2, 3, 2), None, plain
    for shape in [(3,), (2, 3, 2), (2, 1, 2, 2)]:
        yield "x.flatten()", shape, None, plain
    for call in SPLITS:
        yield call, (2, 4, 3), None, plain
    yield "F.split(x, 3, 0)", (3,), None, plain
    for layer in ["LinearRegressionOutput", "LogisticRegressionOutput"]:
        for shape, label in [((3,), (3,)), ((3, 1), (3,)), ((3, 1), (3, 1)), ((2, 3, 2), (2, 6))]:
            yield f"F.{layer}(x, y, grad_scale=0.5)", shape, shares(label), plain
        for stypes in [plain, ["default", "csr"], ["row_sparse", "default"], ["csr", "row_sparse"]]:
            yield f"F.sparse.{layer}(data=x, label=y)", (3, 4), shares((3, 4)), stypes
    for layout, shape, label in SOFTMAX_LAYOUTS:
        for option in SOFTMAX_OPTIONS:
            options = ", ".join(filter(None, ["x, y", layout, option]))
            yield f"F.SoftmaxOutput({options})", shape, label, plain
    for stypes in [["csr", "default"], ["row_sparse", "row_sparse"]]:
        yield "F.SoftmaxOutput(x, y)", (3, 4), [3, 0, 1], stypes
    for options, label in [("use_ignore=True", [-1] * 3), ("use_ignore=False", [-1, 0, 1])]:
        yield f"F.SoftmaxOutput(x, y, {options}, normalization='valid')", (3, 4), label, plain
    for expression in AFTER_A_LOSS:
        yield expression, (3, 4), [3, 0, 1], plain


def shares(shape):
    return (np.arange(np.prod(shape)).reshape(shape) % 3 / 4).tolist()


ACTIVATIONS = ["relu", "sigmoid", "softrelu", "softsign", "tanh"]
SPLITS = [
    *["F.split(x, 1)", "F.split(x, 4, squeeze_axis=1)", "x.split(3, -1, True)", "x.split(2, 0)"],
    *["F.SliceChannel(x, num_outputs=3, axis=2)", "F.split(x, 4)[1:3]", "F.split(x, 2)[1] * 2"],
    "F.concat(*reversed(list(F.split(x, 4))), dim=2)",
]
SOFTMAX_LAYOUTS = [
    ("", (3, 4), [3, 1, 0]),
    ("", (3, 4), shares((3, 4))),
    ("", (2, 2, 2), shares((2, 2, 2))),
    ("preserve_shape=True", (2, 2, 3), [[2, 1], [1, 0]]),
    ("multi_output=True", (3, 4), [3, 1, 0]),
    ("multi_output=True", (2, 3, 2), [[2, 1], [1, 0]]),
    ("multi_output=True", (2, 2, 1, 2), [[[[0, 1]]], [[[0, 0]]]]),
]
SOFTMAX_OPTIONS = [
    *["", "grad_scale=3, normalization='batch'", "normalization='valid', ignore_label=1"],
    *["use_ignore=True, ignore_label=1, normalization='valid'"],
    *["smooth_alpha=0.2", "smooth_alpha=0.2, use_ignore=True, ignore_label=0"],
]
AFTER_A_LOSS = [
    *["3 * F.SoftmaxOutput(2 * x, y) + x", "F.BlockGrad(F.SoftmaxOutput(x, y)) + x"],
    "F.SoftmaxOutput(x, y).square()",
]


def described(arrays):
    """Return the storage type, the shape and the values of each array."""
    return [[x.stype, list(x.shape), [float(f"{v:.6g}") for v in x.asnumpy().flat]] for x in arrays]


def heads_for(mx, outputs):
    ramps = (np.arange(k, k + y.size).reshape(y.shape) for k, y in enumerate(outputs, 1))
    return [mx.nd.array(ramp) for ramp in ramps]


def observe(mx, expression, shape, label, stypes, interface):
    """Return a case's outputs and its inputs' gradients, and for a symbol the inferred shapes."""
    x = np.round(2 * np.sin(np.arange(np.prod(shape)).reshape(shape)), 1)
    x[1] *= len(x) == 2  # a row of zeros, for the sparse types to leave out
    given = zip("xy", [x] if label is None else [x, label], stypes)  # noqa: B905
    arrays = {name: mx.nd.array(values).tostype(stype) for name, values, stype in given}
    if interface == "nd":
        for array in arrays.values():
            array.attach_grad(stype="default")
        with mx.autograd.record():
            result = eval(expression, {"F": mx.nd, **arrays})
        outputs = result if isinstance(result, list) else [result]
        mx.autograd.backward(outputs, heads_for(mx, outputs))
        return described([*outputs, *(array.grad for array in arrays.values())]), None
    symbol = eval(expression, {"F": mx.sym, **{name: mx.sym.var(name) for name in arrays}})
    grads = {name: mx.nd.zeros(array.shape) for name, array in arrays.items()}
    executor = symbol.bind(mx.cpu(), arrays, grads)
    outputs = executor.forward(is_train=True)
    executor.backward(heads_for(mx, outputs))
    shapes = [[list(s) for s in part] for part in symbol.infer_shape(x=tuple(shape))]
    return described([*outputs, *grads.values()]), shapes


BATCH, FEATURES, STEPS = 16, 30, 12


def factorization_machine(mx):
    x, start = mx.sym.Variable("data", stype="csr"), mx.initializer.Normal(0.1)
    v = mx.sym.Variable("v", shape=(FEATURES, 3), stype="row_sparse", init=start, lr_mult=1)
    w = mx.sym.Variable("w", shape=(FEATURES, 1), stype="row_sparse", init=start, wd_mult=1)
    linear = mx.sym.broadcast_add(mx.sym.dot(x, w), mx.sym.Variable("w0", shape=(1,)))
    diagonal = mx.sym.dot(x.square(), mx.sym._internal._square_sum(data=v, axis=1, keepdims=True))
    terms = mx.sym.Concat(linear, 0.5 * mx.sym.square(data=mx.sym.dot(x, v)), dim=1)
    score = terms.sum(axis=1, keepdims=True) + -0.5 * diagonal
    return mx.sym.LogisticRegressionOutput(data=score, name="out")


def field_vectors(mx, width):
    """Return the embeddings of the first two columns of the variable `fields`, which are ids."""
    ids = mx.sym.slice(data=mx.sym.Variable("fields"), begin=(0, 0), end=(None, 2))
    return [
        mx.sym.sparse.Embedding(
            data=column,
            weight=mx.sym.Variable(f"embed{k}_weight", stype="row_sparse"),
            input_dim=12,
            output_dim=width,
            sparse_grad=True,
        )
        for k, column in enumerate(mx.sym.split(data=ids, num_outputs=2, squeeze_axis=1))
    ]


def wide_and_deep(mx):
    weight = mx.sym.Variable("wide_weight", shape=(FEATURES, 2), stype="row_sparse")
    wide = mx.sym.sparse.dot(mx.sym.Variable("data", stype="csr"), weight)
    wide = mx.sym.broadcast_add(wide, mx.sym.Variable("wide_bias", shape=(2,)))
    deep = mx.sym.concat(mx.sym.Variable("numbers"), *field_vectors(mx, 2), dim=1)
    for k, width in enumerate([5, 3]):
        deep = mx.sym.FullyConnected(data=deep, num_hidden=width, name=f"hidden{k}")
        deep = mx.sym.Activation(data=deep, act_type="relu")
    deep = mx.sym.FullyConnected(data=deep, num_hidden=2, name="top")
    return mx.sym.SoftmaxOutput(wide + deep, name="out")


def matrix_factorization(mx):
    user, item = field_vectors(mx, 3)
    score = mx.sym.Flatten(data=mx.sym.sum(data=user * item, axis=1))
    return mx.sym.LinearRegressionOutput(data=score, name="out")


MODELS = [factorization_machine, wide_and_deep, matrix_factorization]


def train(mx, model):
    """Train with lazy Adam. Return the names, each step's predictions and labels, and the end."""
    random, symbol, batches = np.random.RandomState(0), model(mx), []
    for _ in range(3):
        data = random.rand(BATCH, FEATURES) * (random.rand(BATCH, FEATURES) < 0.1)
        fields, numbers = random.randint(0, 12, (BATCH, 3)), random.randn(BATCH, 2)
        label = (data[:, :15].sum(1) + fields[:, 0] % 2 > 1).astype(float)
        batch = {"data": data, "fields": fields, "numbers": numbers, "out_label": label}
        batches.append(
            {k: mx.nd.array(x) for k, x in batch.items() if k in symbol.list_arguments()}
        )
    names = [name for name in symbol.list_arguments() if name not in batches[0]]
    shapes = {name: x.shape for name, x in batches[0].items() if name != "out_label"}
    executor = symbol.simple_bind(mx.cpu(), dict.fromkeys(names, "write"), **shapes)
    weights, grads = ([d[k] for k in names] for d in (executor.arg_dict, executor.grad_dict))
    states = [[mx.nd.zeros(w.shape, stype=w.stype) for _ in range(2)] for w in weights]
    for w in weights:
        mx.nd.array(0.3 * random.randn(*w.shape)).tostype(w.stype).copyto(w)
    history = []
    for batch in batches * (STEPS // 3):
        for name, x in batch.items():
            x.tostype(executor.arg_dict[name].stype).copyto(executor.arg_dict[name])
        history += described([executor.forward(is_train=True)[0], batch["out_label"]])
        executor.backward()
        for k, w in enumerate(weights):
            options = {"lr": 0.03, "wd": 1e-3, "rescale_grad": 1 / BATCH}
            mx.nd.adam_update(w, grads[k], *states[k], out=w, **options)
    return symbol.list_arguments() + symbol.list_outputs(), history, described(weights + grads)


if __name__ == "__main__":
    import mxnet

    with (FOLDER / "cases.jsonl").open("w") as file:
        for case, interface in itertools.product(cases(), ["nd", "sym"]):
            line = [[*case, interface], *observe(mxnet, *case, interface)]
            print(json.dumps(line, separators=",:"), file=file)
    for model in MODELS:
        text = json.dumps(train(mxnet, model), separators=",:")
        (FOLDER / f"{model.__name__}.json").write_text(text + "\n")
