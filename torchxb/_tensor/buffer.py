"""The front for people who write their own training loops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self, Unpack

import numpy as np
import torch
from torch.utils.data import Dataset

from torchxb._core.chunks import in_chunks, regroup
from torchxb._core.options import Backend, Options, OptionValues, Storage
from torchxb._core.stats import Stats
from torchxb._core.values import as_array, whole_number
from torchxb._io.archive import FilePath
from torchxb._store.store import Store
from torchxb._tensor.datasets import d4rl_chunks, minari_chunks
from torchxb._tensor.moments import Scale, mean_std
from torchxb._tensor.ring import Ring
from torchxb_kernels.interface import Refs


class TensorBuffer(Ring, Dataset[Any]):
    """A ring of compressed items: tensors, arrays, or nested dicts of them.

    The first item fixes the fields, with their shapes and dtypes. A field `next_x` shares its
    frames with the field `x`. One thread may add while others read.

    :param capacity: How many items are kept. After that each new one replaces the oldest
    :param device: Where batches are delivered. It may be assigned later
    :param streams: How many environments take turns: item `i` belongs to stream `i % streams`
    :param seed: For sampling. None draws one from the system
    :param codec: `auto`, `none`, `rle`, `lz4`, `zstd` or `gzip`, with any level after a slash;
        or a dict of these by field, with nested keys joined by `/`
    :param backend: Who decodes: `auto`, `native`, `numpy`, `torch`, `triton`, `nvcomp` or `metal`
    :param storage: `host`, or `device` to keep the compressed pages in device memory too
    :param pin_memory: False keeps the pages pageable on CUDA
    :param max_bytes: A budget: an `add` or `extend` that would pass it raises MemoryError
    """

    __module__ = "torchxb"

    def __init__(
        self,
        capacity: int,
        *,
        device: torch.device | str = "cpu",
        streams: int = 1,
        seed: int | None = None,
        codec: str | Mapping[str, str] = "auto",
        backend: Backend = "auto",
        storage: Storage = "host",
        pin_memory: bool | None = None,
        max_bytes: float | None = None,
    ) -> None:
        self.device = device
        store = Store(Options(codec, backend, storage, pin_memory, max_bytes), self.device)
        self._set_up(store, capacity, streams, seed)

    def __repr__(self) -> str:
        fields = self._schema.names if self._schema else []
        return f"TensorBuffer({len(self):,} of {self._capacity:,} items, fields={fields})"

    def add(self, item: Any) -> None:
        """Stores a copy of one item. If it raises, nothing has changed."""
        self._insert(item, False)

    def extend(self, batch: Any) -> None:
        """Stores the items along the first axis of `batch`: all of them, or if it raises, none."""
        self._insert(batch, True)

    def sample(self, n: int) -> Any:
        """`n` items, drawn uniformly with replacement."""
        n = whole_number("n", n, 0)
        with self._store.guard.lock:
            return self._read(self._randint(self._filled(), n))

    def sample_sequences(
        self, n: int, length: int, boundary: str | Sequence[str] | None = "done"
    ) -> Any:
        """`n` windows of consecutive items of one stream, as fields shaped `(n, length, ...)`.

        :param boundary: The field, or fields, that mark an episode's last item. Only a window's
            last item may have one set. With None, windows cross episodes
        """
        n, length = whole_number("n", n, 0), whole_number("length", length, 1)
        names = [boundary] if isinstance(boundary, str) else boundary or []
        with self._lock:
            self._filled()
            flags = {name: self._flags(name) for name in names}
            return self._fetch(self._windows.draw(n, length, self._live, flags, self._randint))

    def minibatches(self, n: int, *, drop_last: bool = False) -> Iterator[Any]:
        """One shuffled epoch of the items stored now, `n` at a time.

        An item that is overwritten before its turn gives way to the one that replaced it.
        """
        n = whole_number("n", n, 1)
        with self._lock:
            rows = np.random.Generator(self._bits).permutation(len(self))
        end = len(rows) - n + 1 if drop_last else len(rows)
        return (self._fetch(rows[start : start + n]) for start in range(0, end, n))

    def __getitem__(self, index: Any) -> Any:
        """Items by age, from 0 for the oldest. Takes an integer, a slice, integers or a mask."""
        with self._lock:
            return self._fetch(self._ids(index))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """For a DataLoader: a list of items, decoded in one call."""
        with self._lock:
            columns = [
                column.unbind() for column in self._tensors(self._ids(indices) % self._capacity)
            ]
        return [self._fixed_schema.nest(item) for item in zip(*columns, strict=True)]

    def stats(self) -> Stats:
        """The buffer's size now and when full, and each field's codec and back end."""
        with self._lock:
            named = self._named_columns()
            return self._store.stats(self._columns, named, len(self), self._capacity, self._device)

    def mean_std(self, field: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean and standard deviation of each element of a field, as stored, on the CPU."""
        with self._lock:
            self._filled()
            c = self._fixed_schema.column_of(field)
            return mean_std(self._fixed_schema.leaves[c], self._columns[c], len(self))

    def normalize(self, field: str, mean: Any, std: Any = 1.0) -> None:
        """From now on delivers `(value - mean) / std` for a field and its `next_` twin.

        What is stored stays as it is. A `mean` of None turns this off.
        """
        with self._lock:
            schema = self._fixed_schema
            twins = schema.twins_of(schema.column_of(field))
            kept = {c: scale for c, scale in self._scales.items() if c not in twins}
            added = {} if mean is None else {c: Scale(schema.leaves[c], mean, std) for c in twins}
            self._scales = kept | added

    def converted(
        self,
        capacity: int | None = None,
        *,
        streams: int | None = None,
        boundary: str | None = None,
        device: torch.device | str | None = None,
        **options: Unpack[OptionValues],
    ) -> Self:
        """A copy with another capacity, stream count or options, holding the newest items.

        :param boundary: With other `streams`, the old ones are laid end to end and cut into the
            new ones. This field is then set wherever an item loses its successor
        """
        with self._lock:
            chosen: dict[str, Any] = {**asdict(self._store.options), **options}
            copy = type(self)(
                self._capacity if capacity is None else capacity,
                device=self._device if device is None else device,
                streams=self._streams if streams is None else streams,
                **chosen,
            )
            copy._bits.state, copy._scales = self._bits.state, self._scales
            if self._schema is None:
                return copy
            if boundary is not None:
                self._flags(boundary)
            kept = self._live[-copy.capacity :]
            order, is_cut = regroup(len(kept), self._streams, copy.streams)
            copy.extend(self._stored(order[:0]))
            item_bytes = sum(column.nbytes for column in self._columns) // self._capacity
            for chunk in in_chunks(len(order), item_bytes, "Converting"):
                copy.extend(self._stored((kept.start + order[chunk]) % self._capacity))
        if boundary is not None:
            leaf = self._schema.leaves[self._schema.column_of(boundary)]
            copy._flags(boundary)[np.flatnonzero(is_cut)] = leaf.convert(np.ones(leaf.shape))
        return copy

    @classmethod
    def from_d4rl(cls, source: Any, *, capacity: int | None = None, **options: Any) -> Self:
        """Reads D4RL's arrays, a chunk at a time, from a dict or an `.npz` or HDF5 file.

        The fields are `observations`, `next_observations`, `actions`, `rewards`, `terminals` and
        `timeouts`. If the source has no `next_observations`, a row whose successor it lacks is
        left out, unless that row is terminal.

        :param capacity: By default just enough. With less, the newest transitions are kept
        :param options: The constructor's
        """
        with d4rl_chunks(source) as (count, chunks):
            return cls._from_chunks(count if capacity is None else capacity, chunks, options)

    @classmethod
    def from_minari(cls, dataset: Any, *, capacity: int | None = None, **options: Any) -> Self:
        """Reads a Minari dataset, or the id of one on this machine, into `from_d4rl`'s fields."""
        count, chunks = minari_chunks(dataset)
        return cls._from_chunks(count if capacity is None else capacity, chunks, options)

    @classmethod
    def _from_chunks(cls, capacity: int, chunks: Iterator[Any], options: dict[str, Any]) -> Self:
        buffer = cls(capacity, **options)
        for chunk in chunks:
            buffer.extend(chunk)
        return buffer

    def save(self, path: FilePath) -> None:
        """Writes exactly `path`, still compressed. If it raises, an older file there is whole."""
        self._save(path)

    @classmethod
    def load(cls, path: FilePath, device: torch.device | str = "cpu") -> Self:
        """Reads what `save` wrote. It runs nothing from the file, and damage raises FormatError."""
        return cls._load(path, device)[0]

    def _flags(self, name: str) -> Any:
        column = self._named_columns().get(name)
        if column is None or column.size != self._capacity:
            raise ValueError(
                f"boundary={name!r} must name a field with one value an item, or be None. "
                f"The fields are {self._fixed_schema.names}"
            )
        return column

    def _ids(self, index: Any) -> Refs:
        live = self._live
        if isinstance(index, slice):
            picked = live[index]
            return np.arange(picked.start, picked.stop, picked.step)
        ages = as_array(index)
        if ages.dtype == np.bool_ and ages.shape == (len(live),):
            return live.start + np.flatnonzero(ages)
        if isinstance(index, tuple) or (ages.size and ages.dtype.kind not in "iu"):
            raise TypeError(
                f"index with an integer, a slice, integers or a mask of {len(live)}, not {index!r}"
            )
        for age in (int(ages.min()), int(ages.max())) if ages.size else ():
            if not -len(live) <= age < len(live):
                raise IndexError(f"index {age} is out of range for a buffer of {len(live)} items")
        return live.start + ages.astype(np.int64) % max(len(live), 1)
