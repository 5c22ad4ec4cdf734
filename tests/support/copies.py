"""Copies an object in the ways that users do: through a pickle, or through `torch.save`."""

import io
import pickle

import torch


def through_a_pickle(x):
    return pickle.loads(pickle.dumps(x))


def through_a_file(x, *, weights_only):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
