"""Records what users can store with a release, and the release's public names.

Run it once for each release, with that release's code installed:

    TRITON_INTERPRET=1 python tests/releases/recording.py tests/releases/VERSION

The files are never written again. The tests beside this script open them with today's code, and
take the remaining steps with the functions defined here.
"""

import contextlib
import copy
import importlib
import inspect
import json
import pickle
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import rowsparse as rs
import rowsparse.mxnet as mx
import rowsparse.torch as rst
from rowsparse.torch.optim import update as stepping

STEPS_BEFORE, STEPS_AFTER = range(5), range(5, 10)
HEIGHT, WIDTH = 24, 3

NUMPY_OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01, "nesterov": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "RowwiseAdagrad": {"maximize": True},
    "Adam": {"amsgrad": True, "weight_decay": 0.01},
    "AdamW": {"betas": (0.8, 0.99), "seed": 7},
    "Ftrl": {"l1": 0.01, "l2": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Lamb": {"weight_decay": 0.1},
    "Lars": {"weight_decay": 0.1},
}
TORCH_OPTIMIZERS = {
    "momentum": ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    "decay": ("SGD", {"weight_decay": 0.1}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1}),
    "RowwiseAdagrad": ("RowwiseAdagrad", {}),
    "Adam": ("Adam", {}),
    "AdamW": ("AdamW", {"weight_decay": 0.1}),
    "lazy": ("Adam", {"amsgrad": True, "lazy": True}),
    "SparseAdam": ("SparseAdam", {}),
    "replay": ("Adam", {"weight_decay": 0.1}),
    "RMSprop": ("RMSprop", {"momentum": 0.5}),
    "Lamb": ("Lamb", {"lazy": True}),
    "Lars": ("Lars", {"lazy": True}),
}
NOT_IN_0_1 = {"replay", "RMSprop", "Lamb", "Lars"}
# The arguments of their classes are the framework's, and change with it.
FOR_FRAMEWORKS = ("rowsparse.torch.lightning", "rowsparse.torch.transformers")
PUBLIC_MODULES = [
    *FOR_FRAMEWORKS,
    *("rowsparse", "rowsparse.optim", "rowsparse.torch", "rowsparse.torch.optim"),
    *("rowsparse.torch.distributed", "rowsparse.mxnet", "rowsparse.mxnet.autograd"),
    *("rowsparse.mxnet.random", "rowsparse.mxnet.test_utils"),
    *(
        f"rowsparse.mxnet.{family}{part}"
        for family in ("nd", "sym")
        for part in ("", ".sparse", ".contrib", "._internal")
    ),
]
# Special methods that come and go with the implementation. A class's own entry covers `__init__`.
HOOKS = ("__init__", "__getattr__", "__getnewargs__", "__getstate__", "__reduce__", "__setstate__")


def numpy_parameters():
    rng = np.random.default_rng(0)
    return {
        "table": rng.normal(size=(HEIGHT, WIDTH)),
        "half": rng.normal(size=(HEIGHT, WIDTH)).astype(ml_dtypes.bfloat16),
        "layers": [rng.normal(size=WIDTH).astype(np.float32), None],
    }


def train_numpy(optimizer, steps):
    for step in steps:
        rng = np.random.default_rng(step)
        table, half = (
            rs.RowSparseArray(
                rng.normal(size=(4, WIDTH)), rng.integers(HEIGHT, size=4), (HEIGHT, WIDTH)
            )
            for _ in range(2)
        )
        optimizer.step({"table": table, "half": half, "layers": [rng.normal(size=WIDTH), None]})


def dense_model():
    """Return a model of PyTorch's own classes, so that its pickle names nothing in this file."""
    torch.manual_seed(0)
    modules = {
        "users": nn.Embedding(HEIGHT, WIDTH, padding_idx=0),
        "goods": nn.EmbeddingBag(HEIGHT, WIDTH, mode="mean"),
        "head": nn.Linear(WIDTH, 1),
    }
    return nn.ModuleDict(modules).double()


def train_torch(model, optimizer, steps):
    for step in steps:
        ids = torch.tensor(np.random.default_rng(step).integers(HEIGHT, size=(2, 3)))
        optimizer.zero_grad()
        hidden = model["users"](ids[:, 0]) * model["goods"](ids[:, 1:])
        (model["head"](hidden) - 1).square().mean().backward()
        optimizer.step()


def other_tables():
    """Return a collection and a dynamic table that evicts keys, and their optimizer."""
    torch.manual_seed(0)
    tables = [nn.Embedding(HEIGHT, WIDTH, padding_idx=0), nn.EmbeddingBag(HEIGHT, WIDTH)]
    modules = {
        "collection": rst.EmbeddingCollection(tables),
        "dynamic": rst.DynamicEmbeddingBag(2 * WIDTH, capacity=6, min_count=2),
    }
    model = nn.ModuleDict(modules).double()
    return model, rst.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train_other_tables(model, optimizer, steps):
    for step in steps:
        ids = torch.tensor(np.random.default_rng(step).integers(12, size=(3, 2)))
        optimizer.zero_grad()
        (model["collection"](ids) + model["dynamic"](ids << 58)).sin().sum().backward()
        optimizer.step()


def tables_with_options():
    """Return modules whose pickles hold the most: ties, limits, and descriptions in graphs."""
    torch.manual_seed(0)
    tables = {
        "a": nn.Embedding(HEIGHT, WIDTH, padding_idx=-1, scale_grad_by_freq=True),
        "b": nn.EmbeddingBag(HEIGHT, 2, mode="sum", sparse=True),
        "c": nn.Embedding(HEIGHT + 1, WIDTH, max_norm=1.0, norm_type=1.0),
        "d": nn.EmbeddingBag(HEIGHT + 2, 2, mode="sum", padding_idx=3),
        "frozen": nn.Embedding(HEIGHT, WIDTH).requires_grad_(False),
        "tied": nn.EmbeddingBag(HEIGHT, 2, mode="max"),
    }
    tables["tied"].weight = tables["b"].weight
    modules = {
        "collection": rst.EmbeddingCollection(copy.deepcopy(tables)),
        "reverted": rst.revert(rst.EmbeddingCollection(tables)),
        "bag": rst.EmbeddingBag(HEIGHT, WIDTH, padding_idx=2),
        "limited": rst.Embedding(HEIGHT, WIDTH, max_norm=1.0),
    }
    traced = ("collection", "bag", "limited")
    return modules | {
        f"traced {name}": torch.fx.symbolic_trace(nn.Sequential(copy.deepcopy(modules[name])))
        for name in traced
    }


def train_alone(module):
    """Take some steps on one of `tables_with_options`, and return its result after them."""
    optimizer = rst.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for step in STEPS_AFTER:
        optimizer.zero_grad()
        out = module(torch.tensor(np.random.default_rng(step).integers(HEIGHT, size=(9, 6))))
        out.sin().sum().backward()
        optimizer.step()
    return out.detach()


class UserTable(nn.Embedding):
    """A user's own subclass, for which `convert` makes a class at run time."""


def sparse_arrays():
    values = np.array([[0, 0, 0], [1, 0, 2], [0, 0, 0], [0, 3, 0]])
    arrays = {
        f"{stype} {np.dtype(dtype).name}": rs.asarray(values.astype(dtype), stype)
        for stype in ("row_sparse", "csr")
        for dtype in (np.float32, ml_dtypes.bfloat16, np.int8)
    }
    return values, {**arrays, "transposed": rs.asarray(values.T.astype(float), "csr").T}


def halve(g, w):
    return w - g / 2


def public_objects():
    """Return every public object by its dotted name, with the public members of classes."""
    found = {}
    for path in PUBLIC_MODULES:
        module = importlib.import_module(path)
        names = vars(module).get("__all__") or [n for n in vars(module) if not n.startswith("__")]
        found |= {f"{path}.{name}": getattr(module, name) for name in names}
    for path, owner in list(found.items()):
        for base in owner.__mro__ if isinstance(owner, type) else ():
            for name in vars(base) if base.__module__.startswith("rowsparse") else ():
                special = name.endswith("__") and inspect.isfunction(vars(base)[name])
                if (special and name not in HOOKS) or not name.startswith("_"):
                    found[f"{path}.{name}"] = getattr(owner, name)
    return found


def arguments_of(x):
    """Return the name, kind and default of each argument, or None if `x` has no signature."""
    if not callable(x) or inspect.isbuiltin(x) or (isinstance(x, type) and issubclass(x, Warning)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(x).parameters.values()
    ]


def picklable_by_name():
    """Return the functions and classes that a user's object can hold, such as `rs.relu`."""
    found = {}
    for path, x in public_objects().items():
        named = inspect.isfunction(x) or isinstance(x, type)
        if named and path.rpartition(".")[0] in PUBLIC_MODULES:
            with contextlib.suppress(AttributeError, pickle.PicklingError):
                pickle.dumps(x)
                found[path] = x
    return found


def record_numpy(folder):
    checkpoint, pickles = {}, {}
    for name, options in NUMPY_OPTIMIZERS.items():
        params = numpy_parameters()
        optimizer = getattr(rs.optim, name)(params, lr=0.1, **options)
        train_numpy(optimizer, STEPS_BEFORE)
        pickles[name] = copy.deepcopy((params, optimizer))
        arrays = {**params, "layers": params["layers"][:1]}
        checkpoint[name] = {"params": copy.deepcopy(arrays), "state": optimizer.state_dict()}
        train_numpy(optimizer, STEPS_AFTER)
        checkpoint[name]["result"] = arrays
    rs.save(folder / "training.safetensors", checkpoint)
    values, arrays = sparse_arrays()
    objects = {
        "optimizers": pickles,
        "arrays": arrays,
        "mx arrays": {s: mx.nd.array(values).tostype(s) for s in ("default", "row_sparse", "csr")},
        "mx context": mx.cpu(1),
        "mx variable": mx.sym.Variable("a", shape=(2,)),
        "type": rs.ArrayType((4, 3), "float16", "csr"),
        "explanation": rs.explain(rs.square, arrays["csr float32"]),
        "row update": rs.row_update(halve),
    }
    (folder / "numpy.pickle").write_bytes(pickle.dumps(objects))


def record_torch(folder):
    saved = {}
    for key, (name, options) in TORCH_OPTIMIZERS.items():
        files = {}
        for form in ("pickle", "state"):  # each from a run of its own, so that steps are pending
            model = rst.convert(dense_model())
            optimizer = getattr(rst.optim, name)(model.parameters(), lr=0.1, **options)
            train_torch(model, optimizer, STEPS_BEFORE)
            states = form == "state" and (model.state_dict(), optimizer.state_dict())
            files[form] = pickle.loads(pickle.dumps(states or (model, optimizer)))
        train_torch(model, optimizer, STEPS_AFTER)
        saved[key] = {**files, "result": model.state_dict()}
    torch.save({key: files.pop("pickle") for key, files in saved.items()}, folder / "models.pt")
    torch.save(saved, folder / "states.pt")

    values, weight = torch.tensor(sparse_arrays()[0]).float(), torch.ones(4, 3)
    on_tensors = rs.optim.Adagrad([weight], lr=0.5)
    on_tensors.step([rs.asarray(values, "row_sparse")])
    with rs.use_backend("triton"):  # whose optimizers keep their state in the GPU backend's arrays
        device_weight = torch.ones(4, 3)
        on_device = rs.optim.Adagrad([device_weight], lr=0.5)
        on_device.step([rs.asarray(values, "row_sparse")])
    with tempfile.TemporaryDirectory() as place:
        dist.init_process_group("gloo", f"file://{place}/store", rank=0, world_size=1)
        sharded = nn.Sequential(rst.distributed.ShardedEmbedding(4, 3, _weight=values.clone()))
        replicated = nn.Sequential(rst.Embedding(4, 3, _weight=values.clone()), nn.Linear(3, 1))
        wrapped = [rst.distributed.DistributedDataParallel(m) for m in (sharded, replicated)]
        for model in wrapped:
            model(torch.tensor([1])).sum().backward()
        torch.save(wrapped, folder / "distributed.pt")
        dist.destroy_process_group()
    objects = {
        "arrays": {stype: rs.asarray(values, stype) for stype in ("row_sparse", "csr")},
        "subclass": rst.convert(UserTable(4, 3, _weight=values.clone())),
        "numba optimizer": (weight, on_tensors),
        "triton optimizer": (device_weight, on_device),
        "by name": picklable_by_name(),
    }
    torch.save(objects, folder / "objects.pt")


def record_other_tables(folder):
    model, optimizer = other_tables()
    train_other_tables(model, optimizer, STEPS_BEFORE)
    torch.save((model, optimizer), folder / "tables.pt")
    state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train_other_tables(model, optimizer, STEPS_AFTER)
    torch.save({"state": state, "result": model.state_dict()}, folder / "table_states.pt")


def record_options(folder):
    results = {name: train_alone(module) for name, module in tables_with_options().items()}
    torch.save((tables_with_options(), results), folder / "options.pt")


def job(seed):
    """Return a model with tables of every kind, and its optimizer."""
    torch.manual_seed(seed)
    keyed = rst.DynamicEmbedding(WIDTH, capacity=9, min_count=2, eviction="lfu", padding_idx=0)
    tables = {
        "keyed": keyed,
        "fixed": nn.Embedding(HEIGHT, WIDTH),
        "bags": nn.EmbeddingBag(HEIGHT, 9),
    }
    model = nn.Sequential(rst.EmbeddingCollection(tables), nn.Linear(2 * WIDTH + 9, WIDTH))
    return model, rst.optim.AdamW(model.parameters(), lr=0.1)


def job_answers(model):
    """Return the model's result for every id."""
    with torch.no_grad():
        return model.eval()(torch.arange(HEIGHT)[:, None].expand(-1, 3))


def train_job(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model.train()((torch.arange(18).view(6, 3) // 2 + 3 * step) % HEIGHT).sin().sum().backward()
        optimizer.step()


def record_job(folder):
    (model, optimizer), answers = job(0), {}
    train_job(model, optimizer, STEPS_BEFORE)
    rst.save_checkpoint(folder / "checkpoint", model, optimizer)
    for steps in (STEPS_AFTER[:-1], STEPS_AFTER[-1:]):
        train_job(model, optimizer, steps)
        for dtype in ("float32", "float16", "int8"):
            rst.publish(model, folder / f"published-{dtype}", dtype=dtype)
            answers[dtype] = job_answers(rst.serve(job(1)[0], folder / f"published-{dtype}"))
    loss = rst.SampledSoftmaxLoss([1, 0, 3], 7, keys=[5, 2, 9], uniform=0, ignore_index=1)
    torch.save({"trained": job_answers(model), "served": answers, "loss": loss}, folder / "job.pt")


def features_job(seed):
    """Return a collection whose features share a table, and optimizers with narrow state."""
    torch.manual_seed(seed)
    tables = {"users": rst.DynamicEmbedding(WIDTH), "goods": nn.Embedding(HEIGHT, WIDTH, 0)}
    model = rst.EmbeddingCollection(tables, features={"seen": ("goods", "mean"), "next": "goods"})
    return model, [
        rst.optim.RowwiseAdam(model["users"].parameters(), lr=0.1, betas=(0, 0.95)),
        rst.optim.AdamW(model["goods"].parameters(), 0.1, (0.9, 0.95), state_dtype=torch.bfloat16),
    ]


def train_features(model, optimizers, steps):
    """Take some steps, and return the features' results for all ids."""
    for step in steps:
        ids = (torch.arange(6) + 5 * step) % HEIGHT
        model.zero_grad()
        found = model({"users": ids[:2] << 40, "seen": ids.view(2, 3), "next": ids[4:]})
        ((found["users"] + found["seen"]) * found["next"]).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    with torch.no_grad():
        ids = torch.arange(HEIGHT)
        return model.eval()({"users": ids << 40, "seen": ids.view(-1, 2), "next": ids})


def grouped_optimizer():
    """Return NumPy parameters, and an optimizer that has a group for each."""
    params = [np.ones((HEIGHT, WIDTH)), np.ones(WIDTH)]
    groups = [{"params": params[:1]}, {"params": params[1:], "lr": 0.5, "betas": (0, 0.9)}]
    return params, rs.optim.RowwiseAdam(groups, lr=0.1)


def train_groups(params, optimizer, steps):
    for step in steps:
        optimizer.step([rs.retain(params[0], [step, 1]), params[1] * step])


def record_features(folder):
    model, optimizers = features_job(0)
    train_features(model, optimizers, STEPS_BEFORE)
    rst.save_checkpoint(folder / "features-checkpoint", model, optimizers, extra={"step": 5})
    rst.publish(model, folder / "features-published")
    params, grouped = grouped_optimizer()
    train_groups(params, grouped, STEPS_BEFORE)
    rs.save(folder / "groups.safetensors", {"params": params, "state": grouped.state_dict()})
    saved = {
        "job": (model.train(), optimizers),
        "states": [x.state_dict() for x in (model, *optimizers)],
        "groups": (params, grouped),
        "loss": rst.SampledSoftmaxLoss(None, 7, reduction="none"),
        "symbol": mx.sym.split(mx.sym.Variable("a"), num_outputs=2),
    }
    torch.save(saved, folder / "features.pt")
    train_groups(params, grouped, STEPS_AFTER)
    results = train_features(model, optimizers, STEPS_AFTER), params
    torch.save(results, folder / "features_results.pt")


def has_own_arguments(path):
    return not (path.endswith("__") or path.startswith(FOR_FRAMEWORKS))


def record(folder):
    # Tables this small would otherwise have no pending steps.
    stepping.SMALL_FOR_CLOSED_FORM = stepping.SMALL_FOR_REPLAY = 0
    folder.mkdir(exist_ok=True)
    record_numpy(folder)
    record_torch(folder)
    record_other_tables(folder)
    record_options(folder)
    record_job(folder)
    record_features(folder)
    for lock in folder.glob("*/.rowsparse.lock"):
        lock.unlink()
    lines = (
        f"{json.dumps(path)}: {json.dumps(arguments_of(x) if has_own_arguments(path) else None)}"
        for path, x in public_objects().items()
    )
    (folder / "interface.json").write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")


if __name__ == "__main__":
    # Pickles must name this file as the tests import it, and not as `__main__`.
    sys.path[0] = str(Path(__file__).parents[2])
    importlib.import_module("tests.releases.recording").record(Path(sys.argv[1]))
