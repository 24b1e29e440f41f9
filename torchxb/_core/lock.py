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
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from operator import setitem
from typing import Any, NoReturn

import numpy as np

from torchxb_kernels.interface import Assignment

_commits = threading.RLock()
_ACQUIRE, _RELEASE = partial(_commits.acquire), partial(_commits.release)
# The columns that running saves have frozen: see Note [Copy on write].
# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
frozen_columns: set[weakref.ref[Any]] = set()


def keep_frozen(array: Any, at: Any) -> None:
    """Lets any save that has frozen this array keep `array[at]`, which is about to be written."""
    for reference in frozen_columns.copy():
        if (frozen := reference()) is not None:
            frozen.keep(array, at)


def commit(assignments: Iterable[Assignment], first: tuple[Any, ...] = (bool,)) -> Any:
    """Makes the `first` call, a C function and its arguments, and then the assignments.

    Returns that call's result. See Note [One commit].
    """
    calls: list[partial[Any]] = [_ACQUIRE, partial(first[0], *first[1:])]
    for target, key, value in assignments:
        if frozen_columns and type(target) is np.ndarray:
            keep_frozen(target, key)
        if type(key) is str:
            calls.append(partial(setattr, target, key, value))
        elif type(key) is list or type(value) is list or type(value) is tuple:
            # NumPy runs signal handlers while it reads a sequence, so it must meet only arrays.
            key = np.array(key, np.int64) if type(key) is list else key
            value = np.asarray(value, target.dtype) if type(target) is np.ndarray else value
            calls.append(partial(setitem, target, key, value))
        else:
            calls.append(partial(setitem, target, key, value))
    calls.append(_RELEASE)
    try:
        return list(map(partial.__call__, calls))[1]
    except BaseException:
        with suppress(RuntimeError):  # It is still held only if one of the calls failed.
            _commits.release()
        raise


class Guard:
    """A store's lock, and what must run under it before the store's columns are used.

    The lock is made anew in a forked child, where the thread that held it is gone.
    """

    def __init__(self, sharer: Any = None) -> None:
        """`sharer` keeps the lock in an attribute `lock` of its own, which is renewed too."""
        self.lock = threading.RLock()
        self.sharer = sharer and weakref.ref(sharer)
        self.has_pinned_pages = False
        # Each is given the columns and the rows to be written. A running save keeps the old ones.
        self.before_write: tuple[Callable[[list[Any], Any], None], ...] = ()
        # Each is given the columns and the index to be read, or None for all their rows.
        self.before_read: tuple[Callable[[list[Any], Any], None], ...] = ()
        self._check: Callable[[], None] | None = None
        _guards.add(weakref.ref(self, _guards.discard))

    def check_on_entry(self, check: Callable[[], None]) -> None:
        """From now on, taking the lock calls `check` first. Nobody may hold the lock yet."""
        self._check = check
        self.renew_lock()

    def renew_lock(self, lock: Any = None) -> None:
        lock = lock or threading.RLock()
        if self._check is not None:
            lock = _CheckedLock(lock, self._check)
        self.lock = lock
        if sharer := self.sharer and self.sharer():
            sharer.lock = self.lock


class _CheckedLock:
    """Hands `with` the lock's own methods, so that no Ctrl-C can land between it and them."""

    def __init__(self, lock: Any, check: Callable[[], None]) -> None:
        self._lock, self._check = lock, check

    @property
    def __enter__(self) -> Any:
        self._check()
        return self._lock.__enter__

    @property
    def __exit__(self) -> Any:
        return self._lock.__exit__


class _Refusal:
    """Pinned memory is not copied on write: a child shares it with its parent, or lacks it."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this buffer's pages are pinned, so a forked process cannot use it: make it with "
            "pin_memory=False, or start the process with 'spawn'"
        )

    def __exit__(self, *_: object) -> None:
        pass


_guards: set[weakref.ref[Guard]] = set()  # Not a WeakSet, as with `frozen_columns`.


def _renew_locks() -> None:
    for guard in filter(None, [reference() for reference in list(_guards)]):
        guard.renew_lock(_Refusal() if guard.has_pinned_pages else None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_commits.acquire, after_in_parent=_commits.release, after_in_child=_commits.release
    )
    os.register_at_fork(after_in_child=_renew_locks)
