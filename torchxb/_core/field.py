"""One compressed field: its pages, and the encoder that fills them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchxb._core.codecs import Codec, expand
from torchxb._core.layout import LayoutFinder
from torchxb._core.lock import Guard
from torchxb._core.pages import Allocate, Geometry, Pages
from torchxb._core.values import conform
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import Array, Block, Encoder, EncoderConfig, HostKernels, Refs, Write
from torchxb_kernels.reference.records import read_record, read_stack

_ITEMS_A_CHECK = 1 << 16


@dataclass(frozen=True)
class FieldSpec:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    capacity: int  # in items
    streams: int

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Field:
    """Callers hold `guard.lock`."""

    def __init__(
        self,
        spec: FieldSpec,
        geometry: Geometry,
        codec: Codec,
        kernels: HostKernels,
        guard: Guard,
        allocate: Allocate,
    ) -> None:
        self.spec = spec
        self.codec = codec
        self.kernels = kernels
        self.guard = guard
        self.pages = Pages(spec.shape, spec.dtype.itemsize, geometry, allocate)
        self.items_written = 0
        self._few = 4 * spec.streams  # as many items as may go between two looks at the layout
        self._finder = LayoutFinder(spec.shape, spec.dtype.itemsize)
        self._encoder: Encoder | None = None
        # (items written, head) at the last few page starts, for the recent rate.
        self._marks = deque([(0, self.pages.head)], maxlen=5)

    def codec_in_use(self, refs: Refs) -> str:
        """The codec's name, or for `auto` what it chose for the newest frames of these items."""
        if not self.codec.is_auto:
            return self.codec.label
        table, chosen = self.pages.table, set()
        for stack in (read_stack(table, ref) for ref in refs.tolist()):
            if stack.records[-1]:
                kind = read_record(table, stack.records[-1], stack.frame_bytes).kind
                chosen.add("rle" if kind == Kind.RAW else KINDS[kind].codec)
        return "+".join(sorted(chosen, reverse=True)) or "rle"

    def emptied(self) -> "Field":
        """A successor with no items, which keeps what this one learned of the layout."""
        pages = self.pages
        field = Field(
            self.spec, pages.geometry, self.codec, self.kernels, self.guard, pages.allocate
        )
        field._finder, field._encoder = self._finder, self._encoder
        return field

    def conform(self, name: str, value: Any, rows: tuple[int, ...]) -> Array:
        """`value` as the items for `rows`, along one axis."""
        shape, dtype = rows + self.spec.shape, self.spec.dtype
        if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
            value = conform(name, value, shape, dtype, len(rows))
        items: Array = value if len(rows) == 1 else value.reshape(-1, *self.spec.shape)
        return items

    def encode(
        self, arrays: list[Array], streams: Refs, check: Callable[[int], None] | None = None
    ) -> Block:
        """The first step of an add, which changes nothing that is stored.

        On the way it may tell `check` how many bytes the field would hold so far.
        """
        few = self._few
        if len(streams) <= few:
            return self._encode_run(arrays, streams, self.pages.head)
        # In runs, so that the layout can still be found if the data opens on a still scene.
        data, refs = bytearray(), [list[int]() for _ in arrays]
        while (start := len(refs[0])) < len(streams):
            run = slice(start, start + (few if self._finder.is_unsure else max(few, 32)))
            head = self.pages.head + len(data)
            block = self._encode_run([array[run] for array in arrays], streams[run], head)
            data += block.data
            if check:
                check(self.pages.held_bytes + len(data))
            for column, more in zip(refs, block.refs, strict=True):
                column += more
        return Block(data, refs, 0, 0)

    def _encode_run(self, arrays: list[Array], streams: Refs, head: int) -> Block:
        finder = self._finder
        if finder.is_unsure:
            before = finder.layout
            finder.search(arrays, streams)
            if finder.layout != before:
                self._encoder = None
        # Put aside while it works: a fork from another thread may catch it half updated.
        encoder, self._encoder = self._encoder or self._new_encoder(), None
        block = encoder.encode(arrays, streams, head)
        self._encoder = encoder
        finder.observe(block)
        return block

    def append(self, write: Write) -> Block | None:
        """Tries both steps of an add at once, as `Encoder.append` describes."""
        encoder, finder, items = self._encoder, self._finder, len(write[-1])
        if encoder is None or finder.is_unsure or items > self._few:
            return None
        self._encoder = None
        block = encoder.append(self.pages.table, write)
        self._encoder = encoder
        if block is not None:
            finder.observe(block)
            self.items_written += 0 if block.refs else items
        return block

    def commit(self, block: Block) -> None:
        """The second step. Afterwards the block's references may be written to rows."""
        pages = self.pages
        pages.append(block.data)
        for refs in block.refs:
            pages.retain(refs)
        self.items_written += len(refs)
        if pages.head - self._marks[-1][1] >= pages.page_bytes:
            self._marks.append((self.items_written, pages.head))

    def decode(self, refs: list[Refs], outs: list[Array]) -> None:
        """Decodes each contiguous array of references into its output."""
        if len(refs) == 2 and refs[0].size == refs[1].size:  # side by side they share frames
            self.kernels.decode(self.pages.table, refs, outs, expand)
            return
        for column, out in zip(refs, outs, strict=True):
            self.kernels.decode(self.pages.table, [column], [out], expand)

    def recent_bytes_per_item(self) -> float | None:
        items, head = self._marks[0]
        recent = self.items_written - items
        return (self.pages.head - head) / recent if recent else None

    def restore(self, state: dict[str, Any], live_refs: list[Refs]) -> None:
        """Takes the pages of `Pages.state`. Raises ValueError unless all live items decode."""
        pages = self.pages
        pages.adopt(state)
        span = pages.geometry.span_pages * pages.page_bytes
        columns = [refs.reshape(-1) for refs in live_refs]
        for start in range(0, max(map(len, columns), default=0), _ITEMS_A_CHECK):
            # The columns share most of their stacks, and those most of their records.
            refs = np.sort(np.concatenate([c[start : start + _ITEMS_A_CHECK] for c in columns]))
            refs = refs[np.diff(refs, prepend=0) != 0]
            sound = self.kernels.check(pages.table, refs, span, expand)
            if sound < refs.size:
                raise ValueError(f"the item at {refs[sound]} of {self.spec.name!r} is damaged")
        pages.resume(live_refs)
        self._marks = deque([(0, pages.head)], maxlen=5)

    def _new_encoder(self) -> Encoder:
        spec = self.spec
        config = EncoderConfig(
            shape=spec.shape,
            itemsize=spec.dtype.itemsize,
            streams=spec.streams,
            page_bytes=self.pages.page_bytes,
            reach=self.pages.geometry.reach(spec.item_bytes),
            kind=self.codec.kind,
            compress=self.codec.compressor(),
            layout=self._finder.layout,
            is_auto=self.codec.is_auto,
        )
        return self.kernels.new_encoder(config)
