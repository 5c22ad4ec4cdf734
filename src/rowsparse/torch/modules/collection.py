"""Many tables of any kinds in one module, which looks them all up in one call."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import nn

from rowsparse.backends.bags import ANY_KEY
from rowsparse.engine.tensor_support import uncompiled
from rowsparse.exports import exported_from
from rowsparse.torch import internals
from rowsparse.torch.lookup import router
from rowsparse.torch.lookup.batch import Batch
from rowsparse.torch.lookup.description import COLLECTION, ROWS, Table, describe, parsed
from rowsparse.torch.lookup.features import FeatureBatch
from rowsparse.torch.lookup.parts import check_options
from rowsparse.torch.lookup.published import ServedTables
from rowsparse.torch.modules.container import Container, name_for, table_itself
from rowsparse.torch.modules.conversion import convert
from rowsparse.torch.modules.embedding import Embedding, EmbeddingBag
from rowsparse.torch.modules.feature_inputs import OWN_OFFSETS, declared, is_by_name
from rowsparse.torch.modules.feature_routes import announce_failure, look_up_features
from rowsparse.torch.modules.members import Members, may_change_ids, needs_its_call
from rowsparse.torch.modules.reverted import PlainCollection, call_separately
from rowsparse.torch.modules.stack import (
    InStack,
    check_stackable,
    class_in_stack,
    load_tables,
    retire,
    saved_tables,
    unstack,
)
from rowsparse.torch.modules.table_module import TableModule, VersionedModule
from rowsparse.torch.optim import stacked_state
from rowsparse.torch.table.store import flush

_is_compiling = torch.compiler.is_dynamo_compiling


@exported_from("rowsparse.torch")
class EmbeddingCollection(Container, VersionedModule):
    """Many tables that are looked up and trained together, with the result of separate ones.

    The tables may be any mix of fixed, dynamic, sharded and file-backed ones. The number of
    launches grows with the number of widths and modes among them, and not with the number of
    tables. The `state_dict` has the keys of the container that the collection replaces, and
    `collection[name]` or `collection[index]` is one table as a module. Iteration, `in`, `len`,
    `keys`, `values` and `items` are the container's too. While a table has forward or backward
    hooks, the collection calls its tables one by one, so that those run.

    Args:
        tables: A list, dict, `ModuleList` or `ModuleDict` of PyTorch's tables or ours. They become
            the collection's children, as in a `ModuleDict`, and PyTorch's are converted in place.
        features: For each feature's name, the name of its table or `(table, mode)`. The mode is
            "sum", "mean", "max", or None for no pooling, and by default is the table's. Features
            may share a table. One that none of them names is a feature of its own name.
        stack: Whether to move the rows of fixed tables of one width, mode and type into one new
            parameter, which is fastest. Their old parameters then raise at any use, so build the
            optimizer afterwards. A table that a step does not use steps with its stack, and what
            needs a parameter for one table alone raises.

    Raises:
        TypeError: If an item is not a table with its usual `forward` and weight.
        ValueError: If there is no table, if they are on several devices, if a name is empty or has
            a dot, or if a feature's table or mode is unknown. With `stack`, also if a table has
            hooks, further state or a class of your own, or if
            tables that share a weight differ in `max_norm`.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> tables = {"user": rst.DynamicEmbedding(8), "item": torch.nn.Embedding(50, 4)}
        >>> collection = rst.EmbeddingCollection(tables)
        >>> collection(torch.tensor([[2**60, 3], [-7, 49]])).shape
        torch.Size([2, 12])
        >>> collection["item"](torch.tensor([[3, 4, 5]])).shape
        torch.Size([1, 3, 4])
        >>> features = {"seen": ("item", "mean"), "next": "item"}
        >>> collection = rst.EmbeddingCollection(tables, features=features)
        >>> results = collection({"seen": torch.tensor([[3, 4, 5]]), "next": torch.tensor([7, 8])})
        >>> results["seen"].shape, results["next"].shape
        (torch.Size([1, 4]), torch.Size([2, 4]))
    """

    _names: tuple[str, ...]
    _stacked: dict[str, InStack]  # The other tables are children, and so are the stacks.
    _own_names: tuple[str, ...]  # the names of the tables that are not stacked
    # JSON with each table's position, name and parameter number. The stacked tables come first.
    _members: str
    # The published rows if `serve` has replaced all tables, or True if it has skipped tied ones.
    _served: ServedTables | bool = False
    _kept: Members | None = None  # what the last call found, for as long as that holds

    def __init__(
        self,
        tables: Sequence[nn.Module] | Mapping[str, nn.Module] | nn.ModuleList | nn.ModuleDict,
        *,
        features: Mapping[str, str | tuple[str, str | None]] | None = None,
        stack: bool = False,
    ):
        super().__init__()
        named = _checked_tables(tables)
        self._features = declared(features, named)
        self._is_list = isinstance(tables, Sequence | nn.ModuleList)
        fixed = _stackable(named) if stack else {}
        others = {name: x for name, x in named.items() if name not in fixed}
        check_names(others)
        self._names, self._stacked = tuple(named), {}
        if fixed:
            self._stacks, self._stacked = _stacked_copies(fixed)
        internals.children_of(self).update({name: convert(x) for name, x in others.items()})
        self._register()

    def _register(self) -> None:
        stacks = self._stack_list()
        self._own_names = tuple(name for name in self._names if name not in self._stacked)
        sources = {name: stacks.index(x._stack_module) for name, x in self._stacked.items()}
        sources |= {name: k for k, name in enumerate(self._own_names, len(stacks))}
        places = {name: k for k, name in enumerate(self._names)}
        self._members = json.dumps([(places[name], name, k) for name, k in sources.items()])
        vars(self).pop("_kept", None)
        stacked_state.register(self)

    def _stack_list(self) -> list[Any]:
        stacks = internals.children_of(self).get("_stacks")
        return [] if stacks is None else list(internals.children_of(stacks).values())

    def forward(
        self,
        input: Any,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> Any:
        """Look up a batch in every table, or some features by name.

        Args:
            input: The integer ids or keys, of shape `(batch, tables)` or `(batch, tables, length)`.
                Or a vector that holds the bags of the first table, then those of the second, and so
                on. An `Embedding` takes one id for each example. Or a dict with an input for each
                feature: ids, a jagged tensor, `(ids, offsets)` or `(ids, offsets, weights)`.
                Features may be left out. TorchRec's `KeyedJaggedTensor` can stand for that dict.
            offsets: For a vector, the position where each of the `tables * batch` bags starts,
                followed by the number of ids. That is the layout of FBGEMM and TorchRec.
            per_sample_weights: A floating-point factor for each id, in the shape of `input`.

        Returns:
            The tables' results side by side, in a tensor of shape `(batch, sum of widths)`. For
            features, a dict of their results, in the order of `input`.

        Raises:
            IndexError: If an id is out of its own table's range. Nothing has changed by then.
            KeyError: If a feature is unknown.
            NotImplementedError: If there are `per_sample_weights` and a mode is not "sum".
            RuntimeError: If a dynamic table has no room, another rank was given bad input, or a
                table has hooks while any is sharded.
            TypeError: If an argument has the wrong layout or element type.
            ValueError: If the shapes, devices or offsets do not fit the tables.
        """
        members = None if _is_compiling() else self._kept
        if members is not None and members.are_unchanged(internals.children_of(self)):
            description, sources, is_joint = members.description, members.sources, True
        else:
            description, sources, is_joint = self._survey()
        if type(input) is not torch.Tensor and is_by_name(input):
            if offsets is not None or per_sample_weights is not None:
                announce_failure(self, description, sources)
                raise TypeError(OWN_OFFSETS)
            return look_up_features(self, description, sources, is_joint, input)
        if not is_joint:
            return self._call_each(description, input, offsets, per_sample_weights)
        if isinstance(served := self._served, ServedTables):
            arguments = input, offsets, per_sample_weights
            return router.look_up_served(lambda: description, served, *arguments)
        return router.look_up(description, sources, input, offsets, per_sample_weights)

    def _survey(self) -> tuple[str, list[Any], bool]:
        """Return the description, the parameters' modules, and whether one lookup serves all."""
        children = internals.children_of(self)
        epoch = None if _is_compiling() else Members.epoch
        own = [children[name] for name in self._own_names]
        for name, table in zip(self._own_names, own):  # noqa: B905
            if not isinstance(table, TableModule) or not (
                self._served or internals.own_weight(table) is not None
            ):
                raise _not_a_table(name, table)  # It has been reverted or pruned, for example.
        tables, sources = [*self._stacked.values(), *own], self._stack_list() + own
        texts = tuple([table._lookup_description or table._describe() for table in tables])
        description = _description(self._members, texts)
        is_joint = self._served is not True and not any([needs_its_call(x) for x in tables])
        if internals.is_eager():
            is_fixed = is_joint and all(table._lookup_description for table in tables)
            kept = Members(epoch, children, tables, description, sources) if is_fixed else None
            vars(self)["_kept"] = kept
        return description, sources, is_joint

    def _tables_to_call(self) -> list[Any]:
        """Return the tables, or raise if they cannot be called one by one."""
        tables = [self[name] for name in self._names]
        if any([x._placement.groups for x in tables]) and not self._served:
            raise RuntimeError(  # Ranks that differ in their hooks would mix up their messages.
                "a collection with sharded tables cannot run hooks on its tables; register them "
                "on the collection"
            )
        return tables

    def _check_features(self, description: str, places: Sequence[int], batch: FeatureBatch) -> None:
        """Raise if features are bad for the tables at `places`, before any of those is called."""
        tables = self._tables_to_call()
        if self._served or (internals.is_eager() and not getattr(batch.inputs[0][0], "is_meta", 0)):
            batch.check_on_host(parsed(description), *_limits([tables[k] for k in places]))

    def _call_each(self, description: str, *arguments: Any) -> torch.Tensor:
        """Look up a batch by calling each table, since some have hooks or only some are served."""
        tables = self._tables_to_call()
        if self._served or (internals.is_eager() and not getattr(arguments[0], "is_meta", False)):
            _check_batch(description, tables, arguments)
        return call_separately(tables, [x._input_form != ROWS for x in tables], *arguments)

    def _as_stacks(self) -> tuple[list[list[torch.Tensor]], list[torch.Tensor]]:
        """Return the parameters that `stack=True` would join, by stack, and all in order."""
        children = internals.children_of(self)
        tables = {name: children.get(name) for name in self._own_names}
        if self._stacked or any(
            not isinstance(x, TableModule) or internals.own_weight(x) is None
            for x in tables.values()
        ):
            return [], []
        stacks = [[x.weight for x in alike] for alike in _alike(_stackable(tables).values())]
        return stacks, list(dict.fromkeys(p for name in tables for p in self[name].parameters()))

    def _after_conversion(self) -> None:
        if isinstance(served := self._served, ServedTables):
            self._served = ServedTables(served.tables, self[0]._served.device)

    def __getitem__(self, key: str | int) -> Any:
        """Return one table as a module, which has its own kind's call and works on the same rows.

        A stacked table has no parameter of its own. Its `weight` is a view of its rows, and it
        cannot be frozen alone.

        Args:
            key: The table's name, or its position.

        Raises:
            KeyError: If there is no table of that name.
            IndexError: If the position is out of range.
        """
        name = name_for(key, self._names)
        return self._stacked[name] if name in self._stacked else internals.children_of(self)[name]

    def __getattr__(self, name: str) -> Any:
        # The keys of a `state_dict` can be followed this way. Initializers probe for two names.
        stacked = self.__dict__.get("_stacked", {})
        is_table = name in stacked and name not in ("weight", "bias")
        return stacked[name] if is_table else super().__getattr__(name)

    def _fqn_modifiers(self) -> dict[str, str]:
        """Tell `torch.distributed.checkpoint` to find the tables, of any name, in `_by_name`."""
        return dict.fromkeys(self._names, "_by_name")

    @property
    def _by_name(self) -> SimpleNamespace:
        return SimpleNamespace(**{name: self[name] for name in self._names})

    def __setattr__(self, name: str, value: Any) -> None:
        value = table_itself(value)
        if isinstance(value, nn.Module) and name in self.__dict__.get("_names", ()):
            if self._served:
                raise RuntimeError(f"table {name!r} is served, and so cannot be replaced")
            if name in self._stacked:
                raise RuntimeError(
                    f"table {name!r} is stacked, and only stack=False lets it change"
                )
            convert(_checked_tables({name: value})[name])
            vars(self).pop("_kept", None)  # which would keep the old table in memory
        super().__setattr__(name, value)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of every table, as PyTorch does."""
        for table in self._stacked.values():
            table.train(mode)
        return super().train(mode)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Call `fn` on every table and then on the collection, but never on a stack."""
        others = [x for name, x in self.named_children() if name != "_stacks"]
        for module in dict.fromkeys([*map(self.__getitem__, self._names), *others]):
            module.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        """Return the names of the tables, and the features if any were given."""
        features = {k: tuple(x) if x[1:] else x[0] for k, x in json.loads(self._features).items()}
        return ", ".join([*self._names, *([f"features={features}"] if features else [])])

    def _after_saving(self, state: dict[str, Any], prefix: str) -> None:
        internals.add_first_saving_hook(self, _save_by_table)  # which runs after the children

    def _before_loading(self, loading: internals.ModuleLoading) -> None:
        weights = load_tables(self._stacked, loading)
        for k, stack in enumerate(self._stack_list()):
            loading.state[f"{loading.prefix}_stacks.{k}.weight"] = weights[stack]

    def _pickled(self, attributes: dict[str, Any]) -> dict[str, Any]:
        attributes.pop("_kept", None)
        return internals.without_state_hooks(attributes, [_save_by_table])

    def _upgraded(self, state: dict[str, Any]) -> dict[str, Any]:
        if "_lookups" not in state:
            return state
        stacks = [_with_sections(x, vars(x).pop("sections")) for x in state["_modules"]["_stacks"]]
        names, sparse, tables = state["_names"], state["_was_sparse"], {}
        for lookup in state["_lookups"]:
            for place, height, first_row, padding in lookup.tables:
                options = {
                    "padding_idx": None if padding < 0 else padding,
                    "scale_grad_by_freq": lookup.by_frequency,
                    "sparse": sparse[place],
                    **({"mode": lookup.mode} if lookup.mode else {}),
                }
                tables[names[place]] = _table_in(stacks[lookup.stack], first_row, height, options)
        gone = "_places", "_lookups", "_widths", "_order", "_was_sparse", "_descriptions"
        kept = {name: x for name, x in state.items() if name not in gone}
        return {**kept, "_names": tuple(names), "_stacked": tables}

    def _unstack(self, copies: bool) -> None:
        """Make every table a child, with a copy or else a view of its rows as its parameter."""
        tables = {name: self[name] for name in self._names}
        unstack(list(self._stacked.values()), copies)
        self._stacked = {}
        children = internals.children_of(self)
        others = {name: x for name, x in children.items() if name != "_stacks"}  # as of a subclass
        children.clear()
        # The tables come first in the order, and replace any other child of the same name.
        children.update(tables | others | tables)
        self._register()

    def _serve(self, served: Mapping[nn.Module, ServedTables]) -> None:
        """Look up these published versions from now on. Tied tables have none, and stay as is."""
        own = [served.get(self[name]) for name in self._names]
        rows = [x.tables[0] for x in own if x]
        self._served = ServedTables(rows, own[0].device) if own[0] and all(own) else any(own)

    def _revert(self) -> None:
        """Become a `PlainCollection`. Its children are still our tables, each with a parameter."""
        self._unstack(copies=True)
        stacked_state.unregister(self)
        attributes = vars(self)
        attributes.update(internals.without_state_hooks(attributes, [_save_by_table]))
        tables = [self[name] for name in self._names]
        del self._names, self._stacked, self._own_names, self._members
        attributes["_pools"] = [isinstance(x, nn.EmbeddingBag) for x in tables]
        self.__class__ = PlainCollection  # type: ignore[assignment]


@uncompiled
def _check_batch(description: str, tables: Sequence[Any], arguments: Any) -> None:
    """Raise if a batch is bad, before any table is called."""
    Batch(parsed(description), *_limits(tables), *arguments).check_on_host()


def _limits(tables: Sequence[Any]) -> tuple[list[int], torch.device]:
    """Return the heights and the device that a batch must fit. A hook may bring ids into range."""
    limits = [
        ANY_KEY if may_change_ids(x) else getattr(x, "num_embeddings", ANY_KEY) for x in tables
    ]
    return limits, tables[0]._device_when_served()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _description(members: str, tables: tuple[str, ...]) -> str:
    """Return a collection's description, given its `_members` and its tables' descriptions.

    `torch.compile` takes the result as a constant, and so does not trace the cached function.
    """
    return _cached_description(members, tables)


@lru_cache(maxsize=1024)
def _cached_description(members: str, tables: tuple[str, ...]) -> str:
    placed = {
        place: parsed(text).tables[0]._replace(name=name, source=source)
        for (place, name, source), text in zip(json.loads(members), tables, strict=True)
    }
    return describe(COLLECTION, [placed[place] for place in sorted(placed)])


def _save_by_table(module: EmbeddingCollection, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Replace the stacks in a `state_dict` by a view for each table, in the order of the tables."""
    stacks = {
        x: state.pop(f"{prefix}_stacks.{k}.weight") for k, x in enumerate(module._stack_list())
    }
    views = saved_tables(module._stacked, stacks)
    if not views:
        return
    keys_of = defaultdict(list)
    for key in state:
        if key.startswith(prefix):
            name, dot, _ = key[len(prefix) :].partition(".")
            keys_of[name + dot].append(key)
    for name in module._names:
        if name in views:
            state[f"{prefix}{name}.weight"] = views[name]
        else:
            state.update({key: state.pop(key) for key in keys_of[f"{name}."]})


def check_names(names: Iterable[str]) -> None:
    """Raise unless tables of these names can be children of a collection."""
    for name in names:
        if name in ("", "_stacks") or "." in name:
            raise ValueError(f"a table with a parameter of its own cannot be named {name!r}")


def _checked_tables(tables: Any) -> dict[str, Any]:
    """Return the tables by their names in a `state_dict`, or raise if they do not go together."""
    named: dict[str, Any]
    if isinstance(tables, Mapping | nn.ModuleDict):
        named = {str(name): table_itself(module) for name, module in tables.items()}
    elif isinstance(tables, Sequence | nn.ModuleList):
        named = {str(k): table_itself(module) for k, module in enumerate(tables)}
    else:
        raise TypeError(f"tables must be a list or dict of modules, not {type(tables).__name__}")
    for name, module in named.items():
        if not has_usual_forward(module) or internals.own_weight(module) is None:
            raise _not_a_table(name, module)
        by_frequency = getattr(module, "scale_grad_by_freq", False)
        mode = None if isinstance(module, nn.Embedding) else getattr(module, "mode", None)
        check_options(Table(mode, scale_grad_by_freq=by_frequency, name=name))
    devices = {module.weight.device for module in named.values()}
    if not devices or len(devices - {torch.device("meta")}) > 1:
        raise ValueError(
            f"there must be tables, all on one device, but their devices are {devices}"
        )
    return named


def has_usual_forward(module: object) -> bool:
    """Return whether `module` is a table whose `forward` is PyTorch's or ours."""
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag | TableModule):
        return False
    forward = getattr(module.forward, "__func__", None)
    kinds = (
        x for x in type(module).__mro__ if x.__module__.startswith(("rowsparse.", "torch.nn."))
    )
    return any(forward is vars(kind).get("forward", False) for kind in kinds)


def _not_a_table(name: str, module: object) -> TypeError:
    return TypeError(
        f"table {name!r} must be an Embedding or EmbeddingBag, of any kind, with its usual forward "
        f"and weight, not {type(module).__name__}"
    )


def _can_be_stacked(module: nn.Module) -> bool:
    """Return whether a table is nothing but rows in memory, so that a copy of those will do."""
    if not isinstance(module, TableModule):
        return True
    return not (module._table_kind() or module._folder or module._directory(0).array_names)


def _stackable(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tables that can be stacked, and that are tied to none that cannot."""
    kept = {x.weight for x in tables.values() if not _can_be_stacked(x)}
    return {name: x for name, x in tables.items() if x.weight not in kept}


def _alike(tables: Iterable[Any]) -> list[list[Any]]:
    """Return the tables of each stack. Of those that share a weight, only the first is listed.

    The stacks' order is that of their first tables, and must stay so: an optimizer's saved state
    goes by it.
    """
    alike: dict[object, list[Any]] = {}
    seen = set()
    for module in tables:
        if (weight := module.weight) not in seen:
            seen.add(weight)
            kind = weight.shape[1], weight.dtype, weight.device, weight.requires_grad, _mode(module)
            options = module.max_norm, module.norm_type, module.scale_grad_by_freq
            alike.setdefault((kind, options), []).append(module)
    return list(alike.values())


def _stacked_copies(tables: Mapping[str, Any]) -> tuple[nn.ModuleList, dict[str, InStack]]:
    """Move the rows of fixed tables that are alike into one stack each.

    Returns the stacks, and each table as a module on its rows in one.
    """
    limits: dict[torch.Tensor, object] = {}
    for name, module in tables.items():
        check_stackable(name, module, (nn.Embedding, nn.EmbeddingBag, Embedding, EmbeddingBag))
        limit = module.max_norm, module.norm_type
        if limits.setdefault(module.weight, limit) != limit:
            raise ValueError("tables that share a weight must have one max_norm and norm_type")
    stacks = nn.ModuleList()
    places: dict[torch.Tensor, tuple[Embedding, int]] = {}
    for modules in _alike(tables.values()):
        stacks.append(whole := _joined(modules))
        places |= {m.weight: (whole, row) for m, row in zip(modules, whole._sections, strict=False)}
    stacked = {
        name: _table_in(*places[module.weight], len(module.weight), _options(module))
        for name, module in tables.items()
    }
    for weight in places:
        retire(weight)
    return stacks, stacked


def _mode(module: nn.Module) -> str | None:
    return module.mode if isinstance(module, nn.EmbeddingBag) else None


def _options(module: Any) -> dict[str, Any]:
    names = ["padding_idx", "scale_grad_by_freq"]
    if _mode(module):
        names += ["mode", "include_last_offset"]
    sparse = getattr(module, "_was_sparse", module.sparse)
    return {"sparse": sparse, **{name: getattr(module, name) for name in names}}


def _joined(modules: Sequence[Any]) -> Embedding:
    first, weights = modules[0], [module.weight for module in modules]
    for weight in weights:
        flush(weight)
    with torch.no_grad():
        values = torch.cat(weights)
    frozen = not first.weight.requires_grad
    whole = Embedding.from_pretrained(values, frozen, None, first.max_norm, first.norm_type)
    return _with_sections(whole, [0, *accumulate(map(len, weights))])


def _with_sections(whole: Embedding, sections: Sequence[int]) -> Embedding:
    """Make `whole` the stack of tables that have these bounds, and return it."""
    whole._sections = sections
    whole._register()
    return whole


def _table_in(whole: Embedding, first_row: int, height: int, options: Mapping[str, Any]) -> InStack:
    """Return the module for some rows of a stack, given the other arguments of its class."""
    kind = EmbeddingBag if "mode" in options else Embedding
    limit: dict[str, Any] = {"max_norm": whole.max_norm, "norm_type": whole.norm_type}
    table: Any = kind(height, whole.weight.shape[1], device="meta", **limit, **options)
    del table.weight
    vars(table).update(_stack_module=whole, _first_row=first_row, training=whole.training)
    table.__class__ = class_in_stack(kind)
    table._register()
    return table
