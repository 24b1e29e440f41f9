"""One compressed field: its pages, and the encoder that fills them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from torchxb._core.codecs import Codec, expand
from torchxb._core.compaction import (
    SLACK_BYTES,
    Compaction,
    allowed_waste,
    is_wasteful,
    return_freed_memory,
)
from torchxb._core.disk import DirectoryError
from torchxb._core.field_reader import FieldReader, FieldSpec
from torchxb._core.layout import LayoutFinder
from torchxb._core.lock import Guard, commit
from torchxb._core.pages import Allocate, Geometry, Pages
from torchxb._core.resuming import layout_of, stored_keys
from torchxb._core.values import conform
from torchxb_kernels.format import KINDS
from torchxb_kernels.interface import (
    Array,
    Assignment,
    Block,
    Encoder,
    EncoderConfig,
    HostKernels,
    Outcome,
    Refs,
    Rows,
)
from torchxb_kernels.reference.records import read_record, read_stack

_ITEMS_A_CHECK = 1 << 16
WRITTEN = int(Outcome.WRITTEN)  # An enum's member takes long to look up.
_REVIEWS_A_LAP = 8
_LEAST_RAW_BYTES_BETWEEN_REVIEWS = 1 << 19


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
    ) -> None:
        self.pages = Pages(spec.shape, spec.dtype.itemsize, geometry, allocate)
        super().__init__(spec, self.pages.table, kernels, guard)
        self.codec = codec
        self.items_written = 0
        self._copied_bytes = 0  # how far compactions have moved the head
        self.review_at = 0  # the value of `items_written` at which `review` is due
        self._measured = 0, 0  # the live bytes as last counted, and until which item to trust that
        self._run_items = (
            4 * spec.streams
        )  # as many items as may go between two looks at the layout
        self._finder = LayoutFinder(spec.shape, spec.dtype.itemsize)
        self._encoder: Encoder | None = None
        self._has_uncommitted_block = False
        # (items written, head) at the last few page starts, for the recent rate.
        self._marks = [(0, self.pages.head)]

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

    def saved_pages(self) -> dict[str, Any]:
        """The `head`, and the `pages` by number, as `restore` takes them. They never change."""
        return self.pages.state()

    def counts_by_page(self, numbers: Refs) -> Refs:
        """What `restore_checked` takes, for a copy that has the pages of these numbers."""
        return self.pages.counts_by_page(numbers)

    def expected_bytes(self) -> float:
        """The size of the pages once the field is full, if items go on as they have lately."""
        return self.spec.capacity * (self.recent_bytes_per_item() or 0)

    @property
    def bytes_encoded(self) -> int:
        """A count that rises by the size of each block committed, and not by compactions."""
        return self.pages.head - self._copied_bytes

    @property
    def columns_apart(self) -> bool:
        """Whether the `next_` column was found to be several steps ahead of its partner."""
        return self._finder.columns_apart

    @property
    def starts_afresh(self) -> bool:
        """Whether the next items can share nothing with the stored ones, as after a load."""
        return self._encoder is None or self._has_uncommitted_block

    def codec_in_use(self, refs: Refs) -> str:
        """The codec's name, or for `auto` what it chose for the newest frames of these items."""
        if not self.codec.is_auto:
            return self.codec.label
        table, chosen = self.pages.table, set()
        for stack in (read_stack(table, ref) for ref in refs.tolist()):
            if stack.records[-1]:
                kind = read_record(table, stack.records[-1], stack.frame_bytes).kind
                chosen.add(KINDS[kind].codec)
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
        self,
        arrays: list[Array],
        streams: Refs,
        check: Callable[[int], None] | None = None,
        earlier: Sequence[Refs] = (),
    ) -> Block:
        """The first step of an add, which changes nothing that is stored.

        On the way it may tell `check` how many bytes it has made so far. The streams take up
        the keys of any `earlier` items: see Note [Resuming a stream].
        """
        if earlier and self._encoder is None and (newest := int(earlier[-1].max())):
            self._finder.suggest(layout_of(read_stack(self.table, newest)))
        few, self._has_uncommitted_block = self._run_items, True
        if len(streams) <= few:
            return self._encode_run(arrays, streams, self.pages.head, earlier)
        # In runs, so that the layout can still be found if the data opens on a still scene.
        data, refs, oldest = bytearray(), [list[int]() for _ in arrays], self.pages.head
        while (start := len(refs[0])) < len(streams):
            run = slice(start, start + (few if self._finder.is_unsure else max(few, 32)))
            head = self.pages.head + len(data)
            items = [array[run] for array in arrays]
            block, earlier = self._encode_run(items, streams[run], head, earlier), ()
            data += block.data
            oldest = min(oldest, block.oldest)
            if check:
                check(len(data))
            for column, more in zip(refs, block.refs, strict=True):
                column += more
        return Block(data, refs, 0, 0, oldest)

    def search_layout_again(self) -> None:
        """Follows a rewrite, whose items may be out of order and so say nothing of the layout."""
        self._finder.forget_misses()

    def _encode_run(
        self, arrays: list[Array], streams: Refs, head: int, earlier: Sequence[Refs]
    ) -> Block:
        finder = self._finder
        if finder.is_unsure:
            before = finder.layout, finder.columns_apart
            try:
                finder.search(arrays, streams)
            finally:
                if (finder.layout, finder.columns_apart) != before:
                    self._encoder = None
        keys = []
        if earlier and len(streams):
            keys = stored_keys(self.table, self._encoder_config(), int(streams[0]), earlier)
        # The encoder is put aside while it works, so that a child forked meanwhile makes a new one.
        encoder = self._encoder or self.kernels.new_encoder(self._encoder_config())
        self._encoder = None
        try:
            block = encoder.encode(arrays, streams, head, keys)
        finally:
            self._encoder = encoder
        finder.observe(block.shifted, block.unrelated)
        return block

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
            encoder = field._encoder
            if encoder is None or field._finder.is_unsure or items > field._run_items:
                return Outcome.DECLINED, {}
            described.append(encoder.describe(field.table, members))
            encoders.append((field, encoder))
        if None in described:
            return Outcome.DECLINED, {}
        try:
            for field, _ in encoders:
                field._encoder = None  # as in `_encode_run`
            outcome, results = field.kernels.append(
                described, columns, values, at, any_shape, streams, cursor_updates
            )
        finally:
            for field, encoder in encoders:
                field._encoder = encoder
        blocks, position = {}, 0
        for shifted, unrelated, block in results:
            field, position = encoders[position][0], position + 1
            field._finder.observe(shifted, unrelated)
            if block is None:
                field.items_written += items
            else:
                blocks[field] = Block._make(block)
        return outcome, blocks

    def stage(
        self, block: Block, replaced: list[int], is_rewrite: bool = False
    ) -> list[Assignment]:
        """Writes a block past the head. The assignments put it in place of the `replaced` items."""
        end = self.pages.stage(block.data)
        counts = self.pages.count(chain(*block.refs), replaced, block.oldest, end)
        return counts + self.tally(block, end, 0, is_rewrite)

    def tally(self, block: Block, end: int, copied: int, is_rewrite: bool) -> list[Assignment]:
        """The assignments that keep the count of items and their recent size, up to head `end`.

        Besides the block's size, a compaction has moved the head by `copied` bytes.
        """
        items, marks = len(block.refs[0]), self._marks
        # Only the bytes of new items count towards the recent rate, so the marks skip all others.
        if skipped := copied + is_rewrite * len(block.data):
            marks = [(count, head + skipped) for count, head in marks]
        assignments: list[Assignment] = [(self, "_has_uncommitted_block", False)]
        if is_rewrite:
            assignments.append((self, "review_at", self.review_at - items))
            if items:  # They may be far smaller than those that were counted.
                assignments.append((self, "_measured", (self._measured[0], 0)))
        else:
            assignments.append((self, "items_written", self.items_written + items))
            if end - marks[-1][1] >= self.pages.page_bytes:
                marks = [*marks[-4:], (self.items_written + items, end)]
        if marks is not self._marks:
            total = self._copied_bytes + copied
            assignments += (self, "_marks", marks), (self, "_copied_bytes", total)
        return assignments

    def commit(self, block: Block) -> None:
        """Appends a block whose references are in no buffer's rows, as the self-check's are."""
        commit(self.stage(block, []))

    def drop_dead_pages(self) -> None:
        self.pages.drop_dead(self._forget_before)

    def review(self, columns: list[Refs]) -> None:
        """Compacts the pages if that is due: see Note [Memory follows live content].

        It does nothing unless `columns` hold all of the field's references.
        """
        pages, spec, items = self.pages, self.spec, self.items_written
        least = _LEAST_RAW_BYTES_BETWEEN_REVIEWS // spec.item_bytes
        self.review_at = items + max(spec.capacity // _REVIEWS_A_LAP, least, 1)
        if pages.held_bytes <= SLACK_BYTES:
            return
        measured, trusted_until = self._measured
        # The estimate is blind to sizes within a page, so it may be too high by about one.
        guess = max(
            pages.estimate_live_bytes() - pages.page_bytes, measured * (items < trusted_until)
        )
        if not is_wasteful(pages, guess) or not pages.are_all_references(columns):
            return
        # The write has succeeded, so if there is no room the next review tries again.
        with suppress(MemoryError, DirectoryError):
            compaction = Compaction(pages, self.kernels, columns, pages.head)
            self._measured = compaction.live_bytes, items + spec.capacity // 2
            if is_wasteful(pages, compaction.live_bytes):
                no_items, end = Block(b"", [[]], 0, 0), compaction.end
                commit(
                    compaction.stage(columns) + self.tally(no_items, end, end - pages.head, True)
                )
                self.finish_compaction(compaction)
        self.drop_dead_pages()

    def finish_compaction(self, compaction: Compaction) -> None:
        """Follows the commit. If it is cut short, the encoder only starts its streams afresh."""
        encoder, self._encoder = self._encoder, None
        if encoder is not None:
            encoder.relocate(compaction.copies, compaction.head, compaction.end)
        self._encoder, held = encoder, self.pages.held_bytes
        self.drop_dead_pages()
        if held > 2 * SLACK_BYTES:
            return_freed_memory()

    def recent_bytes_per_item(self) -> float | None:
        items, head = self._marks[0]
        recent = self.items_written - items
        return (self.pages.head - head) / recent if recent else None

    def projected_bytes(self, items: int, is_ring: bool) -> float:
        """The pages in memory when full. For a ring it is their peak over many laps.

        The first SLACK_BYTES of dead records are left out, or they would dwarf a small field.
        """
        pages, capacity, held = self.pages, self.spec.capacity, self.pages.held_bytes
        if pages.is_in_directory:
            return 0
        unused = capacity - max(items, min(self.items_written, capacity))  # as after a reset
        growth = unused * (self.recent_bytes_per_item() or held / max(items, 1))
        peak = held + growth
        if is_ring:
            live = round(min(held, max(pages.estimate_live_bytes(), self._measured[0])) + growth)
            dead = allowed_waste(pages, live) + live // _REVIEWS_A_LAP  # just before a compaction
            if not self._copied_bytes:
                dead = min(dead, pages.estimate_trailing_bytes() - SLACK_BYTES)
            peak = max(peak, live + dead)
        return peak - pages.mapped_bytes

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
            valid = self.kernels.check(pages.table, refs, span, expand)
            if valid < refs.size:
                raise ValueError(f"the item at {refs[valid]} of {self.spec.name!r} is damaged")
        pages.resume(live_refs)
        self._marks = [(0, pages.head)]
        self.review(live_refs)  # Files of version 1 can be mostly dead pages.

    def restore_checked(self, state: dict[str, Any], numbers: Refs, counts: Refs) -> None:
        """Like `restore`, for the pages and counts of a field that is in use in another process."""
        self.pages.adopt(state)
        self.pages.resume_counted(numbers, counts)
        self._marks = [(0, self.pages.head)]

    def _forget_before(self, floor: int) -> None:
        if self._encoder is not None:
            self._encoder.forget_before(floor)

    def _encoder_config(self) -> EncoderConfig:
        spec = self.spec
        return EncoderConfig(
            shape=spec.shape,
            itemsize=spec.dtype.itemsize,
            streams=spec.streams,
            page_bytes=self.pages.page_bytes,
            reach=self.pages.geometry.reach(spec.item_bytes),
            kind=self.codec.kind,
            compress=self.codec.compressor(),
            layout=self._finder.layout,
            is_auto=self.codec.is_auto,
            columns_apart=self._finder.columns_apart,
        )
