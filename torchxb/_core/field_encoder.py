"""Turns a field's items into blocks of bytes, and keeps looking at how their frames are stacked."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from torchxb._core.codecs import Codec
from torchxb._core.field_reader import FieldSpec
from torchxb._core.filter_choice import new_encoder
from torchxb._core.layout import LayoutFinder
from torchxb._core.pages import Geometry
from torchxb._core.resuming import layout_of, stored_keys
from torchxb_kernels.interface import Array, Block, Encoder, EncoderConfig, HostKernels, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.records import read_stack

_LEAST_ITEMS_A_RUN = 32  # This applies once the layout is known.
_NO_COPIES: Refs = np.zeros((0, 3), np.int64)


class FieldEncoder:
    """Wraps a back end's `Encoder`, and replaces it whenever the layout turns out to be another.

    `encoder` is None while it is at work, so that a child that is forked meanwhile, or a call that
    follows an interruption, makes a new one and never meets one that is half updated.
    """

    def __init__(
        self, spec: FieldSpec, geometry: Geometry, codec: Codec, kernels: HostKernels
    ) -> None:
        self._spec, self._geometry, self._codec, self._kernels = spec, geometry, codec, kernels
        self.finder = LayoutFinder(spec.shape, spec.dtype.itemsize)
        self.encoder: Encoder | None = None
        self.items_a_run = 4 * spec.streams  # The layout is looked at again after this many.

    def encode(
        self,
        table: PageTable,
        arrays: list[Array],
        streams: Refs,
        head: int,
        check: Callable[[int], None] | None = None,
        earlier: Sequence[Refs] = (),
    ) -> Block:
        """Makes a block for the offset `head`. `Field.encode` describes the other arguments."""
        if earlier and self.encoder is None and (newest := int(earlier[-1].max())):
            with suppress(ValueError):  # The item is damaged: see Note [Resuming a stream].
                self.finder.suggest(layout_of(read_stack(table, newest)))
        if len(streams) <= self.items_a_run:
            return self._encode_run(table, arrays, streams, head, earlier)
        # A long write goes in runs, so that the layout is found even if it opens on a still scene.
        data, refs, oldest = bytearray(), [list[int]() for _ in arrays], head
        while (start := len(refs[0])) < len(streams):
            least = 0 if self.finder.is_unsure else _LEAST_ITEMS_A_RUN
            run = slice(start, start + max(self.items_a_run, least))
            items = [array[run] for array in arrays]
            block = self._encode_run(table, items, streams[run], head + len(data), earlier)
            data += block.data
            oldest, earlier = min(oldest, block.oldest), ()
            if check:
                check(len(data))
            for column, more in zip(refs, block.refs, strict=True):
                column += more
        return Block(data, refs, 0, 0, oldest)

    def pass_over(self, head: int, end: int, copies: Refs = _NO_COPIES) -> None:
        """Precedes the commit of bytes that this encoder did not make: see `Encoder.relocate`.

        If that commit then fails, the head is not at `end`, and so the streams start afresh.
        """
        encoder, self.encoder = self.encoder, None
        if encoder is not None:
            encoder.relocate(copies, head, end)
        self.encoder = encoder

    def forget_before(self, floor: int) -> None:
        """Makes sure that no later block links to an offset before `floor`."""
        if self.encoder is not None:
            self.encoder.forget_before(floor)

    def _encode_run(
        self,
        table: PageTable,
        arrays: list[Array],
        streams: Refs,
        head: int,
        earlier: Sequence[Refs],
    ) -> Block:
        finder = self.finder
        if finder.is_unsure:
            before = finder.layout, finder.columns_apart
            try:
                finder.search(arrays, streams)
            finally:
                if (finder.layout, finder.columns_apart) != before:
                    self.encoder = None
        keys = []
        if earlier and len(streams):
            keys = stored_keys(table, self._config(), int(streams[0]), earlier)
        encoder = self.encoder or new_encoder(self._kernels, self._config())
        self.encoder = None
        try:
            block = encoder.encode(arrays, streams, head, keys)
        finally:
            self.encoder = encoder
        finder.observe(block.shifted, block.unrelated)
        return block

    def _config(self) -> EncoderConfig:
        spec = self._spec
        return EncoderConfig(
            shape=spec.shape,
            itemsize=spec.dtype.itemsize,
            streams=spec.streams,
            page_bytes=1 << self._geometry.shift,
            reach=self._geometry.reach(spec.item_bytes),
            kind=self._codec.kind,
            compress=self._codec.compressor(),
            layout=self.finder.layout,
            is_auto=self._codec.is_auto,
            columns_apart=self.finder.columns_apart,
        )
