"""lz4 and zstd through nvCOMP's batched C interface, versions 5.2 to 6.

Its Python binding is not used: that one synchronises, and changes from release to release.
"""

import ctypes
import threading
from collections import deque
from ctypes import POINTER, c_char, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple

import torch
from nvidia import libnvcomp

from torchxb_kernels.device import AbsentError, Kernels, rows_of
from torchxb_kernels.format import Kind
from torchxb_kernels.plan import ALIGNMENT, RecordJob, Section

_PREFIXES: dict[int, str] = {
    Kind.LZ4: "nvcompBatchedLZ4Decompress",
    Kind.ZSTD: "nvcompBatchedZstdDecompress",
}


class _Options(ctypes.Structure):
    _fields_ = (("backend", c_int32), ("reserved", c_char * 60))


class _Alignments(ctypes.Structure):
    _fields_ = (("input", c_size_t), ("output", c_size_t), ("scratch", c_size_t))


# The hardware engine of newer GPUs limits a record's size and the memory that it may be in.
_IN_CUDA_KERNELS = _Options(backend=2)


class NvcompError(RuntimeError):
    def __init__(self, function: str, status: int, meaning: str) -> None:
        super().__init__(f"{function} failed with status {status}: {meaning}")
        self.status = status


def prepare(device: torch.device) -> Kernels:
    if device.type != "cuda" or torch.version.hip:
        raise AbsentError("nvCOMP needs an NVIDIA GPU and device='cuda'")
    library = libnvcomp.load_library()
    if library is None:
        raise OSError("nvCOMP is installed, but its library does not load")
    return bind(library)


def bind(library: ctypes.CDLL) -> Kernels:
    codecs = {kind: _Codec(library, prefix) for kind, prefix in _PREFIXES.items()}
    return Kernels(lambda section, *tensors: codecs[section.kind].decode(section, *tensors))


class _Report(NamedTuple):
    """What nvCOMP said of one batch, on its way to the host."""

    arrived: torch.cuda.Event
    statuses: torch.Tensor


class _Codec:
    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._library, self._prefix = library, prefix
        self._lock = threading.Lock()  # all buffers on a device share this object
        self._reports: deque[_Report] = deque()
        self._decompress = self._function(
            "Async", *[c_void_p] * 4, c_size_t, c_void_p, c_size_t, c_void_p, _Options,
            c_void_p, c_void_p,
        )  # fmt: skip
        # Version 6 renamed this one and added a stream.
        sizing = c_size_t, c_size_t, _Options, POINTER(c_size_t), c_size_t
        self._sizes_on_stream = not hasattr(library, prefix + "GetTempSizeAsync")
        if self._sizes_on_stream:
            self._size_scratch = self._function("GetTempSize", *sizing, c_void_p)
        else:
            self._size_scratch = self._function("GetTempSizeAsync", *sizing)

        needs = _Alignments()
        ask = self._function("GetRequiredAlignments", _Options, POINTER(_Alignments))
        ask(_IN_CUDA_KERNELS, needs)
        if needs.input > 1 or max(needs.output, needs.scratch) > ALIGNMENT:
            raise RuntimeError(f"{prefix} wants its memory more aligned than stored records are")

    def decode(
        self, section: Section, plan: torch.Tensor, source: torch.Tensor, out: torch.Tensor
    ) -> None:
        self._read_reports()
        device, count = out.device, section.jobs
        rows = rows_of(section, plan, RecordJob._fields)
        records, sizes, frames, lengths = rows.t().clone(memory_format=torch.contiguous_format)
        records.add_(source.data_ptr())
        frames.add_(out.data_ptr())
        stream, wanted = torch.cuda.current_stream(device), c_size_t()
        sizing = count, section.longest, _IN_CUDA_KERNELS, wanted, count * section.longest
        self._size_scratch(*sizing, *[stream.cuda_stream] * self._sizes_on_stream)
        # torch hands this memory out again only to later work on this same stream.
        scratch = out.new_empty(wanted.value)
        written, statuses = rows.new_empty(count), rows.new_empty(count, dtype=torch.int32)
        self._decompress(
            records.data_ptr(),
            sizes.data_ptr(),
            lengths.data_ptr(),
            written.data_ptr(),
            count,
            scratch.data_ptr(),
            wanted.value,
            frames.data_ptr(),
            _IN_CUDA_KERNELS,
            statuses.data_ptr(),
            stream.cuda_stream,
        )
        on_host = statuses.to("cpu", non_blocking=True)
        self._reports.append(_Report(stream.record_event(), on_host))

    def _read_reports(self) -> None:
        """Raises if an earlier batch failed. Reading this batch's statuses would be a wait."""
        with self._lock:
            while self._reports and self._reports[0].arrived.query():  # type: ignore[no-untyped-call]
                if status := int(self._reports.popleft().statuses.numpy().max()):
                    meaning = f"{self._explain(status)}, so an earlier batch had wrong bytes"
                    raise NvcompError(self._prefix + "Async", status, meaning)

    def _explain(self, status: int) -> str:
        explain = self._library["nvcompGetStatusString"]
        explain.restype = c_char_p
        return str(explain(status).decode())

    def _function(self, suffix: str, *argtypes: Any) -> Any:
        name = self._prefix + suffix
        function = self._library[name]  # a new object, so that nobody else's types are changed

        def check(status: int, *_: Any) -> int:
            if status:
                raise NvcompError(name, status, self._explain(status))
            return status

        function.argtypes, function.restype, function.errcheck = argtypes, c_int32, check  # type: ignore[assignment]
        return function
