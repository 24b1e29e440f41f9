"""Keeps a buffer within `max_bytes`, or with no budget warns if memory is going to run out."""

from collections.abc import Collection

from torchxb._core.errors import warn
from torchxb._core.field import Field
from torchxb._core.stats import format_bytes
from torchxb._store.memory import free_bytes

_ITEMS_BETWEEN_CHECKS = 128
_SAFE_GROWTH_BYTES = 1 << 26


class Budget:
    def __init__(self, max_bytes: int | None) -> None:
        self.max_bytes = max_bytes
        self._items_until_check: float = 0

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

    def warn_if_memory_will_run_out(
        self, fields: Collection[Field], plain: int, used: float
    ) -> None:
        """`plain` is the size of the plain columns, and `used` the share of their rows in use."""
        self._items_until_check = _ITEMS_BETWEEN_CHECKS
        fields = [field for field in fields if not field.pages.is_in_directory]
        held = sum(field.pages.held_bytes for field in fields)
        full = sum(field.spec.capacity * (field.recent_bytes_per_item() or 0) for field in fields)
        held, full = held + round(plain * used), full + plain
        if full - held < _SAFE_GROWTH_BYTES:
            return
        self._items_until_check *= 16  # asking the system takes as long as twenty adds
        free = free_bytes()
        if full - held > free:
            self._items_until_check = float("inf")
            warn(
                f"At its recent rate this buffer will take {format_bytes(full)} when full, but it "
                f"has {format_bytes(held)} and only {format_bytes(free)} of memory is free. "
                "Lower its capacity, or try a stronger codec such as 'zstd'."
            )
