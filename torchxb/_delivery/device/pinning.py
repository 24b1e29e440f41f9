"""Host memory that a GPU can read in place.

Note [Pinned memory outlives its readers]
A kernel that reads pinned memory runs some time after its launch, and torch's allocator does not
know of it. So the pinner keeps each allocation after its array has gone, until the *fence* behind
the last launch has passed. A fence is an event; or, from just before a launch until its event is
recorded, the stream itself, so that Ctrl-C between the two leaves nothing unguarded.
"""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._core.errors import warn_once
from torchxb_kernels.device import selected

Bytes: TypeAlias = NDArray[np.uint8]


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
        self._is_wanted = is_wanted
        self._loans: dict[int, _Loan] = {}  # by address
        self._returned: list[_Loan] = []
        self._waiting: deque[tuple[Fence | None, _Loan]] = deque()
        self._has_finalizer = False

    def allocate(self, size: int) -> Bytes:
        self.release_unread()
        if self._is_wanted and self.device is not None and self.device.type == "cuda":
            try:
                with selected(self.device):
                    memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except (AssertionError, RuntimeError) as error:  # the first from a build with no CUDA
                self._is_wanted = False
                reason = str(error).partition("\n")[0]
                warn_once(
                    f"Pinning host memory failed ({reason}), so torchxb goes on with pageable "
                    "memory, which uploads more slowly. pin_memory=False asks for that."
                )
            else:
                if not self._has_finalizer:  # Not sooner, since a Ctrl-C that lands in one is lost.
                    held = self.last_fence, self._loans, os.getpid()
                    weakref.finalize(self, _outlive, *held).atexit = False
                    self._has_finalizer = True
                array: Bytes = memory.numpy()
                # The callback runs no Python, in which a signal handler's exception would be lost.
                loan = _Loan(array, self._returned.append)
                loan.memory = memory
                self._loans[memory.data_ptr()] = loan
                return array
        return np.empty(size, np.uint8)

    def is_readable(self, address: int) -> bool:
        """Whether this is an allocation of ours that the current GPU reads at the same address."""
        return address in self._loans and device_address(address) == address

    def release_unread(self) -> None:
        """Frees the memory of arrays that have gone, unless a kernel may still read it."""
        while self._returned:
            self._waiting.append((self.last_fence[0], self._returned.pop()))
        while self._waiting and ((fence := self._waiting[0][0]) is None or fence.query()):
            del self._loans[self._waiting.popleft()[1].memory.data_ptr()]

    def move_to(self, device: torch.device) -> None:
        """Pins for another device from now on. A fence there says nothing of reads from here."""
        if (fence := self.last_fence[0]) is not None:
            fence.synchronize()
        self.device, self.last_fence[0] = device, None


def device_address(address: int) -> int | None:
    """Where the current GPU sees pinned memory, by the CUDA runtime's word. None if it does not."""
    ask, found = _runtime_function(), ctypes.c_void_p()
    if ask is None or ask(ctypes.byref(found), ctypes.c_void_p(address), 0):
        return None
    return found.value


@cache
def _runtime_function() -> Callable[..., int] | None:
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"cudart64_{major}.dll" if os.name == "nt" else f"libcudart.so.{major}"
    try:
        return ctypes.CDLL(name).cudaHostGetDevicePointer  # torch has loaded it
    except OSError as error:
        warn_once(f"torchxb cannot ask CUDA about pinned pages ({error}), so the host copies them.")
        return None


def _outlive(last_fence: list[Fence | None], loans: Any, owner: int) -> None:
    """Holds the `loans` of a pinner that has gone until their last reader is done."""
    (fence,) = last_fence
    if fence is not None and os.getpid() == owner and not fence.query():  # a fork has no CUDA
        fence.synchronize()
