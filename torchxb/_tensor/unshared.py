"""The link of a TensorBuffer that is not shared, which keeps DataLoader workers from going stale.

A worker has a copy of the buffer as it was when the worker started. So when a buffer reaches
another process, the two get a counter in shared memory, which the original raises the next time
that its items change. A worker that finds it raised refuses to read.
"""

from collections.abc import Callable
from multiprocessing.heap import BufferWrapper
from typing import Any

from torch.utils.data import get_worker_info

from torchxb._sharing.links import Link, Method


class Unshared(Link):
    def __init__(self, original: tuple[Any, int] | None = None) -> None:
        """`original` is the counter of the buffer that this is a copy of, and its value then."""
        super().__init__()
        self._original, self.is_idle = original, original is None
        self._counter: Any = None
        self._changes = 0  # the same number, in memory that a fork copies

    def __reduce__(self) -> tuple[Any, ...]:
        return Unshared, (self._original,)

    def prepare_for_copy(self) -> None:
        if self._counter is None:
            # Not a RawValue: the pickler that is already at work would send that by value.
            self._counter = BufferWrapper(8)
            _count(self._counter)[0] = self._changes
        self.is_idle = False

    def for_copy(self, is_forked: bool) -> Link:
        return Unshared((self._counter, self._changes))

    def read(self, method: Method, target: Any, arguments: Any, keywords: Any) -> Any:
        original = self._original
        if original and get_worker_info() and _count(original[0])[0] != original[1]:
            raise RuntimeError(
                "this DataLoader worker has a copy of a TensorBuffer that has since changed: call "
                "buffer.share() before the loader starts, and workers read the live items"
            )
        return method(target, *arguments, **keywords)

    def call(self, method: Method, target: Any, arguments: Any, keywords: Any) -> Any:
        return self._watch(lambda: method(target, *arguments, **keywords))

    def add(self, items: Any, stream: Any, is_batch: bool) -> range:
        ring = self.buffer()._ring
        added = self._watch(lambda: (ring.extend if is_batch else ring.add)(items, stream))
        return added if is_batch else range(added, added + 1)

    def outdate_copies(self) -> None:
        self._changes += 1
        if self._counter is not None:
            _count(self._counter)[0] = self._changes

    def _watch(self, action: Callable[[], Any]) -> Any:
        """Tells any copies if the action changes which items are stored."""
        buffer = self.buffer()
        ring, ids = buffer._ring, buffer._ring.ids
        try:
            return action()
        finally:
            if buffer._ring is not ring or ring.ids != ids:
                self.outdate_copies()
                if get_worker_info() is None:  # Every copy now knows, so writes need not look.
                    self.is_idle = True


def _count(counter: BufferWrapper) -> memoryview:
    return counter.create_memoryview().cast("q")
