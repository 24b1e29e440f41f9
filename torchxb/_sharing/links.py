"""Connects a buffer with the copies of it that reach other processes.

Note [Links]
Every buffer has a link, which says what the buffer is: unshared, the owner of shared items, or a
handle to an owner. A method that touches the items is marked with `on_owner` or `reads`. Usually
the link is idle, and the method simply runs. In a handle the link has the owner run the very same
method, so there is no second implementation to keep in step.

A buffer reaches another process by a fork, or by being pickled by multiprocessing. Either way its
link makes the link of the copy.
"""

import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeAlias, TypeVar, cast

from torchxb._io.mapped import is_sending

Method: TypeAlias = Callable[..., Any]
_Marked = TypeVar("_Marked", bound=Method)

# Every marked method, as it was before marking, by a key that is the same in all processes.
METHODS: dict[str, Method] = {}


class Link:
    """A link that runs every method here. See Note [Links]."""

    is_shared = False

    def __init__(self) -> None:
        self.is_idle = True  # While this is true, marked methods do not call the link.
        self.companions = weakref.WeakValueDictionary[bytes, Any]()

    def attach(self, buffer: Any) -> None:
        """Becomes this buffer's link. It does not keep the buffer alive."""
        self.buffer: Callable[[], Any] = weakref.ref(buffer)
        self.companions, buffer._link = getattr(buffer, "_link", self).companions, self
        _links.add(weakref.ref(self, _links.discard))

    def register(self, companion: Any, make: Callable[[Any], Any]) -> bytes:
        """Notes an object with marked methods of its own, such as a sampler. Returns its key.

        `make` would make an equal one for another buffer.
        """
        key = uuid.uuid4().bytes
        self.companions[key] = companion
        return key

    def call(self, method: Method, target: Any, arguments: Any, keywords: Any) -> Any:
        return method(target, *arguments, **keywords)

    read = call

    def add(self, items: Any, stream: Any, is_batch: bool) -> range:
        """Stores an item or a batch for the buffer, which holds its lock. Returns the ids."""
        raise NotImplementedError

    def prepare_for_copy(self) -> None:
        """Runs in this process, before the buffer reaches another."""

    def for_copy(self, is_forked: bool) -> "Link":
        """The link of that other process's copy. After a fork it runs in the child."""
        return Link()

    def for_pickle(self) -> "Link | None":
        """The link to pickle with the buffer, or None unless multiprocessing is sending it."""
        if get_spawning_popen() is None and not (self.is_shared and is_sending.get()):
            return None
        self.prepare_for_copy()
        return self.for_copy(is_forked=False)


def key_of(method: Method) -> str:
    # The line tells a property's getter from its setter.
    return f"{method.__qualname__}:{method.__code__.co_firstlineno}"


def on_owner(method: _Marked) -> _Marked:
    """Marks a method that must run where the items are. What it takes and returns is pickled."""
    return _marked(method, "call")


def reads(method: _Marked) -> _Marked:
    """Like `on_owner`, for a method that draws or reads items.

    For a handle it runs with the handle's generator. Each batch that it gets from the table is then
    a stand-in, which it must return untouched, and which the handle decodes.
    """
    return _marked(method, "read")


def property_on_owner(inherited: Any) -> Any:
    """Marks both halves of a base class's property."""
    return property(on_owner(inherited.fget), on_owner(inherited.fset))


def _marked(method: _Marked, through: str) -> _Marked:
    METHODS[key_of(method)] = method

    @wraps(method)
    def marked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._link.is_idle:
            return method(self, *arguments, **keywords)
        return getattr(self._link, through)(method, self, arguments, keywords)

    return cast(_Marked, marked)


# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
_links: set[weakref.ref[Link]] = set()


def _attached() -> Iterator[tuple[Link, Any]]:
    for link in filter(None, [reference() for reference in list(_links)]):
        if getattr(buffer := link.buffer(), "_link", None) is link:
            yield link, buffer


def _before_fork() -> None:
    for link, _ in _attached():
        link.prepare_for_copy()


def _after_fork() -> None:
    for link, buffer in list(_attached()):
        link.for_copy(is_forked=True).attach(buffer)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
