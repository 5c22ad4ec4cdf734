"""Times MXNet 1.9.1 on one workload at a time, for `run.py --mxnet`.

MXNet needs NumPy 1.23.5, so this runs in an interpreter of its own. It reads a workload's name
from each line of its input, and answers with the seconds that one call takes, or with nothing.
"""

import sys

import mxnet as mx
import numpy as np
from harness import seconds
from inputs import HEIGHT, STORED, WIDTH, bert_shapes, skewed_ids, uniform_rows, values

nd, SHAPE = mx.nd, (HEIGHT, WIDTH)


def sparse(ids, width=WIDTH):
    return nd.sparse.row_sparse_array((values(len(ids), width), ids), (HEIGHT, width))


def touched():
    return sparse(np.unique(skewed_ids(100_000)))


def square_sum(axis, rows=STORED):
    x = sparse(uniform_rows(rows))
    return lambda: nd._internal._square_sum(x, axis=axis, keepdims=axis == 1)


def square_sum_gradient():
    x = sparse(uniform_rows(STORED))
    x.attach_grad(stype="row_sparse")
    with mx.autograd.record():
        out = nd._internal._square_sum(x, axis=1, keepdims=True)
    head = out.copy()
    return lambda: out.backward(head, retain_graph=True)


def scatter(operator, *args, **options):
    x = sparse(uniform_rows(STORED))
    return lambda: operator(x, *args, **options)


def multi_sum_sq(shapes):
    arrays = [nd.array(values(*shape)) for shape in shapes]
    return lambda: nd.multi_sum_sq(*arrays, num_arrays=len(arrays))


def add_n():
    arrays = [touched() for _ in range(8)]
    return lambda: nd.sparse.add_n(*arrays)


def update(operator, states):
    g, (weight, *state) = touched(), [nd.ones(SHAPE) for _ in range(1 + states)]
    return lambda: operator(weight, g, *state, lr=0.01, out=weight)


WORKLOADS = {
    "`square_sum`, axis 1": lambda: square_sum(1),
    "`square_sum`, axis 0": lambda: square_sum(0),
    "`square_sum`, axis 1, 200 rows": lambda: square_sum(1, 200),
    "`square_sum`, axis-1 gradient": square_sum_gradient,
    "`scatter_plus_scalar`": lambda: scatter(nd._internal._scatter_plus_scalar, scalar=1.5),
    "`scatter_elemwise_div` by a table": lambda: scatter(
        nd._internal._scatter_elemwise_div, nd.ones(SHAPE)
    ),
    "`multi_sum_sq`, BERT-base": lambda: multi_sum_sq(bert_shapes()),
    "`multi_sum_sq`, 1,000 x 256": lambda: multi_sum_sq([(256,)] * 1000),
    "`add_n`, 8 x 42,000 rows": add_n,
    "Adam update, 42,000 rows": lambda: update(nd.sparse.adam_update, 2),
    "Adagrad update, 42,000 rows": lambda: update(nd.sparse.adagrad_update, 1),
}

for line in sys.stdin:
    make = WORKLOADS.get(line.strip())
    print(seconds([make()], nd.waitall)[0] if make else "", flush=True)
