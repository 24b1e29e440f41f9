"""A buffer's memory in figures: what it holds, what it will hold, and what its budget allows."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from torchxb._core.array import Column, by_stored_field, stored_array
from torchxb._core.cleaner import SLACK_BYTES
from torchxb._core.disk import bytes_in_file
from torchxb._core.errors import warn
from torchxb._core.field import Field
from torchxb._core.stats import format_bytes
from torchxb._store.memory import free_bytes
from torchxb_kernels.format import KINDS
from torchxb_kernels.interface import Block, Refs
from torchxb_kernels.reference.records import read_record, read_stack

_ITEMS_BETWEEN_CHECKS = 128
_SAFE_GROWTH_BYTES = 1 << 26
# A field within both of these is counted and copied in a few milliseconds.
_SMALL_FIELD_BYTES, _SMALL_FIELD_REFS = 1 << 24, 1 << 16


class Budget:
    """Keeps a buffer within `max_bytes`, or with no budget warns if memory is going to run out."""

    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self._items_until_check: float = 0
        # By field name: the state in which it was last counted, and the live bytes that it had.
        self._counted: dict[str, tuple[tuple[int, ...], int]] = {}

    def is_due(self, items: int) -> bool:
        """Whether a write of this many items should be checked."""
        self._items_until_check -= items
        return self._items_until_check < 0 or self.max_bytes is not None

    def check_bytes(self, needed: int) -> None:
        """Refuses a write that needs this many bytes, or a long one as soon as a part does."""
        if self.max_bytes is not None and needed > self.max_bytes:
            raise MemoryError(
                f"this add would take the buffer to {needed:,} bytes or more, and max_bytes is "
                f"{self.max_bytes:,} ({format_bytes(self.max_bytes)}). Nothing was added. Raise "
                "max_bytes, lower the capacity, or try a stronger codec such as 'zstd'."
            )

    def guess_dead_bytes(self, field: Field, block: Block, replaced: list[int]) -> int:
        """About how much cleaning could free once `block` is in place. This reads no record."""
        pages, usage = field.pages, field.pages.usage()
        size, refs, live = pages.memory_bytes, int(usage.refs.sum()), int(usage.live_bytes.sum())
        if size <= _SMALL_FIELD_BYTES and refs <= _SMALL_FIELD_REFS:
            return size + len(block.data) if live < size or any(replaced) else 0
        state, counted = self._counted.get(field.spec.name, ((), 0))
        live -= live * sum(map(bool, replaced)) // max(refs, 1)
        return _worth_freeing(size, counted if state == _state_of(field, replaced) else live)

    def count_dead_bytes(
        self, field: Field, block: Block, replaced: list[int], columns: list[Refs]
    ) -> int:
        """The same figure exactly, for a field that is about to have these references."""
        pages = field.pages
        live = field.cleaner.count_live_bytes(columns, pages.stage(block.data)) - len(block.data)
        self._counted[field.spec.name] = _state_of(field, replaced), live
        return _worth_freeing(pages.memory_bytes, live)

    def warn_if_memory_will_run_out(
        self, fields: Collection[Field], plain: int, used: float
    ) -> None:
        """`plain` is the size of the plain columns, and `used` the share of their rows in use."""
        self._items_until_check = _ITEMS_BETWEEN_CHECKS
        fields = [field for field in fields if not field.pages.is_in_directory]
        held = sum(field.held_bytes for field in fields)
        full = sum(field.expected_bytes() for field in fields)
        held, full = held + round(plain * used), full + plain
        if full - held < _SAFE_GROWTH_BYTES:
            return
        self._items_until_check *= 16  # Asking the system takes as long as twenty adds.
        free = free_bytes()
        if full - held > free:
            self._items_until_check = float("inf")
            warn(
                f"At its recent rate this buffer will take {format_bytes(full)} when full, but it "
                f"has {format_bytes(held)} and only {format_bytes(free)} of memory is free. "
                "Lower its capacity, or try a stronger codec such as 'zstd'."
            )


def _worth_freeing(size: int, live: int) -> int:
    """Copying a large field that is nearly all live would take long, and gain next to nothing."""
    return size - live if size - live > (size // 16 if size > _SMALL_FIELD_BYTES else 0) else 0


def _state_of(field: Field, replaced: list[int]) -> tuple[int, ...]:
    """This is the same for two writes only if nothing was committed between them."""
    return id(field), field.head, field.items_written, field.clean_at, len(replaced)


def measure(
    columns: Sequence[Column], items: int, capacity: int, is_ring: bool, is_growing: bool
) -> dict[str, int]:
    """The sizes that `Stats` reports, by their names there."""
    plain = sum(stored_array(column).nbytes for column in columns)
    # Rows that were never written are not resident.
    written = plain * items // capacity
    on_disk = min(sum(bytes_in_file(stored_array(column)) for column in columns), written)
    held, projected = plain * items / capacity - on_disk, float(plain - on_disk)
    for field in by_stored_field(columns):
        in_memory = field.pages.memory_bytes
        held, on_disk = held + in_memory, on_disk + field.held_bytes - in_memory
        projected += _projected_bytes(field, items, is_ring)
    return {
        "raw_bytes": sum(column.nbytes for column in columns) * items // capacity,
        "held_bytes": round(held),
        "projected_bytes": round(held if is_growing else projected),
        "disk_bytes": on_disk,
    }


def _projected_bytes(field: Field, items: int, is_ring: bool) -> float:
    """A field's pages in memory when it is full. For a ring it is their peak over many laps.

    The first SLACK_BYTES of dead records are left out, or they would dwarf a small field.
    """
    pages, capacity, held = field.pages, field.spec.capacity, field.held_bytes
    if pages.is_in_directory:
        return 0
    unused = capacity - max(items, min(field.items_written, capacity))  # A reset keeps old rows.
    growth = unused * (field.recent_bytes_per_item() or held / max(items, 1))
    peak = held + growth
    if is_ring:
        live = max(pages.live_bytes(), field.cleaner.measured_bytes)
        live = round(min(held, live + pages.mapped_bytes) + growth)
        dead = field.cleaner.peak_waste(live)
        if not pages.cleaned_bytes:
            dead = min(dead, pages.estimate_trailing_bytes() - SLACK_BYTES)
        peak = max(peak, live + dead)
    return peak - pages.mapped_bytes


def codec_in_use(field: Field, refs: Refs) -> str:
    """The codec's name, or for `auto` what it chose for the newest frames of these items."""
    if not field.codec.is_auto:
        return field.codec.label
    chosen = set()
    for ref in refs.tolist():
        with suppress(ValueError):  # An item of a file that was not verified may be damaged.
            if (stack := read_stack(field.table, ref)).records[-1]:
                kind = read_record(field.table, stack.records[-1], stack.frame_bytes).kind
                chosen.add(KINDS[kind].codec)
    return "+".join(sorted(chosen, reverse=True)) or "rle"
