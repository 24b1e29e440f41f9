"""One compressed field: its pages, the encoder that fills them, and the cleaner that frees them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from torchxb._core.cleaner import Cleaner
from torchxb._core.codecs import Codec
from torchxb._core.disk import DirectoryError
from torchxb._core.field_encoder import FieldEncoder
from torchxb._core.field_reader import FieldReader, FieldSpec
from torchxb._core.lock import Guard, commit
from torchxb._core.pages import Allocate, Geometry, Pages
from torchxb._core.reencoder import Reencoder, StoredRows
from torchxb._core.values import conform
from torchxb_kernels.interface import Array, Assignment, Block, HostKernels, Outcome, Refs, Rows

WRITTEN = int(Outcome.WRITTEN)  # Looking up an enum's member would slow every add.


class Field(FieldReader):
    """Holds the frames of a column and of its `next_` partner. Callers hold `guard.lock`."""

    def __init__(
        self,
        spec: FieldSpec,
        geometry: Geometry,
        codec: Codec,
        kernels: HostKernels,
        guard: Guard,
        allocate: Allocate,
        encoder: FieldEncoder | None = None,
    ) -> None:
        self.pages = Pages(spec.shape, spec.dtype.itemsize, geometry, allocate)
        super().__init__(spec, self.pages.table, kernels, guard)
        self.codec = codec
        self._encoder = encoder or FieldEncoder(spec, geometry, codec, kernels)
        self.cleaner = Cleaner(self.pages, kernels, self._encoder, spec.streams)
        self._reencoder: Reencoder | None = None  # The first update makes it.
        self.items_written = 0
        self.clean_at = 0  # The value of `items_written` at which `clean` has work to do.
        self._has_uncommitted_block = False
        self._rewritten_bytes = 0
        # The items written and the bytes that they took, at each of the last few page starts.
        self._marks = [(0, 0)]

    @property
    def head(self) -> int:
        """The offset at which the next bytes will be appended."""
        return self.pages.head

    @property
    def held_bytes(self) -> int:
        """The written part of the pages, in memory or in files."""
        return self.pages.held_bytes

    @property
    def geometry(self) -> Geometry:
        return self.pages.geometry

    def expected_bytes(self) -> float:
        """The size of the pages once the field is full, if items go on as they have lately."""
        return self.spec.capacity * (self.recent_bytes_per_item() or 0)

    def recent_bytes_per_item(self) -> float | None:
        """The mean size of the items that were added to the last few pages, if there are any."""
        items, size = self._marks[0]
        recent = self.items_written - items
        return (self._added_bytes - size) / recent if recent else None

    @property
    def bytes_encoded(self) -> int:
        """A count that rises by the size of each block that a write commits."""
        return self.pages.head - self.pages.cleaned_bytes

    @property
    def _added_bytes(self) -> int:
        return self.bytes_encoded - self._rewritten_bytes - self.pages.page_bytes

    @property
    def starts_afresh(self) -> bool:
        """Whether the next items can share nothing with the stored ones, as after a load."""
        return self._encoder.encoder is None or self._has_uncommitted_block

    def emptied(self) -> "Field":
        """A new field with no items, which keeps what this one has learned of the layout."""
        geometry, allocate = self.pages.geometry, self.pages.allocate
        return Field(
            self.spec, geometry, self.codec, self.kernels, self.guard, allocate, self._encoder
        )

    def conform(self, name: str, value: Any, rows: tuple[int, ...]) -> Array:
        """Checks a value for rows of this shape, and returns its items along one axis."""
        shape, dtype = rows + self.spec.shape, self.spec.dtype
        if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
            value = conform(name, value, shape, dtype, len(rows))
        items: Array = value if len(rows) == 1 else value.reshape(-1, *self.spec.shape)
        return items

    def encode(
        self,
        arrays: list[Array],
        streams: Refs,
        check: Callable[[int], None] | None = None,
        earlier: Sequence[Refs] = (),
    ) -> Block:
        """Encodes the items of a write. Nothing that is stored changes until `stage` is committed.

        A long write calls `check` now and then with the bytes made so far. If there are `earlier`
        items, the streams go on from their keys: see Note [Resuming a stream].
        """
        self._has_uncommitted_block = True
        return self._encoder.encode(self.table, arrays, streams, self.pages.head, check, earlier)

    def pass_over(self, block: Block) -> None:
        """Precedes the commit of a block that another process encoded, to keep our streams."""
        self._encoder.pass_over(self.pages.head, self.pages.head + len(block.data))

    def search_layout_again(self) -> None:
        """Follows a rewrite, whose items may be out of order and so say nothing of the layout."""
        self._encoder.finder.forget_misses()

    @staticmethod
    def append_to_all(
        fields: list[tuple["Field", int]],
        columns: list[Array],
        values: list[Any],
        at: Rows,
        any_shape: int,
        streams: Refs,
        cursor_updates: Sequence[Assignment],
    ) -> tuple[int, dict["Field", Block]]:
        """Tries `HostKernels.append`. Returns its Outcome, and the blocks if that is ENCODED.

        Each field comes with a bit for each of its columns.
        """
        items, described, encoders = len(streams), [], []
        for field, members in fields:
            owner = field._encoder
            encoder = owner.encoder
            if encoder is None or owner.finder.is_unsure or items > owner.items_a_run:
                return Outcome.DECLINED, {}
            described.append(encoder.describe(field.table, members))
            encoders.append((field, owner, encoder))
        if None in described:
            return Outcome.DECLINED, {}
        try:
            for _, owner, _ in encoders:
                owner.encoder = None  # `FieldEncoder` says why.
            outcome, results = field.kernels.append(
                described, columns, values, at, any_shape, streams, cursor_updates
            )
        finally:
            for _, owner, encoder in encoders:
                owner.encoder = encoder
        blocks, position = {}, 0
        for shifted, unrelated, block in results:
            (field, owner, _), position = encoders[position], position + 1
            owner.finder.observe(shifted, unrelated)
            if block is None:
                field.items_written += items
            else:
                blocks[field] = Block._make(block)
        return outcome, blocks

    def stage(
        self, block: Block, replaced: list[int], is_rewrite: bool = False
    ) -> list[Assignment]:
        """Writes a block past the head. The assignments put it in place of the `replaced` items."""
        end, items = self.pages.stage(block.data), len(block.refs[0])
        assignments = self.pages.count(chain(*block.refs), replaced, block.oldest, end)
        assignments.append((self, "_has_uncommitted_block", False))
        if is_rewrite:
            return [
                *assignments,
                (self, "clean_at", self.clean_at - items),
                (self, "_rewritten_bytes", self._rewritten_bytes + len(block.data)),
                (self.cleaner, "trusted_until", 0),  # The new items may be far smaller.
            ]
        mark = self.items_written + items, self._added_bytes + len(block.data)
        if mark[1] - self._marks[-1][1] >= self.pages.page_bytes:
            assignments.append((self, "_marks", [*self._marks[-4:], mark]))
        return [*assignments, (self, "items_written", mark[0])]

    def commit(self, block: Block) -> None:
        """Appends a block whose references are in no buffer's rows, as the self-check's are."""
        commit(self.stage(block, []))

    def drop_dead_pages(self) -> None:
        self.pages.drop_dead(self._encoder.forget_before)

    @contextmanager
    def _housekeeping(self) -> Iterator[None]:
        """The write has succeeded, so it must not fail for lack of room, or for a damaged item.

        A later write tries again, and reading a damaged item reports it.
        """
        with suppress(MemoryError, DirectoryError, ValueError):
            yield
        self.drop_dead_pages()

    def clean(self, columns: list[Refs], is_loading: bool = False) -> None:
        """Does the cleaning that is due, or after a load all of it. `columns` are flat."""
        with self._housekeeping():
            while self.items_written >= self.clean_at:
                self.clean_at = self.cleaner.step(columns, self.clean_at, self.items_written)
            if is_loading:
                self.cleaner.finish_pass(columns)

    def free_bytes(self, columns: list[Refs], count: int) -> None:
        """Cleans at once, until so many bytes of memory are freed or nothing dead is left."""
        with self._housekeeping():
            self.cleaner.shrink_to(columns, max(self.pages.memory_bytes - count, 0))

    def follow_update(self, stored: StoredRows, block: Block) -> None:
        """Follows the commit of a rewrite's `block`: see Note [Rewritten frames]."""
        if self._reencoder is None:
            spec, pages, kernels = self.spec, self.pages, self.kernels
            encoder = FieldEncoder(replace(spec, streams=1), pages.geometry, self.codec, kernels)
            self._reencoder = Reencoder(spec, pages, kernels, self._encoder, encoder)
        values, written = sum(map(len, block.refs)), len(block.data)
        with self._housekeeping():
            for items in self._reencoder.follow_update(stored, values, written):
                self.clean_at -= items
                self.clean(stored.columns)

    def restore_pages(self, head: int, pages: dict[int, Array], uses: Refs) -> None:
        """Takes saved pages, and reads none of them. Raises ValueError if one has a wrong size.

        `uses` counts the references into each page, in the order of the pages' numbers.
        """
        self.pages.restore(head, pages, uses)
        self._marks = [(0, self._added_bytes)]
