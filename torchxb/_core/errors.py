"""Exceptions and warnings."""

import inspect
import warnings


class FormatError(ValueError):
    """Saved data is damaged, is not torchxb's, or comes from a newer release."""

    __module__ = "torchxb"


_warned: set[str] = set()


def warn(message: str) -> None:
    """Warns at the line that called into torchxb."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torchxb":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def warn_once(message: str) -> None:
    """Warns once in a process, whatever the filters are."""
    if message not in _warned:
        _warned.add(message)
        warn(message)
