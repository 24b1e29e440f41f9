"""The kernels that a route has found so far, for each kind of record that it has met."""

from functools import cached_property
from typing import Protocol

from torchxb_kernels.device import Fetch, Kernels, torch_backend
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.plan import kind_bits


class Backends(Protocol):
    """The part of `choice.Choice` that a route uses. Each call may compile and check a kernel."""

    def kernels(self, codec: str, /) -> Kernels | None: ...

    def fetch(self) -> Fetch | None: ...


class Decoders:
    def __init__(self, backends: Backends) -> None:
        self.kinds = 0  # a bit for each kind that the device is known to decode
        self.by_kind: dict[int, Kernels] = {}  # A section of a plan is known by a kind, too.
        self._backends = backends
        self._by_codec: dict[str, Kernels | None] = {}

    @cached_property
    def copier(self) -> Kernels | None:
        """The back end that puts raw frames in their places. It also runs rle's jobs, if any."""
        kernels = self._backends.kernels("none")
        # Frames that a library decodes need a copier even where no back end offers one.
        self.by_kind |= dict.fromkeys(
            [Kind.RAW, Kind.KEY], kernels or Kernels(torch_backend.decode)
        )
        return kernels

    @cached_property
    def fetch(self) -> Fetch | None:
        return self._backends.fetch()

    def for_codec(self, codec: str) -> Kernels | None:
        if codec not in self._by_codec:
            if kernels := self._backends.kernels(codec):
                self.by_kind |= {kind: kernels for kind in Kind if KINDS[kind].codec == codec}
                self.kinds |= kind_bits(codec)
            self._by_codec[codec] = kernels
        return self._by_codec[codec]

    def look_for(self, unknown_kinds: list[int]) -> bool:
        """Looks for the decoders of these kinds. Returns whether the device now decodes more."""
        before = self.kinds
        for kind in Kind:
            if any(kinds >> kind & 1 for kinds in unknown_kinds):
                self.for_codec(KINDS[kind].codec)
        return self.kinds != before
