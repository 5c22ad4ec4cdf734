"""Many tables in one module, which stacks those that are alike into one parameter."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from rowsparse.engine.tensor_support import uncompiled
from rowsparse.kernels.cpu_lookup import StackedTable
from rowsparse.torch import internals
from rowsparse.torch.nn import operator, plain
from rowsparse.torch.nn.collection_input import Batch
from rowsparse.torch.nn.collection_layout import (
    Table,
    checked_tables,
    group_lookups,
    runs_of,
    stack_weights,
)
from rowsparse.torch.nn.stack import Stack, StackedLookup


class EmbeddingCollection(nn.Module):
    """Many `Embedding` and `EmbeddingBag` tables that are looked up and trained together.

    Tables of one width, mode and type are stacked into one parameter, so the number of launches
    does not grow with the number of tables. The result and the training are those of the separate
    tables. Freezing, `padding_idx`, `max_norm` and the norms of `Lamb` and `Lars` stay per table.
    The `state_dict` has the keys of the container that the collection replaces.

    Args:
        tables: A list, dict, `ModuleList` or `ModuleDict` of PyTorch's tables or ours. Their values
            are copied, so initialize and freeze them first. Tables that share a weight go on
            sharing it, but a tie to a module outside the collection ends.

    Raises:
        TypeError: If an item is not a plain `Embedding` or `EmbeddingBag`.
        ValueError: If there is no table, if they are on several devices, or if tables that share a
            weight differ in `max_norm`.

    Example:
        >>> import torch, rowsparse.torch as rst
        >>> tables = {"user": torch.nn.Embedding(1000, 8), "item": torch.nn.Embedding(50, 4)}
        >>> collection = rst.EmbeddingCollection(tables)
        >>> collection(torch.tensor([[999, 3], [7, 49]])).shape
        torch.Size([2, 12])
        >>> list(collection.state_dict())
        ['user.weight', 'item.weight']
    """

    def __init__(
        self, tables: Sequence[Table] | Mapping[str, Table] | nn.ModuleList | nn.ModuleDict
    ):
        super().__init__()
        named = checked_tables(tables)
        self._names, modules = list(named), list(named.values())
        self._stacks, self._places = stack_weights(modules)
        self._lookups = group_lookups(modules, self._places)
        self._widths, self._order = runs_of(self._lookups, [m.weight.shape[1] for m in modules])
        self._was_sparse = [getattr(m, "_was_sparse", m.sparse) for m in modules]
        self._descriptions = [self._describe(k) for k in range(len(self._lookups))]
        self.register_state_dict_post_hook(_save_tables)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_load_tables)  # type: ignore[no-untyped-call]

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up a batch in every table.

        Args:
            input: The integer ids, of shape `(batch, tables)` or `(batch, tables, length)`. Or a
                vector that holds the bags of the first table, then those of the second, and so on.
                An `Embedding` takes one id for each example.
            offsets: For a vector, the position where each of the `tables * batch` bags starts,
                followed by the number of ids. That is the layout of FBGEMM and TorchRec.
            per_sample_weights: A floating-point factor for each id, in the shape of `input`.

        Returns:
            The tables' results side by side, in a tensor of shape `(batch, sum of widths)`.

        Raises:
            IndexError: If an id is out of its own table's range. Nothing has changed by then.
            NotImplementedError: If there are `per_sample_weights` and a mode is not "sum".
            TypeError: If an argument has the wrong layout or element type.
            ValueError: If the shapes, devices or offsets do not fit the tables.
        """
        arguments, stacks = (input, offsets, per_sample_weights), self._stack_list()
        is_symbolic = not torch.compiler.is_dynamo_compiling() and stacks[0]._is_traced_by_fx(input)
        if not is_symbolic and plain.is_needed(*[stack._table() for stack in stacks]):
            return plain.look_up_separately(self._plain_lookups(), self._pools(), *arguments)
        if is_symbolic or torch.compiler.is_dynamo_compiling():
            results = [
                operator.lookup(stacks[lookup.stack].weight, *arguments, description)
                for lookup, description in zip(self._lookups, self._descriptions, strict=True)
            ]
        else:
            results = self._run(stacks, *arguments)
        if len(results) == 1:
            return results[0]
        runs = [
            x.split_with_sizes(n, 1) if len(n) > 1 else [x]
            for x, n in zip(results, self._widths, strict=True)
        ]
        return torch.cat([runs[lookup][run] for lookup, run in self._order], 1)

    def extra_repr(self) -> str:
        """Return the names of the tables."""
        return ", ".join(self._names)

    def _stack_list(self) -> list[Stack]:
        return list(internals.children_of(self._stacks).values())

    @uncompiled
    def _run(self, stacks: Sequence[Stack], *arguments: Any) -> list[torch.Tensor]:
        """Return the result of each stacked lookup."""
        batch = _batch(self._names, self._lookups, stacks[0]._table(), *arguments)
        return [x.run(stacks[x.stack], stacks[x.stack]._table(), batch) for x in self._lookups]

    def _describe(self, number: int) -> str:
        """Return the description by which `operator.lookup` does one stacked lookup."""
        lookups = [
            (x.stack, x.mode, x.by_frequency, self._stacks[x.stack].max_norm is None, x.tables)
            for x in self._lookups
        ]
        stack = self._stacks[self._lookups[number].stack]
        return operator.describe(
            "EmbeddingCollection",
            names=self._names,
            lookups=lookups,
            number=number,
            count=len(self._lookups[number].tables),
            sections=stack.sections,
            max_norm=stack.max_norm,
            norm_type=stack.norm_type,
        )

    def _options(self) -> list[dict[str, Any]]:
        """Return the options of each table, by PyTorch's names. Only a bag has a mode."""
        found: dict[int, dict[str, Any]] = {}
        for lookup in self._lookups:
            stack = self._stacks[lookup.stack]
            for table in lookup.tables:
                found[table.place] = {
                    "padding_idx": None if table.padding < 0 else table.padding,
                    "max_norm": stack.max_norm,
                    "norm_type": stack.norm_type,
                    "scale_grad_by_freq": lookup.by_frequency,
                    **({"mode": lookup.mode} if lookup.mode else {}),
                }
        return [found[k] for k in range(len(found))]

    def _pools(self) -> list[bool]:
        """Return whether each table is an `EmbeddingBag`."""
        return ["mode" in options for options in self._options()]

    def _plain_lookups(self) -> list[Callable[..., torch.Tensor]]:
        """Return a function for each table, which looks it up with PyTorch's own operator."""
        return [
            partial(plain.look_up, self._stack_list()[k].weight[first:stop], options)
            for (k, first, stop), options in zip(self._places, self._options(), strict=True)
        ]

    def _revert(self) -> None:
        """Become a `PlainCollection`, whose tables have parameters of their own."""
        weights, tables = {}, {}
        for name, place, options, sparse in zip(
            self._names, self._places, self._options(), self._was_sparse, strict=True
        ):
            if place not in weights:
                stack = self._stack_list()[place.stack].weight
                rows = stack.detach()[place.first : place.stop].clone()
                weights[place] = nn.Parameter(rows, stack.requires_grad)
            height, width = weights[place].shape
            kind = nn.EmbeddingBag if "mode" in options else nn.Embedding
            tables[name] = kind(height, width, sparse=sparse, device="meta", **options)
            tables[name].train(self.training).weight = weights[place]
        pools = self._pools()
        internals.remove_state_dict_hooks(self, [_save_tables, _load_tables])
        del self._stacks, self._names, self._places, self._lookups, self._widths, self._order
        del self._was_sparse, self._descriptions
        internals.children_of(self).update(tables)
        vars(self)["_pools"] = pools
        self.__class__ = plain.PlainCollection  # type: ignore[assignment]


def _batch(
    names: Sequence[str], lookups: Sequence[StackedLookup], stack: torch.Tensor, *arguments: Any
) -> Batch:
    """Return the arguments as a batch, which is checked at once if `max_norm` may change rows."""
    input, offsets, weights = arguments
    batch = Batch(input, offsets, weights, names, lookups)
    if not all(lookup.is_usual for lookup in lookups):
        batch.check(stack.device)
    return batch


def _eager_lookup(
    names: list[str], lookups: list[Any], number: int, count: int, **options: Any
) -> operator.EagerLookup:
    """Return the stacked lookup that `EmbeddingCollection._describe` has described."""
    module = Stack(1, 1, device="meta")
    vars(module).update(options)
    built = [StackedLookup(*rest, [StackedTable(*x) for x in tables]) for *rest, tables in lookups]  # type: ignore[call-arg]
    return lambda stack, *rest: built[number].run(module, stack, _batch(names, built, stack, *rest))


operator.BUILDERS["EmbeddingCollection"] = _eager_lookup


def _save_tables(
    module: EmbeddingCollection, state: dict[str, Any], prefix: str, _: object
) -> None:
    """Replace the stacks in a `state_dict` by a view for each table."""
    stacks = [state.pop(f"{prefix}_stacks.{k}.weight") for k in range(len(module._stacks))]
    views = {place: stacks[place.stack][place.first : place.stop] for place in module._places}
    for place, x in views.items():
        # A view by DLPack has a storage of its own size, without which safetensors refuses it.
        if not (x.requires_grad or plain.is_special(x)) and x.numel():
            views[place] = torch.from_dlpack(x)  # type: ignore[attr-defined]
    for name, place in zip(module._names, module._places, strict=True):
        state[f"{prefix}{name}.weight"] = views[place]


@torch.no_grad()
def _load_tables(
    module: EmbeddingCollection,
    state: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Load the tables of a `state_dict` into the stacks, and put those there in their place."""
    stacks: list[Any] = [stack.weight for stack in module._stacks]
    assigned: dict[int, torch.Tensor] = {}
    for name, (k, first, stop) in zip(module._names, module._places, strict=True):
        key, shape = f"{prefix}{name}.weight", (stop - first, stacks[k].shape[1])
        if (values := state.pop(key, None)) is None:
            missing.append(key)
        elif getattr(values, "shape", None) != shape:
            found = tuple(values.shape) if hasattr(values, "shape") else type(values).__name__
            errors.append(f"size mismatch for {key}: the checkpoint has {found}, not {shape}")
        else:
            if metadata.get("assign_to_params_buffers") and k not in assigned:
                old, new = stacks[k], values.new_zeros(stacks[k].shape)
                stacks[k] = assigned[k] = new if old.is_meta else new.copy_(old)
            stacks[k][first:stop] = values
    state.update({f"{prefix}_stacks.{k}.weight": x for k, x in enumerate(stacks)})
