"""Named ranges for `torch.profiler`.

`record_function` takes microseconds even with no profiler running, and a decorator takes a call:
too much beside an `add` of a vector. So a method reads the profiler's flag itself, and only when
it is set calls itself again inside a range:

    if profiler._is_profiler_enabled and ADD.is_closed:
        return ADD.around(self.write, *arguments)
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch.autograd import profiler

__all__ = ["ADD", "DECODE", "GATHER", "profiler"]

_Result = TypeVar("_Result")


class Range(threading.local):
    def __init__(self, name: str) -> None:
        self.name = name
        self.is_closed = True  # in this thread

    def around(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            self.is_closed = False
            with profiler.record_function(self.name):
                return function(*arguments)
        finally:
            self.is_closed = True


ADD = Range("torchxb::add")
GATHER = Range("torchxb::gather")
DECODE = Range("torchxb::decode")
