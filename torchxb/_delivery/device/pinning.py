"""Pinned host memory, which a GPU can read in place.

Note [Pinned memory outlives its readers]
A kernel that reads pinned memory runs some time after its launch, and torch's allocator does not
know of it. So the pinner keeps each allocation after its array has gone, until the *fence* behind
the last launch has passed. A fence is an event; or, from just before a launch until its event is
recorded, the stream itself, so that Ctrl-C between the two leaves nothing unguarded.

Note [Pinned memory is given back]
Pinned memory cannot be swapped out, and torch caches it for good once it is freed. A ring takes
from that cache what it has just freed, which is quick. When much more has been freed than taken
again, as after `clear` or `del`, torch is told to empty the cache.
"""

import ctypes
import os
import platform
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Protocol, TypeAlias

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from torchxb._core.errors import warn_once

Bytes: TypeAlias = NDArray[np.uint8]

_MOST_CACHED_BYTES = 1 << 24  # or an eighth of what is in use, if that is more


class Fence(Protocol):
    def query(self) -> bool:
        """Whether the work before it is done."""

    def synchronize(self) -> None: ...


class _Loan(weakref.ref[Bytes]):
    """Watches an array that was handed out, and keeps its memory."""

    __slots__ = ("memory",)
    memory: torch.Tensor


class Pinner:
    """Allocates host memory: pinned for `device` if that is a GPU, until that is refused."""

    def __init__(self, device: torch.device | None, is_wanted: bool) -> None:
        self.device = device
        self.last_fence: list[Fence | None] = [None]  # in a list, which the finalizer shares
        self.pinned_bytes = 0
        # Device tensors after `record_stream`. To free one calls CUDA, which a forked child cannot.
        self.recorded: list[weakref.ref[torch.Tensor]] = []
        self._is_wanted = is_wanted
        self._loans: dict[int, _Loan] = {}  # by address
        self._returned: list[_Loan] = []  # those whose arrays have gone
        self._waiting: deque[tuple[Fence | None, _Loan]] = deque()
        self._cached_bytes = 0  # freed to torch's cache, and not taken again
        self._has_finalizer = False
        _pinners.add(weakref.ref(self, _pinners.discard))

    @property
    def pins(self) -> bool:
        return self._is_wanted and self.device is not None and self.device.type == "cuda"

    def allocate(self, size: int) -> Bytes:
        self.release_unread()
        if not self.pins:
            return np.empty(size, np.uint8)
        try:
            with torch.cuda.device(self.device):
                memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        except (AssertionError, RuntimeError) as error:  # the first from a build with no CUDA
            self._is_wanted = False
            reason = str(error).partition("\n")[0]
            warn_once(
                f"Pinning host memory failed ({reason}), so torchxb goes on with pageable "
                "memory, which uploads more slowly. pin_memory=False asks for that."
            )
            return np.empty(size, np.uint8)
        if not self._has_finalizer:  # Not sooner, since a Ctrl-C that lands in one is lost.
            weakref.finalize(self, _release_all, self.last_fence, self._loans).atexit = False
            self._has_finalizer = True
        array: Bytes = memory.numpy()
        # The callback runs no Python, in which a signal handler's exception would be lost.
        loan = _Loan(array, self._returned.append)
        loan.memory = memory
        self._loans[memory.data_ptr()] = loan
        self.pinned_bytes += size
        self._cached_bytes = max(0, self._cached_bytes - size)
        return array

    def is_readable(self, address: int) -> bool:
        """Whether this is an allocation of ours that the current GPU reads at the same address."""
        return address in self._loans and device_address(address) == address

    def release_unread(self, may_wait: bool = False) -> None:
        """Frees the memory of arrays that have gone, once no kernel can still read it."""
        while self._returned:
            self._waiting.append((self.last_fence[0], self._returned.pop()))
        if may_wait and self._waiting and (fence := self.last_fence[0]) is not None:
            fence.synchronize()
        while self._waiting and ((fence := self._waiting[0][0]) is None or fence.query()):
            size = self._loans.pop(self._waiting.popleft()[1].memory.data_ptr()).memory.nbytes
            self.pinned_bytes -= size
            self._cached_bytes += size
        if self._cached_bytes > _MOST_CACHED_BYTES and self._cached_bytes > self.pinned_bytes // 8:
            self._cached_bytes = 0
            _empty_cache()

    def move_to(self, device: torch.device) -> None:
        """Pins for another device from now on. A fence there says nothing of reads from here."""
        if (fence := self.last_fence[0]) is not None:
            fence.synchronize()
        self.device, self.last_fence[0] = device, None

    def leave_to_parent(self) -> None:
        """Runs in a forked child, where waiting for a fence or freeing a loan would call CUDA."""
        if self._loans or self.last_fence[0] is not None:
            _inherited.extend([*self._loans.values(), *self._waiting, self.last_fence[0]])
            _inherited.extend(tensor() for tensor in self.recorded)
            self._loans.clear()
            self._waiting.clear()
            self._returned, self.last_fence[0], self._is_wanted = [], None, False


def may_pin_page(size: int) -> bool:
    """Whether this process would still leave the system, and the user's own pinning, room."""
    return sum(pinner.pinned_bytes for pinner in _living_pinners()) + size <= most_pinned_bytes()


@cache
def most_pinned_bytes() -> int:
    if "microsoft" in platform.release().lower():  # WSL refuses to pin more than about 1 GB.
        return 1 << 28
    return int(psutil.virtual_memory().total) // 4


def device_address(address: int) -> int | None:
    """Where the current GPU sees pinned memory, by the CUDA runtime's word. None if it does not."""
    ask, found = _runtime_function(), ctypes.c_void_p()
    if ask is None or ask(ctypes.byref(found), ctypes.c_void_p(address), 0):
        return None
    return found.value


@cache
def _runtime_function() -> Callable[..., int] | None:
    major = (torch.version.cuda or "").partition(".")[0]
    version = "11.0" if major == "11" else major  # The library of every CUDA 11 has this name.
    name = (
        f"cudart64_{version.replace('.', '')}.dll" if os.name == "nt" else f"libcudart.so.{version}"
    )
    try:
        return ctypes.CDLL(name).cudaHostGetDevicePointer  # torch has loaded it
    except OSError as error:
        warn_once(f"torchxb cannot ask CUDA about pinned pages ({error}), so the host copies them.")
        return None


def _empty_cache() -> None:
    """See Note [Pinned memory is given back]. A torch that is too old for this pins no pages."""
    if empty := getattr(torch._C, "_host_emptyCache", None):
        empty()


def _release_all(last_fence: list[Fence | None], loans: dict[int, _Loan]) -> None:
    """Frees the loans of a pinner that has gone, once their last reader is done."""
    (fence,) = last_fence
    if fence is not None and not fence.query():
        fence.synchronize()
    if sum(loan.memory.nbytes for loan in loans.values()) > _MOST_CACHED_BYTES:
        # The garbage collector may free the pages only after this call. So each one holds a token,
        # and the cache is emptied when the token goes.
        token = np.empty(0)
        weakref.finalize(token, _empty_cache).atexit = False
        while loans:
            if (array := loans.popitem()[1]()) is not None:
                weakref.finalize(array, id, token).atexit = False


# Not a WeakSet: its callback is Python code, and a Ctrl-C that lands in a callback is lost.
_pinners: set[weakref.ref[Pinner]] = set()
_inherited: list[object] = []  # A forked child keeps its parent's pinned memory and events here.


def _living_pinners() -> list[Pinner]:
    return [pinner for reference in list(_pinners) if (pinner := reference()) is not None]


def _leave_all_to_parent() -> None:
    for pinner in _living_pinners():
        pinner.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_to_parent)
