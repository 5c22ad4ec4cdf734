"""Gives an optimizer class the constructor and the docstring that its algorithm describes."""

import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any

from rowsparse.optim.algorithm import Algorithm

_PYTORCH_NOTE = """Note:
    This class is used as those of `torch.optim` are: it takes `model.parameters()`, and `step()`
    reads each parameter's `grad`."""


def keyword(name: str, default: bool | None) -> Parameter:
    """Return a keyword-only argument for `set_constructor`."""
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default)


def set_constructor(
    cls: type,
    base_init: Callable[..., None],
    algorithm: type[Algorithm],
    added: Sequence[Parameter],
    hidden: Collection[str],
    argument_docs: Mapping[str, str],
) -> None:
    """Make `cls(params, ...)` take the algorithm's options and call `base_init` with all of them.

    Args:
        cls: The optimizer class. The algorithm's docstring is put after its own.
        base_init: The function that sets up the new optimizer, given every argument by keyword.
        algorithm: The dataclass whose fields give the arguments, in order, with their defaults.
            `seed` comes last, after `added`.
        added: Arguments that only this library's optimizers have.
        hidden: Options of the algorithm that are not arguments.
        argument_docs: Descriptions, by name, of the arguments that algorithms do not describe. The
            docstring ends with those that the constructor takes.
    """
    first = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", "params")]
    options = [p for p in inspect.signature(algorithm).parameters.values() if p.name not in hidden]
    signature = inspect.Signature(
        sorted([*first, *options, *added], key=lambda p: (p.kind, p.name == "seed"))
    )

    def __init__(*args: Any, **options: Any) -> None:
        try:
            given = signature.bind(*args, **options)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}() {error}") from None
        given.apply_defaults()
        base_init(**given.arguments)

    vars(__init__)["__signature__"] = signature
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    cls.__init__ = __init__  # type: ignore[misc]
    parts = [inspect.cleandoc(doc) for doc in (cls.__doc__, algorithm.__doc__) if doc]
    if hasattr(cls, "zero_grad"):  # a PyTorch class, while most algorithms' examples use NumPy
        parts.append(_PYTORCH_NOTE)
    entries = [
        textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in argument_docs.items()
        if name in signature.parameters
    ]
    if entries:
        parts.append("\n".join(["Other Parameters:", *entries]))
    cls.__doc__ = "\n\n".join(parts)
