"""What a buffer reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FieldStats:
    """How one field is kept."""

    __module__ = "torchxb"

    codec: str
    """Such as `zstd/3`, or `plain` for a small field in an ordinary array. For `auto`, what it
    chose on a sample of the items: `rle`, `lz4`, `rle+lz4` or `none`."""
    backend: str
    """Who decodes it."""


@dataclass(frozen=True, repr=False)
class Stats:
    """A buffer's size at one moment."""

    __module__ = "torchxb"

    items: int
    """Items stored. A step of four environments is four items."""
    capacity: int
    raw_bytes: int
    """What the stored items would take in plain arrays."""
    held_bytes: int
    """What they take here: pages, indices and small fields."""
    projected_bytes: int
    """What the buffer will hold when full, if items go on as they have lately."""
    fields: dict[str, FieldStats]
    instruction_set: str | None
    """What the native back end runs on, or None without it."""

    @property
    def ratio(self) -> float:
        """How many times smaller than plain arrays the buffer is."""
        return self.raw_bytes / self.held_bytes if self.items else 1.0

    def __repr__(self) -> str:
        fields = "".join(
            f"\n  {name}: {field.codec}, by {field.backend}"
            + (f" ({self.instruction_set})" if field.backend == "native" else "")
            for name, field in self.fields.items()
        )
        return (
            f"Stats({self.items:,} of {self.capacity:,} items: {format_bytes(self.held_bytes)} "
            f"held, {format_bytes(self.raw_bytes)} raw, {self.ratio:.1f}x smaller, "
            f"{format_bytes(self.projected_bytes)} when full{fields})"
        )


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
