"""Gives a model a version of a published folder, while other threads go on calling it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from rowsparse.backends.gpu.conversions import from_numpy
from rowsparse.backends.interrupts import without_ctrl_c
from rowsparse.exports import exported_from
from rowsparse.io.manifest import check_tables
from rowsparse.io.paths import local_path
from rowsparse.io.published import Version, open_version
from rowsparse.torch import internals
from rowsparse.torch.lookup.published import ServedTables
from rowsparse.torch.modules.collection import EmbeddingCollection, has_usual_forward
from rowsparse.torch.modules.conversion import as_table_module
from rowsparse.torch.modules.inventory import (
    collections_of,
    plain_name,
    stacked_weight_names,
    tables_of,
    unstack_all,
)
from rowsparse.torch.modules.served import make_served
from rowsparse.torch.modules.table_module import TableModule, check_model
from rowsparse.torch.persistence.changed_rows import shape_of
from rowsparse.torch.persistence.contents import contents_of
from rowsparse.torch.persistence.extra_state import extra_state_restorer
from rowsparse.torch.persistence.gate import Gate
from rowsparse.torch.table.forks import no_fork

M = TypeVar("M", bound=nn.Module)

_ATTRIBUTE = "_rowsparse_server"
_one_at_a_time = Gate()  # which has only writers


@exported_from("rowsparse.torch")
def serve(model: M, folder: str | os.PathLike[str], *, version: int | None = None) -> M:
    """Give a model a version that `publish` has written, and put it in eval mode.

    Its tables keep their calls, give float32, and become read-only maps of the files, which
    processes share. On a GPU they are copies on the device. Call this again to take up another
    version, while other threads go on. For a later one it reads only what is new. Each call of
    `model`, and each lookup, sees one version.

    Args:
        model: A model that is built by the same code as the published one, and is converted but
            not sharded. Its parameters and buffers on the meta device come to the CPU.
        folder: The folder that was published to.
        version: The number that `publish` returned, or None for the newest version. It may be
            lower than the one that is being served.

    Returns:
        The same `model`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the folder lacks the version, if that is damaged, or if the model does not
            match it. Nothing has changed then, nor if a module's `set_extra_state` raises.

    Example:
        See `publish`.
    """
    check_model(model)
    path = local_path(folder)
    with _one_at_a_time.closed(), torch.inference_mode(False), torch.no_grad():
        server = vars(model).get(_ATTRIBUTE)
        with ExitStack() as stack:
            for module in () if server else _published_subclasses(model, path, version):
                stack.enter_context(as_table_module(module))
            (server or _Server(model)).update(model, path, version)
    return model


def _published_subclasses(model: nn.Module, folder: Path, number: int | None) -> list[nn.Module]:
    """Return the subclasses with their own `forward` that `shard` made tables of in training."""
    others = {
        plain_name(model, name): x
        for name, x in model.named_modules()
        if isinstance(x, nn.Embedding | nn.EmbeddingBag) and not isinstance(x, TableModule)
    }
    tables = open_version(folder, number, None).tables if others else ()
    return [x for name, x in others.items() if name in tables]


@exported_from("rowsparse.torch")
def version_of(model: nn.Module) -> int:
    """Return the number of the version that a model serves.

    Args:
        model: A model that has been given to `serve`. It may have been wrapped or compiled since.

    Raises:
        TypeError: If `model` is not a module.
        ValueError: If it is not served.

    Example:
        >>> import tempfile, rowsparse.torch as rst
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     numbers = [rst.publish(rst.Embedding(9, 4), folder) for _ in range(3)]
        ...     served = rst.serve(rst.Embedding(9, 4), folder, version=2)
        >>> numbers, rst.version_of(served)
        ([1, 2, 3], 2)
    """
    check_model(model)
    if server := vars(model).get(_ATTRIBUTE):
        return int(server.number)
    for name, child in model.named_children():
        if internals.is_added_by_wrapper(model, name):
            return version_of(child)
    raise ValueError("the model has no version, since it has not been given to serve")


class _Server:
    """What a served model keeps between versions. It is an attribute of that model."""

    number: int  # that of the version being served

    def __init__(self, model: nn.Module):
        tables = tables_of(model)
        for table in tables:
            if table.directory().placement.groups:
                raise ValueError(
                    f"{table.title} is sharded; to serve a model, build it without shard"
                )
        self._shapes, self._gate = tuple(map(shape_of, tables)), Gate()
        self._names = {module: x.name for x in tables for module in x.modules}
        stacked = stacked_weight_names(tables)
        self._entries = [x for x in contents_of(model) if not (x.table or x.name in stacked)]
        self._current: Version | None = None
        _check_attributes(model, {id(x.weight) for x in tables})

    def __reduce__(self) -> NoReturn:
        raise TypeError("a served model cannot be copied or pickled; call serve for each copy")

    def update(self, model: nn.Module, folder: Path, number: int | None) -> None:
        """Switch the model to one of the folder's versions, after all of that has been checked."""
        if (version := open_version(folder, number, self._current)) is self._current:
            model.eval()
            return
        check_tables(self._shapes, version.manifest, folder)
        state = self._other_state(version, folder)
        buffers = _unsaved_buffers(model, version, folder)
        tables = {}
        for module, name in self._names.items():
            tables[module] = ServedTables([version.tables[name]], module._device_when_served())
            tables[module].place()
        if any(x.device.type != "cpu" for x in tables.values()):
            version.release_pages()
        tensors = [*model.parameters(), *model.buffers()]
        cards = {x.device for x in tensors if x.is_cuda}
        restore = extra_state_restorer(model)
        install = partial(self._install, model, version, tables, state, buffers, restore)
        # Tensors that were made in inference mode can be changed only in that mode.
        mode = torch.inference_mode(any(map(torch.Tensor.is_inference, tensors)))
        with self._gate.closed(), no_fork, mode, torch.no_grad():
            _wait_for(cards)  # Calls that have returned may have kernels queued, on any stream.
            without_ctrl_c(install)
            _wait_for(cards)

    def _other_state(self, version: Version, folder: Path) -> dict[str, Any]:
        """Return the version's `state_dict` without the tables, or raise if it does not fit."""
        published: dict[str, Any] = version.objects | version.tensors
        state: dict[str, Any] = {}
        for entry in self._entries:
            if not (names := [x for x in entry.names if x in published]):
                raise ValueError(f"the model has {entry.title}, which {folder} lacks")
            value, old = published.pop(names[0]), entry.value
            if names[0] in version.tensors:
                value = from_numpy(value.copy())
                is_plain = not entry.name.endswith("_extra_state")
                if is_plain and value.shape != old.shape:
                    raise ValueError(
                        f"{entry.title} has the shape {tuple(old.shape)} in the model, but "
                        f"{tuple(value.shape)} in {folder}"
                    )
                if is_plain and not (
                    value.dtype == old.dtype
                    or (value.is_floating_point() and old.is_floating_point())
                ):
                    raise ValueError(
                        f"{entry.title} is {old.dtype} in the model, but {value.dtype} in {folder}"
                    )
            if getattr(old, "is_meta", False) and not self._current:
                value = value.to(old.dtype)
                if isinstance(old, nn.Parameter):
                    value = nn.Parameter(value, old.requires_grad)
            state |= dict.fromkeys(entry.keys, value)
        if others := [x for x in published if not x.startswith("buffer/")]:
            raise ValueError(f"{folder} has {others}, which the model lacks")
        return state

    def _install(
        self,
        model: nn.Module,
        version: Version,
        tables: dict[nn.Module, ServedTables],
        state: dict[str, Any],
        buffers: dict[str, torch.Tensor],
        restore_extra_state: Callable[[], None],
    ) -> None:
        # Extra state goes first, since a module may refuse it.
        extra = {k: state.pop(k) for k in list(state) if k.endswith("_extra_state")}
        try:
            _load(model, extra, False)
        except BaseException:
            restore_extra_state()
            raise
        is_one_lookup = not self._entries and _is_plain_table(model)
        unstack_all(model)
        for module, served in tables.items():
            make_served(module, served)
        for collection in collections_of(model):
            collection._serve(tables)
        if not self._current:
            blank = [k for x in self._entries if getattr(x.value, "is_meta", False) for k in x.keys]
            _load(model, {key: state.pop(key) for key in blank if key in state}, True)
        _load(model, state, False)
        for name, x in buffers.items():
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, x)
        if not (self._current or is_one_lookup):
            internals.wrap_calls(model, self._gate.around)
        self._current, self.number = version, version.manifest.number
        vars(model)[_ATTRIBUTE] = self
        model.eval()


def _wait_for(cards: set[torch.device]) -> None:
    for device in cards:
        torch.cuda.synchronize(device)


def _load(model: nn.Module, state: dict[str, Any], assign: bool) -> None:
    if state:
        model.load_state_dict(internals.with_module_versions(state, model), False, assign)


def _is_plain_table(model: nn.Module) -> bool:
    """Return whether a call of the model is a single lookup, which sees one version anyway."""
    return has_usual_forward(model) or type(model).forward is EmbeddingCollection.forward


def _check_attributes(model: nn.Module, weights: set[int]) -> None:
    """Raise if a module keeps a tensor that no version could fill or replace."""
    registered = set(map(id, [*model.parameters(), *model.buffers()]))
    usual = vars(nn.Module())
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            for x in () if name in usual else value if type(value) in (list, tuple) else [value]:
                is_blank = isinstance(x, torch.Tensor) and x.is_meta and x.is_leaf
                if id(x) in weights or (is_blank and id(x) not in registered):
                    title = repr(f"{path}.{name}".lstrip("."))
                    raise ValueError(
                        f"the attribute {title} holds a tensor that serve cannot fill; "
                        "make it a buffer, or read a table's weight from its module"
                    )


def _unsaved_buffers(model: nn.Module, version: Version, folder: Path) -> dict[str, torch.Tensor]:
    """Return the published values of the buffers that are not in the `state_dict`.

    A buffer whose shape differs from the published one is taken for a cache, and is left alone.
    """
    found: dict[torch.Tensor, torch.Tensor] = {}
    for name, x in model.named_buffers():
        value = version.tensors.get(f"buffer/{plain_name(model, name)}")
        if value is not None and (x.is_meta or x.shape == value.shape):
            found[x] = from_numpy(value.copy()).to("cpu" if x.is_meta else x.device, x.dtype)
        elif x.is_meta and plain_name(model, name) not in version.tensors:
            raise ValueError(f"the buffer {name!r} is on the meta device, and {folder} lacks it")
    named = model.named_buffers(remove_duplicate=False)
    return {name: found[x] for name, x in named if x in found}
