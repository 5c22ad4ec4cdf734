"""Describes the tables of a lookup by plain values, and turns those into JSON and back.

A traced graph can hold only tensors and constants, so that text is what it stores. The text is also
the key under which a lookup's plan is cached.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

VERSION = 2
# The forms of input: those of `Embedding`, `EmbeddingBag` and `EmbeddingCollection`.
ROWS, BAGS, COLLECTION = "rows", "bags", "collection"
FEATURES = "features"  # a collection's input by name, where the modes are those of the features


class Table(NamedTuple):
    """One table. The options have PyTorch's names, and `mode` is None for an `Embedding`."""

    mode: str | None = None
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False
    include_last_offset: bool = False
    index_kind: str = "identity"  # or "hashed", for a table of keys
    placement: str = "local"  # or how it is divided among ranks: by "block" or by "hash"
    height: int | None = None  # set if it differs from the parameter's, as in a stack or a shard
    first_row: int = 0  # where the table starts in its parameter
    source: int = 0  # the number of its parameter, among those of the lookup
    name: str = ""  # the table's name in its collection
    group: str = ""  # the name of a sharded table's process group, unless that is the default one


class Feature(NamedTuple):
    """One input of a lookup in the form `FEATURES`."""

    name: str
    table: int  # its position in the description
    mode: str | None


class Description(NamedTuple):
    """The tables that a batch is for. `chosen` has the positions of those to be looked up."""

    form: str
    tables: tuple[Table, ...]
    chosen: tuple[int, ...]
    features: tuple[Feature, ...] = ()


def describe(
    form: str,
    tables: Sequence[Table],
    chosen: Sequence[int] | None = None,
    features: Sequence[Feature] = (),
) -> str:
    """Return the text of a description. By default every table is chosen."""
    defaults = Table()._asdict()
    listed = [{k: x for k, x in table._asdict().items() if x != defaults[k]} for table in tables]
    whole = {"version": VERSION, "form": form, "tables": listed, "chosen": chosen}
    if features:
        whole["features"] = features
    return json.dumps(whole, default=lambda number: number.item())


@lru_cache(maxsize=4096)
def parsed(text: str) -> Description:
    """Return the description for a text that `describe` made, in this release or an earlier one."""
    found = json.loads(text)
    if isinstance(found, list):
        return _from_version_1(*found)
    if found["version"] != VERSION:
        raise ValueError(f"this graph is from a later release of rowsparse: {text}")
    tables = tuple(Table(**table) for table in found["tables"])
    features = tuple(Feature(*x) for x in found.get("features", ()))
    return Description(
        found["form"], tables, tuple(found["chosen"] or range(len(tables))), features
    )


def _from_version_1(kind: str, options: dict[str, Any]) -> Description:
    """Read a description from a graph that release 0.2.0 has traced."""
    if kind != "EmbeddingCollection":
        return Description(ROWS if kind == "Embedding" else BAGS, (Table(**options),), (0,))
    limits = {name: options[name] for name in ("max_norm", "norm_type")}
    tables = {
        place: Table(
            mode,
            None if padding < 0 else padding,
            scale_grad_by_freq=by_frequency,
            height=height,
            first_row=first_row,
            source=stack,
            name=options["names"][place],
            **limits,
        )
        for stack, mode, by_frequency, _, members in options["lookups"]
        for place, height, first_row, padding in members
    }
    chosen = tuple(place for place, *_ in options["lookups"][options["number"]][-1])
    return Description(COLLECTION, tuple(tables[k] for k in sorted(tables)), chosen)
