"""Reads the cases recorded from MXNet, in the format that conformance/README.md gives."""

import json

import numpy as np

import rowsparse as rs
from tests.support.paths import ROOT

FOLDER = ROOT / "tests" / "conformance"
FILES = sorted((FOLDER / "params").glob("*.params"))


def cases(*names):
    lines = (line for name in names for line in (FOLDER / f"{name}.jsonl").read_text().splitlines())
    return [json.loads(line) for line in lines]


def array(record):
    shape = tuple(record["shape"])
    data = np.array(
        [float(v) if isinstance(v, str) else v for v in record["data"]], record["dtype"]
    )
    if record["stype"] == "row_sparse":
        indices = record["indices"]
        return rs.RowSparseArray(data.reshape(len(indices), *shape[1:]), indices, shape)
    if record["stype"] == "csr":
        return rs.CSRArray(data, record["indices"], record["indptr"], shape)
    return data.reshape(shape)
