"""Checks for `tests.support.ranks` that a share is never taken for the whole table."""

import copy
import datetime
import io
import itertools
import warnings
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rowsparse as rs
import rowsparse.torch as rst
from tests.support import surface

rsd = rst.distributed
SHAPE = 8, 3
SOON = datetime.timedelta(seconds=10)

# These describe the share, as its shape does, or are no functions of its values.
ABOUT_THE_SHARE = {
    *("shape", "size", "numel", "nelement", "nbytes", "__len__", "layout", "is_sparse", "stride"),
    *("sparse_dim", "dense_dim", "is_contiguous", "is_set_to", "dim_order", "type", "grad"),
    *("is_shared", "requires_grad", "is_leaf"),
    "sparse_coo_tensor",  # which reads its arguments below every hook, and takes them for no table
}


def refused():
    return pytest.raises(NotImplementedError, match="local_weight")


def sharded(values):
    return rsd.shard(rst.Embedding.from_pretrained(values.clone(), freeze=False))


def whole_of(rows):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, rows.clone())
    return torch.cat(parts)


def _sweep(table, subjects):
    """Make every call on each subject, which resets and returns a share and a reader of it."""
    own, failures, answered = slice(table.local_rows.start, table.local_rows.stop), [], 0
    start = surface.sample(SHAPE)
    for call in surface.calls(SHAPE, 2):
        name = call.name.partition("(")[0].rpartition(".")[2]
        if name in ABOUT_THE_SHARE or call.name == "Tensor.set_(other, x)":  # below every hook
            continue
        expected = call(twin := start.clone())
        for title, subject in subjects.items():
            x, read = subject(start[own])
            try:
                actual = _with_whole_arguments(call, x)
            except NotImplementedError as error:
                problem = None if "local_weight" in str(error) else repr(error)
                problem = problem or surface.difference(read(), start[own])
            except Exception as error:
                problem = repr(error)
            else:
                answered += 1
                actual = actual.clone() if isinstance(actual, torch.Tensor) else actual
                problem = surface.difference(actual, expected)
                problem = problem and surface.difference(actual, _rows_of(expected, own))
                problem = problem or surface.difference(read(), twin.detach()[own])
            if problem:
                failures.append(f"{title}, {call.name}: {problem[:100]}")
    assert not failures, "\n".join([*failures[:40], f"{len(failures)} in all"])
    assert answered > 500 * len(subjects)


def _rows_of(result, rows):
    if isinstance(result, tuple):
        return [_rows_of(x, rows) for x in result]
    return result.to_dense()[rows] if getattr(result, "ndim", 0) == 2 else result


def _with_whole_arguments(call, x):
    """Make a call whose other arguments are those of the whole table, as in the twin's program."""

    class Whole:
        shape, dtype = SHAPE, torch.float32

    def function(*args, **options):
        args = [[x, *y[1:]] if isinstance(y, list) else x if y is Whole else y for y in args]
        return call.function(*args, **{k: x if y is Whole else y for k, y in options.items()})

    return call._replace(function=function)(Whole)


def every_use_of_a_share(_):
    table = sharded(surface.sample(SHAPE))
    weight = table.weight

    def rows(values):
        weight.requires_grad_().data = values.clone()
        return weight, lambda: table.local_weight

    def gradient(values):
        weight.grad = values.clone()
        return weight.grad, lambda: weight.grad.clone()

    def sparse_gradient(values):
        weight.grad = values.to_sparse(1)
        return weight.grad, lambda: weight.grad.clone()

    subjects = {
        "weight": rows,
        "data": lambda values: (rows(values)[0].data, lambda: table.local_weight),
        "dense gradient": gradient,
        "sparse gradient": sparse_gradient,
    }
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        _sweep(table, subjects)


def a_share_stays_guarded(_):
    start, ids = surface.sample(SHAPE), torch.arange(8)
    table = sharded(start)
    assert type(table.local_weight) is torch.Tensor and not hasattr(
        rst.Embedding(2, 2), "local_weight"
    )
    assert table.local_weight.data_ptr() == table.weight.data_ptr()
    optimizer = rst.optim.AdamW(table.parameters())
    for change in (
        lambda: table,
        lambda: (optimizer.step(), table)[1],
        table.eval,
        lambda: copy.deepcopy(table),
        table.double,
        table.float,
        lambda: (table.load_state_dict(table.state_dict(), assign=True), table)[1],
    ):
        module = change()
        module(ids[:2]).sum().backward()
        w = module.weight
        assert w.grad is w.grad and repr(w) and repr(w.data) and repr(w.grad)
        for x in (w, w.data, w.detach().cpu(), w.grad, w.grad.data, w.grad.coalesce(), w.half()):
            for use in (lambda x: x[0], lambda x: x.__setitem__(slice(6), 0), torch.sum):
                with refused():
                    use(x)
    for use in (
        lambda: w.grad.indices(),
        lambda: rs.embedding(w, ids[:1]),
        lambda: rs.asarray(w.grad),
        lambda: nn.Embedding.from_pretrained(w)(ids[:1]),
        lambda: nn.Embedding.from_pretrained(w.data)(ids[:1]),
        lambda: rst.Embedding.from_pretrained(w.data)(ids[:1]),
        lambda: torch.autograd.grad(table(ids).sum(), w)[0][1],
        lambda: torch.compile(lambda x: x @ w.T, backend="eager")(torch.ones(3)),
        lambda: nn.functional.embedding(ids[:1], w),
        lambda: w * torch.ones(SHAPE, requires_grad=True),
    ):
        with refused():
            use()
    table.local_weight *= 0
    assert not table(ids).any()


def hooks_of_a_share(_):
    table, ids, mask = rst.Embedding(*SHAPE), torch.arange(8), (torch.arange(8.0) >= 6)[:, None]
    weight, weight.note = table.weight, "kept"
    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register(print), pytest.raises(ValueError, match="after shard"):
            rsd.shard(table)
        assert table.weight is weight
    assert rsd.shard(table).weight.note == "kept"
    with table.weight.register_hook(lambda g: g * mask):
        table(ids).sum().backward()
    assert torch.equal(whole_of(table.weight.grad.to_dense()), mask.float().expand(SHAPE))
    with table.weight.register_hook(lambda g: g.index_fill(0, ids[:1], 0)), refused():
        table(ids).sum().backward()


def pytorchs_optimizers_on_a_share(_):
    start, ids = surface.sample(SHAPE), torch.tensor([1, 6, 7])
    dense = ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD"]
    cases = [
        (x, {"foreach": y}, True) for x in [*dense, "Adagrad", "Adadelta"] for y in (False, True)
    ]
    cases += [(x, {"fused": True}, True) for x in ("SGD", "Adam", "AdamW", "Adagrad")]
    cases += [("SGD", {"momentum": 0.9}, False), ("SparseAdam", {}, False), ("Adagrad", {}, False)]
    for name, options, is_dense in cases:
        ours = sharded(start)
        twin = nn.Embedding.from_pretrained(start.clone(), False, sparse=name == "SparseAdam")
        for table in (ours, twin):
            optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1, **options)
            for step in range(3):
                optimizer.zero_grad(set_to_none=step != 1)
                table(ids).sin().sum().backward()
                if is_dense:
                    table.weight.grad = table.weight.grad.to_dense()
                    nn.utils.clip_grad_value_(table.parameters(), 0.8)
                optimizer.step()
                optimizer.load_state_dict(optimizer.state_dict())
        assert not surface.difference(whole_of(ours.local_weight), twin.weight), (name, options)


class Scaled(rst.Embedding):
    def reset_parameters(self):
        nn.init.uniform_(self.weight, 3, 4)


class ByRow(rst.Embedding):
    def reset_parameters(self):
        self.weight.data[0] = 1


def replaced_initializer(weight):
    """Call a function of `nn.init` while another stands in for it, as under Transformers."""

    def kaiming_uniform_(tensor, original=nn.init.kaiming_uniform_, **options):
        return original(tensor, **options)

    with mock.patch.object(nn.init, "kaiming_uniform_", kaiming_uniform_):
        nn.init.kaiming_uniform_(weight)


def initializers_of_a_share(_):
    initializers = [
        *(nn.init.normal_, nn.init.xavier_uniform_, nn.init.xavier_normal_, nn.init.trunc_normal_),
        lambda w: nn.init.kaiming_normal_(w, mode="fan_out"),
        replaced_initializer,
        lambda w: w.data.uniform_(-1, 1),
        lambda w: w.data.copy_(torch.randn_like(w)),
    ]
    for height, initialize in itertools.product((8, 40_000), initializers):
        table, twin = rsd.ShardedEmbedding(height, 8), nn.Embedding(height, 8)
        for weight in (table.weight, twin.weight):
            torch.manual_seed(0)
            initialize(weight)
        whole = whole_of(table.local_weight)
        if height == 8:
            torch.testing.assert_close(whole, twin.weight.detach())
        else:
            assert len(whole[:, 0].unique()) > 0.98 * height
            assert (whole.std() / twin.weight.std()).item() == pytest.approx(1, abs=0.02)
    torch.manual_seed(dist.get_rank())
    whole = whole_of(rsd.shard(Scaled(*SHAPE, device="meta")).local_weight)
    assert whole.min() >= 3 and len(whole.unique()) == whole.numel()
    with pytest.raises(ValueError, match="own reset_parameters"):
        rsd.shard(table := ByRow(*SHAPE, device="meta"))
    assert table.weight.is_meta and not hasattr(table, "local_rows")


def _looks_up_rightly(group):
    rows = torch.arange(8.0)[:, None]
    model = nn.Sequential(rst.Embedding.from_pretrained(rows, freeze=False), nn.PReLU())
    model = rsd.DistributedDataParallel(rsd.shard(model, group), process_group=group)
    table, ids = model.module[0], torch.tensor([1, 7])
    assert model(ids).ravel().tolist() == [1, 7]
    repeated = torch.utils.checkpoint.checkpoint(lambda: table(ids).square(), use_reentrant=False)
    repeated.sum().backward()
    expected = [2.0 * k * (k in (1, 7)) for k in table.local_rows]
    assert table.weight.grad.to_dense().ravel().tolist() == expected


def wrappers_on_other_groups(_):
    dist.new_group([0, 2], SOON)
    groups = [dist.new_group([0, 1], SOON)]
    if "sort_ranks" in dist.new_group.__wrapped__.__code__.co_varnames:
        groups += [dist.new_group(x, SOON, sort_ranks=False) for x in ([1, 0], [2, 0, 1])]
    for group in groups:
        if dist.get_rank(group) >= 0:
            _looks_up_rightly(group)
    _looks_up_rightly(dist.new_group(timeout=SOON))  # All ranks can still meet in a new group.


def buffers_beside_tables(_):
    for options in ({}, {"broadcast_buffers": False}):
        models = []
        for kind, wrap in (
            (rst.Embedding, rsd.DistributedDataParallel),
            (nn.Embedding, nn.parallel.DistributedDataParallel),
        ):
            table = kind.from_pretrained(surface.sample(SHAPE), freeze=False)
            model = nn.Sequential(table, nn.BatchNorm1d(3, affine=False))
            model[1].running_mean += dist.get_rank()
            with warnings.catch_warnings(action="ignore"):
                models.append(model := wrap(model, **options))
            for step in range(5):
                with torch.set_grad_enabled(step not in (2, 3)):
                    out = model(torch.arange(3) + dist.get_rank() + step % 2)
                if out.requires_grad:
                    out.sum().backward()
        torch.testing.assert_close(*([*x.buffers()] for x in models))


def ranks_at_different_steps(folder):
    rank, ids = dist.get_rank(), torch.tensor([1])
    extra = [rsd.ShardedEmbedding(9, 2)] if rank else []
    tables = [rsd.ShardedEmbedding(9, 2), rsd.ShardedEmbedding(9, 2)]
    for table in (tables[bool(rank)], tables[not rank], extra[0] if rank else tables[0]):
        with pytest.raises(ValueError, match="different sharded tables"):
            table(ids)
    later = rsd.ShardedEmbedding(9, 2)
    tables[0](ids)
    with pytest.raises(ValueError, match="different sharded tables"):
        [later, rsd.ShardedEmbedding(9, 2)][bool(rank)](ids)
    with pytest.raises(ValueError, match="equally many"):
        [rsd.ShardedEmbedding(9, 2) for _ in range(1 + rank)][-1](ids)
    dense = nn.Sequential(tables[0], nn.Linear(2, 1))
    for model in (tables[1], rsd.DistributedDataParallel(dense)):
        for other in (
            lambda m: rst.save_checkpoint(folder / "saved", m),
            lambda m: rst.load_checkpoint(folder / "saved", m),
            lambda _: rsd.all_reduce(torch.ones(2).to_sparse()),
            lambda _: rst.get_total_norm(tables[0].weight),
        ):
            with pytest.raises(ValueError, match="same calls"), torch.no_grad():
                model(ids) if rank else other(model)
        assert not (folder / "saved").exists() and len(model(ids)) == 1
