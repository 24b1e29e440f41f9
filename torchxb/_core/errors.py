"""Exceptions and warnings."""

import inspect
import warnings


class FormatError(ValueError):
    """Saved data is damaged, is not torchxb's, or comes from a newer release.

    A valid file that does not fit in memory raises `MemoryError` instead.

    >>> import pathlib, torchxb
    >>> _ = pathlib.Path("notes.txt").write_text("not a buffer")
    >>> try:
    ...     torchxb.TensorBuffer.load("notes.txt")
    ... except torchxb.FormatError as error:
    ...     print(error)
    the file is not a saved torchxb buffer: it is not a zip archive
    """

    __module__ = "torchxb"


_warned: set[str] = set()


def warn(message: str) -> None:
    """Warns, and points at the user's line that called torchxb."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "torchxb":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def warn_once(message: str) -> None:
    """Gives each message once in a process, even if the warning filters would repeat it."""
    if message not in _warned:
        _warned.add(message)
        warn(message)
