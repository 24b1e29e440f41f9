"""Two CUDA devices and an MPS one, for torch without any.

Their tensors are the CPU's, marked. They hold real bytes but report their device, refuse to mix
with others, and count what crosses the bus. An asynchronous read of the host stays in flight until
something waits for it, and fails the test if its source has changed or gone by then.
"""

import ctypes
import os
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchxb._delivery.device import pinning
from torchxb_kernels.device import torch_backend
from torchxb_kernels.format import Kind
from torchxb_kernels.plan import PixelJob, Section, TileJob

CPU = torch.device("cpu")
_WAITS = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__index__", "__array__"}


def device_of(tensor):
    return getattr(tensor, "simulated_on", CPU)


def memory(address, size):
    return np.frombuffer((ctypes.c_uint8 * int(size)).from_address(int(address)), np.uint8)


class Stream:
    def __init__(self, machine):
        self.machine = machine
        self.cuda_stream = id(self)
        self.in_flight = deque()
        self.landed = 0
        self.waited_for = []
        machine.all_streams.append(self)

    def record_event(self, event=None):
        event = event or Event(self, 0)
        event.stream, event.copies = self, self.landed + len(self.in_flight)
        return event

    def query(self):
        return not self.in_flight

    def synchronize(self):
        self.record_event().synchronize()

    def wait_stream(self, other):
        self.waited_for.append(other)
        self.in_flight.append((other.record_event(), None))

    def land(self, count=float("inf")):
        while self.in_flight and self.landed < count:
            source, sent = self.in_flight.popleft()
            self.landed += 1
            if isinstance(source, Event):  # another stream's, which this one waits for
                source.stream.land(source.copies)
                continue
            if isinstance(source, torch.Tensor):  # a download, whose bytes arrive only now
                source.copy_(sent)
                continue
            if isinstance(source, int):  # a kernel's read, which keeps nothing alive
                assert self.machine.is_pinned(source, len(sent)), (
                    "pinned memory was freed while in flight"
                )
                source = memory(source, len(sent))
            assert source.tobytes() == sent, "a copy's source was overwritten while in flight"


@dataclass
class Event:
    stream: Stream
    copies: int

    def query(self):
        assert os.getpid() == self.stream.machine.pid, "a forked child has no CUDA"
        return self.stream.landed >= self.copies

    def synchronize(self):
        assert os.getpid() == self.stream.machine.pid, "a forked child has no CUDA"
        self.stream.machine.syncs += 1
        self.stream.land(self.copies)


class Machine(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current, self.pid = 0, os.getpid()
        self.all_streams = []
        self.streams = [Stream(self), Stream(self)]  # the current one of each GPU
        self.pinned = weakref.WeakSet()  # storages
        self.pins = []  # the current GPU at each
        self.locked_blocks = Counter()  # by size: those in use, and those that torch has cached
        self.refuses_pins = self.is_capturing = False
        self.recorded_streams = []
        self.count_afresh()

    def count_afresh(self):
        self.uploads = []  # the bytes of each
        self.calls = []  # the name of each torch function
        self.syncs = self.triton_launches = self.fetches = 0

    def catch_up(self):
        """Lets the devices finish, as they do by themselves."""
        for stream in self.all_streams:
            stream.land()

    def is_pinned(self, address, size=1):
        return any(0 <= address - s.data_ptr() <= s.nbytes() - size for s in self.pinned)

    def install(self, monkeypatch):
        from torchxb_kernels.device import triton_backend

        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.streams[device.index])
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.is_capturing)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda device: self.catch_up())
        for name, stand_in in [
            ("_cuda_getCurrentRawStream", lambda index: self.streams[index].cuda_stream),
            ("_host_emptyCache", self._empty_host_cache),
        ]:
            monkeypatch.setattr(torch._C, name, stand_in, raising=False)
        monkeypatch.setattr(torch.mps, "synchronize", lambda: None)
        monkeypatch.setattr(torch.cuda, "device", self._selected)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(self))
        monkeypatch.setattr(torch.cuda, "stream", self._on_stream)
        monkeypatch.setattr(torch.Tensor, "record_stream", self.recorded_streams.append)
        monkeypatch.setattr(triton_backend, "Launcher", lambda kernel: _Launcher(self, kernel))
        monkeypatch.setattr(pinning, "device_address", lambda at: self.is_pinned(at) and at)

    @contextmanager
    def _selected(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else device
        before, self.current = self.current, self._resolved(device).index
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _on_stream(self, stream):
        before, self.streams[self.current] = self.streams[self.current], stream
        try:
            yield
        finally:
            self.streams[self.current] = before

    def _resolved(self, device):
        device = torch.device(device)
        if device.type == "cpu" or device.index is not None:
            return device
        return torch.device(device.type, self.current if device.type == "cuda" else 0)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        self.calls.append(name)
        if function == torch.Tensor.device.__get__:
            return device_of(args[0])
        if name == "numpy" and kwargs.get("force"):
            return self._moved(args[0], CPU).numpy(force=True)
        if name == "cpu" or (name == "to" and isinstance(args[1], (str, torch.device))):
            return self._moved(args[0], self._resolved(args[1] if args[1:] else CPU), **kwargs)
        if name == "copy_" and device_of(args[1]) == CPU != device_of(args[0]):
            self._upload(args[1], device_of(args[0]), **kwargs)
            return function(*args)

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {device_of(t) for t in tensors if t.dim() or device_of(t) != CPU}
        assert len(devices) <= 1, f"{name} mixes {devices}"
        device = devices.pop() if devices else CPU
        is_masked = name.endswith("etitem__") and any(t.dtype == torch.bool for t in tensors[1:])
        self.syncs += device != CPU and (name in _WAITS or is_masked)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = self._resolved(kwargs["device"]), CPU
        is_pinned = kwargs.pop("pin_memory", False)
        result = function(*args, **kwargs)
        if name in ("empty", "new_empty", "empty_like") and result.dtype == torch.uint8:
            result.fill_(0xA5)  # so that a byte that no kernel writes shows
        if name in ("tensor", "as_tensor") and device != CPU and not tensors:
            self._upload(result, device)
        if is_pinned:
            self._pin(result)
        return self._marked(result, device)

    def _pin(self, tensor):
        self.pins.append(self.current)
        if self.refuses_pins:
            raise RuntimeError("CUDA error: out of memory\nand advice")
        self.pinned.add(tensor.untyped_storage())
        self.locked_blocks |= self._blocks_in_use()

    def _blocks_in_use(self):
        return Counter(1 << (storage.nbytes() - 1).bit_length() for storage in self.pinned)

    def _empty_host_cache(self):
        self.locked_blocks = self._blocks_in_use()

    @property
    def locked_bytes(self):
        return sum(self.locked_blocks.elements())

    def _moved(self, tensor, device, non_blocking=False):
        if device == device_of(tensor):
            return tensor
        if device == CPU and non_blocking:
            target = torch.full_like(tensor, 77)
            self.streams[device_of(tensor).index].in_flight.append((target, tensor.clone()))
            return target
        if device == CPU:
            self.syncs += 1
            if device_of(tensor).type == "cuda":
                self.streams[device_of(tensor).index].land()
        else:
            self._upload(tensor, device, non_blocking)
        return self._marked(tensor.clone(), device)

    def _upload(self, source, device, non_blocking=False):
        self.uploads.append(source.nbytes)
        is_pinned = source.untyped_storage() in self.pinned
        assert device.type == "cuda" or not (non_blocking or is_pinned), "MPS corrupts such copies"
        if non_blocking and is_pinned:
            array = source.numpy()
            self.streams[device.index].in_flight.append((array, array.tobytes()))
        else:
            self.syncs += 1

    def _marked(self, result, device):
        for tensor in tree_leaves(result) if device != CPU else ():
            if isinstance(tensor, torch.Tensor):
                if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
                    raise TypeError("MPS has no float64")
                tensor.simulated_on = device
        return result


@dataclass
class _Launcher:
    """Does a Triton kernel's work with NumPy and the torch back end."""

    machine: Machine
    kernel: object

    def __post_init__(self):
        self.gpu = None

    def launch(self, programs, *addresses):
        assert programs > 0
        assert all(type(number) is int for number in (programs, *addresses))
        self.gpu = self.machine.current if self.gpu is None else self.gpu
        assert self.gpu == self.machine.current, "a compiled kernel belongs to one GPU"
        with torch._C.DisableTorchFunction():
            if self.kernel.__name__ == "fetch_records":
                self._fetch(programs, *addresses)
            else:
                self._decode(programs, *addresses)

    def _fetch(self, programs, staging, staged_bytes, landing):
        listed = memory(staging + staged_bytes, 24 * (programs + -staged_bytes // 4096))
        jobs = [
            (staging, 0, staged_bytes + listed.size),
            *listed.view(np.int64).reshape(-1, 3).tolist(),
        ]
        self.machine.uploads.append(sum(size for *_, size in jobs))
        self.machine.fetches += 1
        for address, out, size in jobs:
            assert self.machine.is_pinned(address, size), "a GPU cannot read pageable memory"
            assert address % 16 == (landing + out) % 16 == 0
            memory(landing + out, size)[:] = memory(address, size)
            # A record's last sector may reach past the page's head, where an add may still write.
            sent = memory(address, size if address == staging else size - 31).tobytes()
            self.machine.streams[self.gpu].in_flight.append((address, sent))

    def _decode(self, count, plan, first_job, source, out):
        """Makes the offsets count from the lowest address, so that one tensor holds them all."""
        self.machine.triton_launches += 1
        is_pixel = self.kernel.__name__ == "decode_pixels"
        fields = (PixelJob if is_pixel else TileJob)._fields
        end = first_job - plan + 8 * len(fields) * count
        numbers = memory(plan, end).view(np.int64).copy()
        jobs = numbers[(first_job - plan) // 8 :].reshape(count, -1)
        records = jobs[:, fields.index("key" if is_pixel else "raw") :]
        places = np.unique([at // 8 + n for at, many in jobs[:, :2].tolist() for n in range(many)])
        # No record starts a tensor, so the byte before the lowest one can be read.
        lowest = min(
            source + int((records - (records != 0)).min()), out + int(numbers[places].min())
        )
        records += (records != 0) * (source - lowest)
        numbers[places] += out - lowest
        everything = torch.from_numpy(memory(lowest, 1 << 46))
        kind, most = Kind.PIXEL_KEY if is_pixel else Kind.KEY, jobs.max(axis=0).tolist()
        section = Section(kind, first_job - plan, count, most[5], most[1], 3)
        torch_backend.decode(
            section, torch.from_numpy(numbers.view(np.uint8)), everything, everything
        )
