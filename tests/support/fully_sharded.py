"""The checks of models under `fully_shard` that each rank runs, beside one process's training."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rowsparse.torch as rst
from rowsparse.torch.ranks.collectives import rank_and_size
from tests.support.jobs import alone

TWO_STEPS = r"distributed\.shard.*ignored_params"
CLOSE = {"rtol": 1e-9, "atol": 1e-9}
OPTIMIZERS = {
    "AdamW": {"lr": 0.02},
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "RowwiseAdam": {"lr": 0.02},
    "Lamb": {"lr": 0.02},
}


def fully_shard(module, mesh=None, **options):
    """Call PyTorch's function, whose default mesh would be on a GPU if there is one."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if mesh is None else mesh
    return fsdp.fully_shard(module, mesh=mesh, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.gate = rst.Embedding(23, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, x, ids):
        return x + self.mix(x * self.table(ids).to(x.dtype)).tanh() * self.gate(x)


class LanguageModel(nn.Module):
    """Has a tied table, one inside a block, a dynamic one, and uneven and empty shards."""

    def __init__(self):
        super().__init__()
        self.words, self.block, self.head = rst.Embedding(23, 6), Block(), nn.Linear(6, 23)
        self.pairs, self.head.weight = rst.DynamicEmbedding(6, std=0.5), self.words.weight

    def forward(self, ids):
        x = self.words(ids)
        return self.head(self.block(x + self.pairs(ids * 23 + ids.roll(1, 1)).to(x.dtype), ids)) * 1


def start(wrapped, kind="AdamW", dtype=torch.float64, seed=0, **options):
    torch.manual_seed(seed)
    with alone():
        model = LanguageModel().to(dtype)
    if wrapped:
        rst.distributed.shard(model)
        tables = {model.block.table.weight, model.pairs.weight}
        for module in (model.block, model):
            fully_shard(module, ignored_params=tables, **options)
    if kind != "Muon":
        return model, [getattr(rst.optim, kind)(model.parameters(), **OPTIMIZERS[kind])]
    rest = [p for p in model.parameters() if p is not model.block.mix.weight]
    return model, [torch.optim.Muon([model.block.mix.weight]), rst.optim.RowwiseAdam(rest, 0.02)]


def train(model, optimizers, steps):
    """Take steps of two clipped micro-batches, and return the gradients' norms."""
    wrapped, norms = hasattr(model, "unshard"), []
    rank, size = rank_and_size() if wrapped else (0, 1)
    for step in steps:
        batches = torch.randint(23, (2, 6, 3), generator=torch.Generator().manual_seed(step))
        for k, ids in enumerate(batches[:, rank::size]):
            if wrapped:
                model.set_requires_gradient_sync(bool(k or step % 2))
            nn.functional.cross_entropy(model(ids).mT, ids.flip(1)).backward()
        order = (2, 1, torch.inf)[step % 3]
        total = rst.get_total_norm([p.grad for p in model.parameters()], order)
        norms.append(rst.clip_grad_norm_(model.parameters(), 0.5, order))
        assert_close(total, norms[-1])
        rst.clip_grad_value_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step % 3))
    return torch.stack(norms)


@torch.no_grad()
def answers(model):
    result = model.eval()(torch.cartesian_prod(*[torch.arange(23)] * 2))
    model.train()
    return result


def unbroken(steps, *args):
    with alone():
        norms = train(*(run := start(False, *args)), range(steps))
        return norms, answers(run[0])


def fsdp_equals_one_process(folder):
    for kind in ["RowwiseAdam", "Lamb"] if dist.get_world_size() == 3 else ["AdamW"]:
        norms = train(*(run := start(True, kind)), range(4))
        assert_close((norms, answers(run[0])), unbroken(4, kind), **CLOSE)
    run[0](torch.tensor([[1]])).sum().backward()
    with pytest.raises(NotImplementedError, match="clip_grad_norm_"):
        nn.utils.clip_grad_norm_(run[0].parameters(), 1.0)
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    run = start(True, "SGD", torch.float32, mp_policy=policy)
    run[0].block.register_forward_hook(lambda _, __, x: x.bfloat16())
    norms, expected = unbroken(4, "SGD", torch.float32)
    assert_close(train(*run, range(4)), norms, rtol=0.03, atol=0)
    assert (answers(run[0]) - expected).norm() < 0.02 * expected.norm()


class ScaledEmbedding(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Recomputed(nn.Sequential):
    def forward(self, ids):
        return checkpoint(super().forward, ids, use_reentrant=False).sin()


def fsdp_equals_pytorch(folder):
    """A subclass that is large enough to defer steps is looked up again in the backward pass."""
    torch.manual_seed(0)
    theirs = Recomputed(ScaledEmbedding(70_001, 6), nn.Linear(6, 1)).double()
    ours = rst.convert(copy.deepcopy(theirs))
    fully_shard(ours, ignored_params={rst.distributed.shard(ours[0]).weight})
    batches = torch.randint(50, (5, 6)) * 1400
    for model, library, clip, (rank, size) in (
        (ours, rst.optim, rst.clip_grad_norm_, rank_and_size()),
        (theirs, torch.optim, nn.utils.clip_grad_norm_, (0, 1)),
    ):
        optimizer = library.AdamW(model.parameters(), 0.02)
        for ids in batches[:, rank::size]:
            optimizer.zero_grad()
            model(ids).mean().backward()
            clip(model.parameters(), 0.1)
            optimizer.step()
    assert_close(ours(batches), theirs(batches), rtol=1e-6, atol=1e-6)
    rst.publish(ours, folder)
    served = rst.serve(rst.convert(copy.deepcopy(theirs).float()), folder)
    assert_close(served(batches), theirs(batches).float())


def by_columns(p):
    return Shard(1) if p.ndim == 2 else None


def fsdp_in_other_layouts(folder):
    size = dist.get_world_size()
    hybrid = init_device_mesh("cpu", (size, 1), mesh_dim_names=("copies", "shards"))
    for options in ({"mesh": hybrid}, {"shard_placement_fn": by_columns}):
        train(*(run := start(True, "Lamb", **options)), range(2))
        rst.save_checkpoint(folder, *run)
        rst.load_checkpoint(folder, *(run := start(True, "Lamb", seed=1, **options)))
        train(*run, range(2, 4))
        assert_close(answers(run[0]), unbroken(4, "Lamb")[1], **CLOSE)
    with pytest.raises(ValueError, match="dimension 0"):
        train(*start(True, "RowwiseAdam", shard_placement_fn=by_columns), [0])
    mesh, values = init_device_mesh("cpu", (size,)), torch.arange(8.0).view(4, 2)
    for dtype in (torch.float32, torch.bfloat16):  # as under tensor parallelism
        ours = nn.Parameter(distribute_tensor(values.to(dtype, copy=True), mesh, [Replicate()]))
        ours.grad = DTensor.from_local(torch.ones(4, 2, dtype=dtype), mesh, [Partial()])
        rst.optim.SGD([ours], lr=1).step()
        assert_close(ours.full_tensor().float(), values - size)
        assert_close(rst.clip_grad_norm_(ours, 1.0).item(), size * 8**0.5)


def fsdp_state_dicts(folder):
    """The state goes through PyTorch's own functions, and comes whole from one process."""
    train(*(run := start(True, "RowwiseAdam")), range(2))
    weight = run[0].block.mix.weight
    state = run[1][0].state[weight]
    assert (state["exp_avg"].shape, state["exp_avg_sq"].shape) == ((6, 6), (6,))
    assert state["exp_avg"].placements == weight.placements
    with pytest.raises(TypeError, match="DTensor"):
        rst.save_checkpoint(folder, *run, extra=state)
    run[1][0].param_groups[0]["betas"] = 0.0, 0.9
    train(*run, [2])
    assert "exp_avg" not in state

    def build(wrapped):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(2, 5)) if wrapped else nn.Linear(2, 5)
        return model, rst.optim.Adam(model.parameters(), 0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2)).sin().sum().backward()
        optimizer.step()

    whole, first, second = build(False), build(True), build(True)
    step(*whole), step(*first)
    first[1].load_state_dict(whole[1].state_dict())
    weights, state = get_state_dict(*first)
    set_state_dict(*second, model_state_dict=weights, optim_state_dict=state)
    step(*whole), step(*second)
    assert_close(second[0].weight.full_tensor(), whole[0].weight)


def fsdp_saves_first_steps(folder):
    for kind in ("RowwiseAdam", "Muon"):
        train(*(run := start(True, kind)), range(2))
        answers(run[0])  # after which the root's parameters are still gathered
        rst.save_checkpoint(folder / kind, *run)


def fsdp_resumes_and_publishes(folder):
    for kind in ("RowwiseAdam", "Muon"):
        answers((run := start(True, kind, seed=1))[0])
        rst.load_checkpoint(folder / kind, *run)
        train(*run, range(2, 4))
        rst.save_checkpoint(folder / kind, *run)
    expected = answers(run[0]).float()
    rst.publish(run[0], folder / "published")
    served = rst.serve(LanguageModel(), folder / "published")
    assert_close(answers(served), expected, rtol=1e-4, atol=1e-4)


def fsdp_and_tables_that_skip_a_step(folder):
    shard, ids = rst.distributed.shard, torch.tensor([[dist.get_rank()]])

    def model_with(table):
        return nn.Sequential(table, nn.Linear(2, 1))

    for table in (
        shard(rst.Embedding(9, 2)),
        shard(rst.DynamicEmbedding(2)),
        rst.DynamicEmbedding(2),
        rst.Embedding(9, 2, max_norm=1),
        rst.Embedding(9, 2, folder=folder / "rows"),
        rst.EmbeddingCollection([nn.Embedding(9, 2)], stack=True),
    ):
        with pytest.raises(ValueError, match=TWO_STEPS):
            fully_shard(model_with(table))
    with alone():
        tied = LanguageModel()
    with pytest.raises(ValueError, match=f"tied.*{TWO_STEPS}"):
        fully_shard(tied, ignored_params={shard(tied.words).weight, shard(tied.pairs).weight})
    hybrid = init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("copies", "own"))
    model = shard(model_with(rst.Embedding(9, 2)), hybrid.get_group("own"))
    with pytest.raises(RuntimeError, match="drift"):
        rst.optim.SGD(
            fully_shard(model, mesh=hybrid, ignored_params={model[0].weight}).parameters()
        )
    model = model_with(rst.Embedding(9, 2))
    early = rst.optim.SGD(model[0].parameters())
    fully_shard(model, ignored_params={model[0].weight})(ids).sum().backward()
    for call in (early.step, lambda: torch.optim.SGD(model.parameters())):
        with pytest.raises(RuntimeError, match=f"drift.*{TWO_STEPS}"):
            call()
    rst.optim.SGD(model.requires_grad_(False).parameters())
    with pytest.warns(rst.DenseStepWarning, match=TWO_STEPS):
        fully_shard(model_with(rst.Embedding(70_000, 2)))
    with warnings.catch_warnings(action="error"):
        model = fully_shard(model_with(rst.EmbeddingBag.from_pretrained(torch.ones(9, 2), False)))
    model(ids).sum().backward()
    rst.optim.SGD(model[0].parameters(), lr=(size := dist.get_world_size())).step()
    expected = 1 - (torch.arange(9) < size)[:, None] * model[1].weight.full_tensor()
    assert_close(model[0].weight.full_tensor(), expected)
    rst.save_checkpoint(folder / "taken", model)
    rst.load_checkpoint(folder / "taken", new := fully_shard(model_with(rst.EmbeddingBag(9, 2))))
    assert_close(new[0].weight.full_tensor(), expected)
    for call in (shard, lambda x: rst.publish(x, folder / "published")):
        with pytest.raises(ValueError, match=TWO_STEPS):
            call(model)
