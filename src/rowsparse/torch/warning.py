"""Gives warnings that point at the user's own code."""

from rowsparse.engine.fallback import warn_at_caller

_LIBRARIES = ("rowsparse.", "torch.", "copy.", "copyreg.")  # between a user's line and a warning


def warn(message: str) -> None:
    """Warn at the user's line that called into rowsparse or PyTorch."""
    warn_at_caller(message, UserWarning, _LIBRARIES)
