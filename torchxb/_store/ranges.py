"""Named ranges for `torch.profiler`.

`record_function` takes microseconds even with no profiler running, and a decorator takes a call:
too much beside an `add` of a vector. So a method reads the profiler's flag itself, and only when
it is set calls itself again inside a range:

    if profiler._is_profiler_enabled and ADD.is_closed:
        return ADD.around(self.write, *arguments)
"""

import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

__all__ = ["ADD", "DECODE", "GATHER", "profiler"]

# The flag is private to torch. If a release renames it, ranges are always opened, which is slower.
profiler: Any = torch.autograd.profiler
if not hasattr(profiler, "_is_profiler_enabled"):
    profiler = SimpleNamespace(_is_profiler_enabled=True)

_Result = TypeVar("_Result")


class Range(threading.local):
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_closed = True  # in this thread

    def around(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            self.is_closed = False
            with torch.profiler.record_function(self.name):
                return function(*arguments)
        finally:
            self.is_closed = True


ADD = Range("torchxb::add")
GATHER = Range("torchxb::gather")
DECODE = Range("torchxb::decode")
