"""Gives warnings that point at the user's own code."""

import sys
from types import FrameType
from typing import NamedTuple

from rowsparse.engine.fallback import warn_at_caller
from rowsparse.exports import exported_from

_LIBRARIES = ("rowsparse.", "torch.", "copy.", "copyreg.")  # between a user's line and a warning


@exported_from("rowsparse.torch")
class DenseStepWarning(UserWarning):
    """The warning that a large table's step has become dense, and so costs what PyTorch's does.

    The result is still right. The message names the table, the line that is the cause, and a
    remedy. It is given once for each table and cause; `profile` shows them all.

    Example:
        >>> import warnings, torch, rowsparse.torch as rst
        >>> model = rst.convert(torch.nn.ModuleDict({"item": torch.nn.Embedding(100_000, 2)}))
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     model["item"].weight.square().sum().backward()
        >>> caught[0].category is rst.DenseStepWarning, "weight_decay" in str(caught[0].message)
        (True, True)
    """


class Line(NamedTuple):
    """A line of the user's code."""

    file: str
    number: int
    module: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def users_line() -> Line | None:
    """Return the line that called into rowsparse or PyTorch, or None in a thread of PyTorch's."""
    frame: FrameType | None = sys._getframe()
    while frame and f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    return Line(frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__")))


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line that called into rowsparse or PyTorch."""
    warn_at_caller(message, category, _LIBRARIES)
