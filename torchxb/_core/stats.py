"""What a buffer reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FieldStats:
    """How one field is kept. `Stats.fields` has one for each.

    :param codec: Such as `zstd/3`, or `plain` for a small field in an ordinary array. For `auto`,
        what it chose for a sample of the items, with `+` between several
    :param backend: The back end that decodes it
    :param filter: What `auto` does to numbers of two bytes or more before the codec: `table`,
        `gradient` or `planes`, with `+` between several. None if it does nothing

    >>> import numpy as np, torchxb
    >>> buffer = torchxb.TensorBuffer(100, codec="zstd/3", backend="numpy")
    >>> _ = buffer.add({"obs": np.tri(84)})
    >>> buffer.stats().fields["obs"]
    FieldStats(codec='zstd/3', backend='numpy', filter=None)
    """

    __module__ = "torchxb"

    codec: str
    backend: str
    filter: str | None = None


@dataclass(frozen=True, repr=False)
class Stats:
    """A buffer's size at one moment, as its `stats()` returns it.

    :param items: The items stored. A step of four environments is four items
    :param capacity: The most items that the buffer holds
    :param raw_bytes: What the stored items would take in plain arrays
    :param held_bytes: What they take in memory: compressed data, indices and small fields
    :param projected_bytes: The peak of `held_bytes` once full, if items go on as they have lately
    :param fields: Each field's codec and back end, by name
    :param instruction_set: What the native back end runs on, such as `avx2`, or None without it
    :param disk_bytes: What the items take besides, in a `directory` or a mapped file

    >>> import numpy as np, torchxb
    >>> buffer = torchxb.TensorBuffer(1000)
    >>> _ = buffer.extend(np.ones((100, 84, 84), np.uint8))
    >>> stats = buffer.stats()
    >>> stats.items, stats.raw_bytes, stats.ratio > 10
    (100, 705600, True)
    """

    __module__ = "torchxb"

    items: int
    capacity: int
    raw_bytes: int
    held_bytes: int
    projected_bytes: int
    fields: dict[str, FieldStats]
    instruction_set: str | None
    disk_bytes: int = 0

    @property
    def ratio(self) -> float:
        """How many times smaller than plain arrays the buffer is, in memory and on disk."""
        return self.raw_bytes / (self.held_bytes + self.disk_bytes) if self.items else 1.0

    def __repr__(self) -> str:
        fields = "".join(
            f"\n  {name}: {f'{field.filter}, then ' if field.filter else ''}"
            f"{field.codec}, by {field.backend}"
            + (f" ({self.instruction_set})" if field.backend == "native" else "")
            for name, field in self.fields.items()
        )
        on_disk = f"{format_bytes(self.disk_bytes)} on disk, " if self.disk_bytes else ""
        return (
            f"Stats({self.items:,} of {self.capacity:,} items: {format_bytes(self.held_bytes)} "
            f"held, {on_disk}{format_bytes(self.raw_bytes)} raw, {self.ratio:.1f}x smaller, "
            f"{format_bytes(self.projected_bytes)} when full{fields})"
        )


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
