"""`convert`."""

from functools import cache
from typing import Any, TypeVar, cast

from torch import nn

from rowsparse.torch.nn.embedding import Embedding, EmbeddingBag, TableModule

M = TypeVar("M", bound=nn.Module)

_OURS: dict[Any, Any] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


@cache
def _converted(kind: Any) -> Any:
    """Our class for PyTorch's, or for a user's subclass one that inherits from both."""
    if kind in _OURS:
        return _OURS[kind]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return blank_module, (kind,), self.__getstate__()

    ours = Embedding if issubclass(kind, nn.Embedding) else EmbeddingBag
    return type(kind.__name__, (kind, ours), {"__reduce_ex__": reduce})


def blank_module(kind: Any) -> Any:
    """Saved models name this function, so it has to stay here."""
    return object.__new__(_converted(kind))


def convert(model: M) -> M:
    """Turn the model's `nn.Embedding` and `nn.EmbeddingBag` modules into ours, and return it.

    The modules stay the same objects, so their parameters, ties and hooks are kept. Those with a
    `forward` of their own, or with a computed weight, are left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        forward = getattr(module.forward, "__func__", None)
        plain = any(isinstance(module, kind) and forward is kind.forward for kind in _OURS)
        if plain and "weight" in module._parameters:
            module.__class__ = _converted(cast(Any, type(module)))
            assert isinstance(module, TableModule)
            module._register()
    return model
