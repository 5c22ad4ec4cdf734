"""Reads what a checkpoint has beside its tensors, and upgrades that of format 1."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from rowsparse.io.checkpoint_folder import StoredCheckpoint
from rowsparse.torch.modules.dynamic_state_dict import ENTRIES
from rowsparse.torch.persistence import checkpoint_files, values
from rowsparse.torch.persistence.contents import name_outside
from rowsparse.torch.persistence.first_header import first_header


def header_of(stored: StoredCheckpoint) -> dict[str, Any]:
    """Return the header as `save.py` builds it, or raise `ValueError`."""
    if stored.format == 1:
        return _upgraded(first_header(stored.header), stored.tensors)
    return {
        name: values.decoded(x, lambda key: checkpoint_files.read(stored.tensors[key]))
        for name, x in stored.header.items()
    }


def _upgraded(old: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    arrays: dict[str, dict[str, str]] = defaultdict(dict)
    for key in tensors:
        kind, _, name = key.partition(".")
        if kind not in ("model", "optimizer"):
            arrays[name][kind] = key
    beside = [name for name in ENTRIES if name != "seed"]
    tables = {
        name: {"arrays": x, "notes": old["dynamic"].get(name), "beside": beside}
        for name, x in arrays.items()
    }
    # A parameter outside the model was named by its place among all of the optimizer's.
    new = {x: name_outside(k, len(old["outside"])) for k, x in enumerate(old["outside"])}
    state = {
        new.get(name, name): {"rows": {k: f"optimizer.{name}.{k}" for k in keys}, "others": others}
        for name, (keys, others) in old["state"].items()
    }
    outside = {new[name]: shape for name, shape in old["outside"].items()}
    # That format had one optimizer at most, and nothing of it beside its parameters' state.
    rest = {"state": state, "outside": outside, "loose": {}, "rest": None}
    optimizers = [old["optimizer"] | rest] if "optimizer" in old else []
    for group in optimizers[0]["groups"] if optimizers else ():
        group["params"] = [new.get(name, name) for name in group["params"]]
    return old | {"tables": tables, "optimizers": optimizers, "extra": None}
