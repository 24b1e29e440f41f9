"""A buffer's lock, and the commit that changes its state all at once.

Note [One commit]
Python runs a signal handler only between two bytecodes. So a write first does all that can fail,
where no reader looks, and then makes every visible change (the rows, the pages' head and counts,
and the buffer's cursor) inside one call that runs no bytecode. Whatever a handler raises or saves,
it meets the old state or the new one. The fast paths do this in C and keep the GIL, which keeps
out a fork by another thread too. `commit` does it for every other write. NumPy may release the GIL
there, so it holds a lock that a fork waits for.
"""

import os
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import starmap
from operator import call, setitem
from typing import Any, NoReturn

import numpy as np

from torchxb_kernels.interface import Assignment

_commits = threading.RLock()
_ACQUIRE, _RELEASE = (_commits.acquire,), (_commits.release,)


def commit(assignments: Iterable[Assignment], first: tuple[Any, ...] = (bool,)) -> Any:
    """Makes the `first` call, a C function and its arguments, and then the assignments.

    Returns that call's result. See Note [One commit].
    """
    calls = [_ACQUIRE, first]
    for target, key, value in assignments:
        if type(key) is str:
            calls.append((setattr, target, key, value))
        elif type(key) is list or type(value) is list or type(value) is tuple:
            # NumPy runs signal handlers while it reads a sequence, so it must meet only arrays.
            key = np.array(key, np.int64) if type(key) is list else key
            value = np.asarray(value, target.dtype) if type(target) is np.ndarray else value
            calls.append((setitem, target, key, value))
        else:
            calls.append((setitem, target, key, value))
    calls.append(_RELEASE)
    try:
        return list(starmap(call, calls))[1]
    except BaseException:
        with suppress(RuntimeError):  # It is still held only if one of the calls failed.
            _commits.release()
        raise


class Guard:
    """Holds a lock that is made anew in a forked child, where the thread that held it is gone."""

    def __init__(self, sharer: Any = None) -> None:
        """`sharer` keeps the lock in an attribute `lock` of its own, which is renewed too."""
        self.lock = threading.RLock()
        self.sharer = sharer and weakref.ref(sharer)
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
        if sharer := guard.sharer and guard.sharer():
            sharer.lock = lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_commits.acquire, after_in_parent=_commits.release, after_in_child=_commits.release
    )
    os.register_at_fork(after_in_child=_renew_locks)
