"""Encodes an updated field again in order, so that its items go on sharing frames.

Note [Rewritten frames]
An item that is rewritten on its own shares no frames with its neighbours, and starts from a new
key, so it can take ten times the bytes that it would in order. Those bytes are live, so copying
does not free them. Instead, each byte that an update writes pays for a few bytes of the
field to be encoded again, row after row and round and round. What updates can add between two
rounds is then a fraction of the field. The cleaner frees the records that this leaves behind.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from torchxb._core.field_encoder import FieldEncoder
from torchxb._core.field_reader import FieldSpec
from torchxb._core.lock import commit
from torchxb._core.pages import Pages
from torchxb_kernels.interface import Array, Destination, HostKernels, Refs

# How many bytes are encoded again for each byte that an update writes. A field that gains nothing
# from order, such as a latent state, is encoded only enough to notice if that changes.
_PACE, _PACE_WITHOUT_GAIN = 4, 1 / 16
_MOST_OWED_BYTES = 1 << 20  # No work is done while less than this is owed.
# Rows are taken in bands, and within a band one stream after another, so that the encoder needs
# memory for one stream only. Each stream's first item costs a whole stack, so a band is long.
_STEPS_A_BAND, _MOST_ROWS_A_BAND = 128, 1 << 19
_RAW_BYTES_A_SLICE, _ENCODED_BYTES_A_SLICE = 1 << 24, 1 << 21
# To measure some items, they are laid out on one endless page.
_ENDLESS_PAGE = Destination(head=1, shift=44, reach=1 << 31)


class StoredRows(NamedTuple):
    """One field's part of a buffer's items."""

    columns: list[Refs]
    used: int  # The rows from this one on are empty.
    streams_of: Callable[[Refs], Refs]  # It gives the stream of each row.
    read: Callable[[Refs], list[Array]]  # It decodes rows, into an array for each column.


class Reencoder:
    """See Note [Rewritten frames]."""

    def __init__(
        self,
        spec: FieldSpec,
        pages: Pages,
        kernels: HostKernels,
        main_encoder: FieldEncoder,
        encoder: FieldEncoder,
    ) -> None:
        """`main_encoder` is the one for writes. `encoder` is a second, with a single stream."""
        self._spec, self._pages, self._kernels = spec, pages, kernels
        self._main_encoder, self._encoder = main_encoder, encoder
        self._end = 1  # Where the last committed block of `encoder` ends. No block ends at 1.
        self._waiting: Refs = np.zeros(0, np.int64)  # The rest of the band's rows.
        self._next_band = 0  # Its first row.
        self._owed_bytes = 0.0
        self._bytes_in_order = 0.0  # What one column of one item has lately taken in order.

    def follow_update(self, stored: StoredRows, count: int, written: int) -> Iterator[int]:
        """Pays for an update of `count` rows times columns, which took `written` bytes.

        It works a slice at a time, and after each yields how many items it has replaced.
        """
        if self._pages.mapped_bytes > self._pages.memory_bytes:
            return  # This would bring more from the file into memory than it could save.
        in_order = count * self._bytes_in_order
        # Order helps a pair of columns, and a column whose size depends on the order.
        gains = len(stored.columns) > 1 or not math.isclose(written, in_order, rel_tol=0.2)
        self._owed_bytes += written * (_PACE if gains else _PACE_WITHOUT_GAIN)
        values_a_slice = min(
            _RAW_BYTES_A_SLICE // self._spec.item_bytes,
            _ENCODED_BYTES_A_SLICE * count // max(written, 1),
        )
        step = max(1, values_a_slice // len(stored.columns))
        seen = 0
        while self._owed_bytes > _MOST_OWED_BYTES:
            if not len(self._waiting):
                self._waiting = self._band(stored)
            rows, self._waiting = self._waiting[:step], self._waiting[step:]
            size, is_committed = self._encode_again(stored, rows)
            each = size / (len(rows) * len(stored.columns))
            self._bytes_in_order = (self._bytes_in_order + each) / 2
            seen += len(rows)
            # After a whole round, every item is in order and nothing is owed.
            self._owed_bytes = self._owed_bytes - size if seen < stored.used else 0
            yield len(rows) if is_committed else 0

    def _band(self, stored: StoredRows) -> Refs:
        streams = self._spec.streams
        first = self._next_band if self._next_band < stored.used else 0
        least = _RAW_BYTES_A_SLICE // self._spec.item_bytes
        self._next_band = first + min(max(_STEPS_A_BAND * streams, least), _MOST_ROWS_A_BAND)
        rows = np.arange(first, min(self._next_band, stored.used), dtype=np.int64)
        # NumPy sorts numbers of one or two bytes in linear time.
        numbers = stored.streams_of(rows).astype(np.min_scalar_type(streams))
        return rows[numbers.argsort(kind="stable")]

    def _encode_again(self, stored: StoredRows, rows: Refs) -> tuple[int, bool]:
        """Returns the bytes that these items take from now on, and whether they were replaced."""
        columns, pages, encoder, head = stored.columns, self._pages, self._encoder, self._pages.head
        encoder.pass_over(self._end, head)  # It goes on from its last slice, if that was kept.
        encoder.forget_before(pages.floor)
        block = encoder.encode(pages.table, stored.read(rows), np.zeros_like(rows), head)
        # The rows may share more as they are, if the buffer does not know their streams.
        replaced = np.concatenate([column[rows] for column in columns])
        size = self._kernels.move(pages.table, replaced, _ENDLESS_PAGE, []).end
        if len(block.data) > size + size // 4:
            return size, False
        end = pages.stage(block.data)
        self._main_encoder.pass_over(head, end)
        commit(
            [
                *((column, rows, refs) for column, refs in zip(columns, block.refs, strict=True)),
                *pages.count(chain(*block.refs), replaced.tolist(), block.oldest, end),
                (pages, "cleaned_bytes", pages.cleaned_bytes + len(block.data)),
                (self, "_end", end),
            ]
        )
        pages.drop_dead(self._main_encoder.forget_before)
        return len(block.data), True
