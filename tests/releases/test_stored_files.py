"""What users stored with a release opens with today's code, and training resumes from it."""

import importlib.util
import io
import pickle
import pickletools
import zipfile
from functools import partial
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._weights_only_unpickler import Unpickler as WeightsOnlyUnpickler

import rowsparse as rs
import rowsparse.mxnet as mx
import rowsparse.torch as rst
from rowsparse import old_pickles
from tests.releases import recording
from tests.releases.recording import (
    NOT_IN_0_1,
    NUMPY_OPTIMIZERS,
    STEPS_AFTER,
    STEPS_BEFORE,
    TORCH_OPTIMIZERS,
    dense_model,
    train_numpy,
    train_torch,
)
from tests.support.arrays import BF16, rows
from tests.support.assertions import assert_close, assert_same_bits
from tests.support.embeddings import after, backward, table
from tests.support.paths import VERSION_1
from tests.support.processes import output_of, start_python
from tests.support.tensors import to_numpy

FIRST, *LATER = RELEASES = sorted(Path(__file__).parent.glob("*.*.*/"))
STACKED_BY_DEFAULT = LATER[:2]
VALUES, ARRAYS = recording.sparse_arrays()


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def recorded(names):
    """Return a test case for each release and each of the optimizers `names` that it had."""
    return [
        pytest.param(folder, name, id=f"{folder.name}-{name}")
        for folder in RELEASES
        for name in names
        if folder != FIRST or name not in NOT_IN_0_1
    ]


def numpy_pickles(release):
    pytest.importorskip("ml_dtypes", "0.7")  # An earlier one can crash after loading its pickles.
    return pickle.loads((release / "numpy.pickle").read_bytes())


def numpy_pickle(release, key):
    return numpy_pickles(release)[key]


def torch_pickle(release, name):
    return torch.load(release / name, weights_only=False)


def assert_same_training(release, params, name):
    expected = rs.load(release / "training.safetensors")[name]["result"]
    assert_close(params["table"], expected["table"], dtype=np.float64)
    assert_close(params["layers"][0], expected["layers"][0], dtype=np.float32)
    assert_same_bits(params["half"], expected["half"])  # which needs the same random rounding


@pytest.mark.parametrize(("release", "name"), recorded(NUMPY_OPTIMIZERS))
def test_a_checkpoint_resumes(release, name):
    saved = rs.load(release / "training.safetensors")[name]
    params = {**saved["params"], "layers": [*saved["params"]["layers"], None]}
    optimizer = getattr(rs.optim, name)(params, lr=1)
    optimizer.load_state_dict(saved["state"])
    train_numpy(optimizer, STEPS_AFTER)
    assert_same_training(release, params, name)


@pytest.mark.parametrize(("release", "name"), recorded(NUMPY_OPTIMIZERS))
def test_a_pickled_numpy_optimizer_resumes(release, name):
    params, optimizer = numpy_pickle(release, "optimizers")[name]
    assert type(optimizer) is getattr(rs.optim, name)
    train_numpy(optimizer, STEPS_AFTER)
    assert_same_training(release, params, name)


@pytest.mark.parametrize("backend", ["numba", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_pickled_optimizer_of_tensors_resumes(release, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("the file's tensors are on the CPU, where Triton needs its interpreter")
    weight, optimizer = torch_pickle(release, "objects.pt")[f"{backend} optimizer"]
    with rs.use_backend(backend):
        optimizer.step([rs.asarray(torch.tensor(VALUES).float(), "row_sparse")])
    assert_close(weight.numpy(), 1 - (VALUES != 0) * (0.5 + 0.5 / np.sqrt(2)))


def test_pickled_arrays(release):
    loaded = numpy_pickle(release, "arrays")
    assert loaded.keys() == ARRAYS.keys()
    for name, x in loaded.items():
        assert_same_bits(x, ARRAYS[name])
        assert_close(rs.square_sum(x), np.sum(VALUES**2))
    for stype, x in torch_pickle(release, "objects.pt")["arrays"].items():
        assert_close(to_numpy(x * 2), 2 * VALUES, stype, np.float32)


def test_pickled_mxnet_objects(release):
    for stype, x in numpy_pickle(release, "mx arrays").items():
        assert ((x * 2).stype, (x * 2).asnumpy().tolist()) == (stype, (2 * VALUES).tolist())
    assert numpy_pickle(release, "mx context") == mx.cpu(1)
    assert (numpy_pickle(release, "mx variable") * 2).infer_shape() == ([(2,)], [(2,)], [])


def test_other_pickled_objects(release):
    assert numpy_pickle(release, "type") == rs.ArrayType((4, 3), "float16", "csr")
    assert numpy_pickle(release, "explanation") == rs.explain(rs.square, ARRAYS["csr float32"])
    weight = np.zeros((4, 3))
    numpy_pickle(release, "row update")(ARRAYS["row_sparse float32"], weight)
    assert_close(weight, -VALUES / 2)


def test_functions_and_classes_that_were_pickled_by_name(release):
    loaded, today = torch_pickle(release, "objects.pt")["by name"], recording.public_objects()
    assert "rowsparse.relu" in loaded
    assert [path for path, x in loaded.items() if x is not today[path]] == []


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize(("release", "key"), recorded(TORCH_OPTIMIZERS))
def test_a_model_that_was_stored_with_steps_pending_resumes(release, key, form):
    name, options = TORCH_OPTIMIZERS[key]
    saved = torch.load(release / "states.pt", weights_only=True)[key]
    if form == "pickle":
        model, optimizer = torch_pickle(release, "models.pt")[key]
    else:
        model = rst.convert(dense_model())
        optimizer = getattr(rst.optim, name)(model.parameters(), lr=1)
        model.load_state_dict(saved["state"][0])
        optimizer.load_state_dict(saved["state"][1])
    assert (type(model["users"]), type(optimizer)) == (rst.Embedding, getattr(rst.optim, name))
    train_torch(model, optimizer, STEPS_AFTER)
    # Adam's closed form is not exact, and its error depends on when rows were caught up.
    torch.testing.assert_close(model.state_dict(), saved["result"], rtol=0, atol=1e-6)
    if key not in ("RowwiseAdagrad", "lazy", "SparseAdam", "Lamb", "Lars"):  # no dense twin
        twin = dense_model()
        dense = getattr(torch.optim, name)(twin.parameters(), lr=0.1, **options)
        train_torch(twin, dense, [*STEPS_BEFORE, *STEPS_AFTER])
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


def test_a_pickled_subclass(release):
    module = torch_pickle(release, "objects.pt")["subclass"]
    assert isinstance(module, recording.UserTable)
    assert isinstance(module, rst.Embedding)
    assert module(torch.tensor(1)).tolist() == [1, 0, 2]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch cannot load its own later pickles")
def test_pickled_distributed_models_resume(release, tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for model in torch_pickle(release, "distributed.pt"):
            table = model.module[0]
            optimizer = rst.optim.SGD(table.parameters(), lr=1)
            model(torch.tensor([3])).sum().backward()
            optimizer.step()
            slope = model.module[1].weight[0] if len(model.module) > 1 else torch.ones(3)
            expected = torch.tensor(VALUES).float()
            expected[3] -= slope.detach()
            torch.testing.assert_close(table.weight.detach(), expected)
        del model  # PyTorch can hang if its wrapper is the last to hold a group that was just used.
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
def test_a_collection_and_a_dynamic_table_resume(release, form):
    saved = torch.load(release / "table_states.pt", weights_only=True)
    if form == "pickle":
        model, optimizer = torch_pickle(release, "tables.pt")
    else:
        model, optimizer = recording.other_tables()
        model.load_state_dict(saved["state"][0])
        optimizer.load_state_dict(saved["state"][1])
    recording.train_other_tables(model, optimizer, STEPS_AFTER)
    state = model.state_dict()  # whose later versions have more entries
    expected = {k: x for k, x in saved["result"].items() if k != "dynamic.version"}
    torch.testing.assert_close({k: state[k] for k in expected}, expected)


@pytest.mark.parametrize("release", LATER, ids=lambda folder: folder.name)
def test_tables_with_options_and_traced_graphs_resume(release, monkeypatch):
    modules, results = torch_pickle(release, "options.pt")
    # A traced graph names the parameters themselves.
    stacking = partial(rst.EmbeddingCollection, stack=release in STACKED_BY_DEFAULT)
    monkeypatch.setattr(rst, "EmbeddingCollection", stacking)
    for name, module in modules.items():
        assert list(module.state_dict()) == list(recording.tables_with_options()[name].state_dict())
        torch.testing.assert_close(recording.train_alone(module), results[name], msg=name)


def test_a_version_1_file_opens_and_resumes():
    saved = rs.load(VERSION_1)
    assert_same_bits(saved["rows"], rows({0: [1, 2], 2: [3, 4]}, (3, 2), BF16))
    assert_same_bits(saved["csr"], rs.asarray(np.array([[0, 5], [6, 0]], np.int8), "csr"))
    # Each optimizer has taken the step {0: 1} at lr 0.1, from weights of zero.
    expected = {
        "SGD": -0.29,
        "Adagrad": -0.1 - 0.1 / 2**0.5,
        "RowwiseAdagrad": -0.1 - 0.1 / 2**0.5,
        "Adam": -0.2,
        "AdamW": -0.1999,
        "Ftrl": -(2 + (2**0.5 - 1) / 2) / (10 + 10 * 2**0.5),
    }
    for name, weight in expected.items():
        params = saved[name]["params"]
        optimizer = getattr(rs.optim, name)(params)
        optimizer.load_state_dict(saved[name]["state"])
        optimizer.step([rows({0: [1]}, (2, 1))])
        assert_close(params[0], [[weight], [0]])


def test_the_first_releases_module_and_state_still_load():
    saved = torch.load(FIRST / "torch-1.pt", weights_only=False)
    optimizer = rst.optim.AdamW(saved["model"].parameters())
    optimizer.load_state_dict(saved["optimizer"])
    backward(saved["model"], [(1, 1)])
    optimizer.step()
    expected = after([[(0, 1)], [(1, 1)]], "AdamW", table(3, 1.0), lr=0.1)
    assert saved["model"].weight[:, 0].tolist() == pytest.approx(expected)


def test_a_pickle_loads_before_rowsparse_is_imported():
    code = f"""
        import torch
        model, optimizer = torch.load({str(FIRST / "models.pt")!r}, weights_only=False)["Adam"]
        print(type(model["users"]).__name__, type(optimizer).__name__)
    """
    assert output_of(start_python(code)) == "Embedding Adam"


def test_an_allowed_module_loads_with_weights_only():
    code = f"""
        import torch, rowsparse.torch as rst
        with torch.serialization.safe_globals([rst.Embedding]):
            saved = torch.load({str(FIRST / "torch-1.pt")!r}, weights_only=True)
        print(type(saved["model"]) is rst.Embedding)
    """
    assert output_of(start_python(code)) == "True"


def test_weights_only_takes_an_old_name_only_while_its_class_is_allowed(release):
    by_name = torch_pickle(release, "objects.pt")["by name"]
    classes = {x.__name__: x for path, x in by_name.items() if ".torch." in path or "Array" in path}
    with zipfile.ZipFile(release / "objects.pt") as archive:
        named = pickletools.genops(archive.read("objects/data.pkl"))
        old_paths = [x.split() for op, x, _ in named if op.name == "GLOBAL" and "rowsparse" in x]
    checked = 0
    for module, name in old_paths:
        kind = getattr(importlib.import_module(module), name)
        if kind is classes.get(name) and isinstance(kind, type) and "mxnet" not in module:
            reference = f"\x80\x02c{module}\n{name}\n.".encode("latin-1")
            with pytest.raises(pickle.UnpicklingError, match="Unsupported global"):
                WeightsOnlyUnpickler(io.BytesIO(reference)).load()
            with torch.serialization.safe_globals([kind]):
                assert WeightsOnlyUnpickler(io.BytesIO(reference)).load() is kind
            checked += 1
    assert checked >= 12


@pytest.mark.parametrize("name", old_pickles._MOVED)
def test_an_old_module_has_a_spec(name):
    assert importlib.util.find_spec(name).name == name


@pytest.mark.parametrize("release", LATER[1:], ids=lambda folder: folder.name)
def test_a_checkpoint_resumes_and_published_versions_are_served(release):
    saved, (model, optimizer) = torch_pickle(release, "job.pt"), recording.job(2)
    rst.load_checkpoint(release / "checkpoint", model, optimizer)
    recording.train_job(model, optimizer, STEPS_AFTER)
    torch.testing.assert_close(recording.job_answers(model), saved["trained"])
    for dtype, expected in saved["served"].items():
        served = rst.serve(recording.job(3)[0], release / f"published-{dtype}")
        torch.testing.assert_close(recording.job_answers(served), expected)
        torch.testing.assert_close(expected, saved["trained"], rtol=0, atol=0.05)
    arguments = torch.ones(3, 3), model[0]["fixed"], torch.arange(3)
    losses = (
        saved["loss"],
        rst.SampledSoftmaxLoss([1, 0, 3], 7, keys=[5, 2, 9], uniform=0, ignore_index=1),
    )
    torch.testing.assert_close(*(torch.manual_seed(0) and loss(*arguments) for loss in losses))


@pytest.mark.parametrize("form", ["pickle", "state_dict", "checkpoint"])
@pytest.mark.parametrize("release", LATER[2:], ids=lambda folder: folder.name)
def test_named_features_and_narrow_state_resume(release, form):
    saved = torch_pickle(release, "features.pt")
    model, optimizers = saved["job"] if form == "pickle" else recording.features_job(1)
    if form == "state_dict":
        for x, state in zip([model, *optimizers], saved["states"], strict=True):
            x.load_state_dict(state)
    elif form == "checkpoint":
        loaded = rst.load_checkpoint(release / "features-checkpoint", model, optimizers)
        assert loaded.extra == {"step": 5}
    found = recording.train_features(model, optimizers, STEPS_AFTER)
    # State in bfloat16 is rounded at random whenever a row is caught up.
    expected = torch_pickle(release, "features_results.pt")[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("release", LATER[2:], ids=lambda folder: folder.name)
def test_groups_padding_and_other_later_objects(release):
    saved, file = torch_pickle(release, "features.pt"), rs.load(release / "groups.safetensors")
    params, optimizer = recording.grouped_optimizer()
    params[0][:], params[1][:] = file["params"]
    optimizer.load_state_dict(file["state"])
    for job in (saved["groups"], (params, optimizer)):
        recording.train_groups(*job, STEPS_AFTER)
        torch.testing.assert_close(job[0], torch_pickle(release, "features_results.pt")[1])
    goods = rs.load_tables(release / "features-published")["goods"]
    keys = rs.top_k(np.ones((1, 3)), goods, recording.HEIGHT - 1)[1]
    assert sorted(keys[0]) == [*range(1, recording.HEIGHT)]
    assert saved["loss"](torch.ones(2, 3), saved["job"][0]["goods"], torch.tensor([1, 2])).ndim == 1
    assert saved["symbol"].infer_shape(a=(3, 4))[1] == [(3, 2), (3, 2)]


class NoticingPickler(pickle.Pickler):
    """Collects the modules of the classes and functions that it names."""

    def __init__(self):
        super().__init__(io.BytesIO())
        self.modules = set()

    def reducer_override(self, x):
        if isinstance(x, type | FunctionType):
            self.modules.add(x.__module__)
        return NotImplemented


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch cannot load its own later pickles")
def test_new_pickles_name_no_file_of_ours(one_rank):
    pickler, last = NoticingPickler(), RELEASES[-1]
    pickler.dump([torch_pickle(last, path.name) for path in last.glob("*.pt")])
    pickler.dump(numpy_pickles(last))
    ours = {name for name in pickler.modules if name.startswith("rowsparse")}
    assert ours - set(recording.PUBLIC_MODULES) == {"rowsparse.exports"}


def test_a_new_pickle_loads_before_rowsparse_is_imported():
    reverted = rst.revert(rst.EmbeddingCollection([rst.Embedding(2, 1)]))
    saved = [mx.nd.sparse.zeros, mx.cpu(), reverted, rst.optim.SGD, rst.distributed.shard, rs.relu]
    code = f"import pickle; print([type(x).__name__ for x in pickle.loads({pickle.dumps(saved)})])"
    assert output_of(start_python(code)) == str([type(x).__name__ for x in saved])


@pytest.mark.parametrize("release", STACKED_BY_DEFAULT, ids=lambda folder: folder.name)
def test_a_pickled_collection_stays_stacked_and_its_state_loads_unstacked(release):
    old = torch_pickle(release, "options.pt")[0]["collection"]
    new = recording.tables_with_options()["collection"]
    assert all(name.startswith("_stacks.") for name, _ in old.named_parameters())
    optimizers = [rst.optim.Adagrad(x.parameters(), lr=0.1) for x in (old, new)]
    for step, model in enumerate((old, old, new)):
        if step == 1:
            new.load_state_dict(old.state_dict())
            optimizers[1].load_state_dict(optimizers[0].state_dict())
        model.zero_grad()
        model(torch.ones(2, 6).long()).sin().sum().backward()
        optimizers[model is new].step()
    torch.testing.assert_close(new.state_dict(), old.state_dict())
