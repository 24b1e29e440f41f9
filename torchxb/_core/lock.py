"""A buffer's lock."""

import os
import threading
import weakref
from typing import Any, NoReturn


class Guard:
    """Holds a lock that is made anew in a forked child, where its owner may no longer exist."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.has_pinned_pages = False
        _guards.add(weakref.ref(self, _guards.discard))


class _Refusal:
    """Pinned memory is not copied on write: a child shares it with its parent, or lacks it."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this buffer's pages are pinned, so a forked process cannot use it: make it with "
            "pin_memory=False, or start the process with 'spawn'"
        )

    def __exit__(self, *_: object) -> None:
        pass


# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
_guards: set[weakref.ref[Guard]] = set()


def _renew_locks() -> None:
    for guard in filter(None, [reference() for reference in list(_guards)]):
        lock: Any = _Refusal() if guard.has_pinned_pages else threading.RLock()
        guard.lock = lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
