"""The buffer for people who write their own training loops."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import Dataset
from typing_extensions import Self, Unpack

from torchxb._core import attributes
from torchxb._core.backends import Backend
from torchxb._core.options import Directory, Options, OptionValues, Storage
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._datasets.d4rl import d4rl_batches
from torchxb._datasets.minari import minari_batches
from torchxb._delivery.download import on_host
from torchxb._io import archive, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._io.mapped import send_by_path
from torchxb._sampling.episodes import NO_EPISODES, Episodes
from torchxb._sampling.ids import as_ids, ids_by_age, require_issued, stored_ids
from torchxb._sampling.offsets import Offsets
from torchxb._sampling.randomness import RandomSource
from torchxb._sampling.sequences import draw_windows
from torchxb._sharing.links import Link, on_owner, property_on_owner, reads
from torchxb._store.store import Store, StoreOwner
from torchxb._table.containers import collect
from torchxb._table.fields import Fields, Selection
from torchxb._table.moments import mean_std
from torchxb._table.paths import name_of
from torchxb._table.table import Table
from torchxb._tensor.conversion import copy_newest
from torchxb._tensor.growth import FIRST_CAPACITY
from torchxb._tensor.owner import Owner
from torchxb._tensor.ring import Ring, as_device
from torchxb._tensor.unshared import Unshared
from torchxb_kernels.interface import Refs


class TensorBuffer(StoreOwner, Dataset[Any]):
    """A buffer of compressed items: tensors, arrays and text, or containers of them.

    The first item fixes the fields, with their shapes and dtypes. A field `next_x`, `x_next` or
    `new_x` shares its frames with the field `x`. One thread may add while others read.
    `metadata` is a dict for your own JSON values, which files and copies keep.

    >>> import torch
    >>> from torchxb import TensorBuffer
    >>> buffer = TensorBuffer(1000, seed=0)
    >>> frames = torch.ones(11, 84, 84, dtype=torch.uint8).tril()
    >>> buffer.extend({"obs": frames[:-1], "next_obs": frames[1:], "reward": torch.zeros(10)})
    range(0, 10)
    >>> buffer.add({"obs": frames[0], "next_obs": frames[1], "reward": 1.0})
    10
    >>> len(buffer), buffer[-1]["reward"]
    (11, tensor(1.))
    >>> buffer.sample(32)["obs"].shape
    torch.Size([32, 84, 84])

    :param capacity: How many items are kept. After that each new one replaces the oldest. With
        None the buffer grows, and drops nothing
    :param device: Where batches are delivered, or `auto` for CUDA if there is any. It may be
        assigned later
    :param streams: How many environments there are. Unless `add` or `extend` names an item's
        stream, they take turns: item `i` belongs to stream `i % streams`
    :param seed: The seed for sampling. None takes one from the operating system
    :param codec: `auto`, `none`, `plain`, `rle`, `pixel`, `lz4`, `zstd` or `gzip`, with any level
        after a slash; or a dict of these by field, with nested keys joined by `/`
    :param backend: What decodes: `auto`, `native`, `numpy`, `torch`, `triton`, `nvcomp` or `metal`
    :param storage: `host`, or `device` to keep the compressed pages in device memory too
    :param pin_memory: False keeps the pages pageable on CUDA
    :param max_bytes: A budget: an `add` or `extend` that would pass it raises MemoryError
    :param directory: A folder whose disk holds the compressed pages, in place of memory
    :raises OSError: If no file can be made in `directory`
    :raises TypeError: If `capacity` or `streams` is not a whole number
    :raises ValueError: If a number is out of range, or an option is unknown
    :raises BackendUnavailableError: If the chosen `backend` cannot run on this machine
    """

    __module__ = "torchxb"
    # With slots, `vars(self)` has only what a subclass or a user has set.
    __slots__ = ("_link", "_ring", "_store")
    _link: Link  # It decides where the marked methods run: see Note [Links].
    metadata: dict[str, Any]

    def __init__(
        self,
        capacity: int | None,
        *,
        device: torch.device | str = "cpu",
        streams: int = 1,
        seed: int | None = None,
        codec: str | Mapping[str, str] = "auto",
        backend: Backend = "auto",
        storage: Storage = "host",
        pin_memory: bool | None = None,
        max_bytes: float | None = None,
        directory: Directory = None,
    ) -> None:
        device = as_device(device)
        store = Store(Options(codec, backend, storage, pin_memory, max_bytes, directory), device)
        store.is_growing = capacity is None
        rows = FIRST_CAPACITY if capacity is None else capacity
        self._attach(Ring(Table(store, rows, streams, device), seed))

    def _attach(self, ring: Ring) -> None:
        self._ring, self._store = ring, ring.table.store
        if not hasattr(self, "_link"):
            Unshared().attach(self)
        if not hasattr(self, "metadata"):
            self.metadata = {}

    def share(self) -> Self:
        """Lets the processes that this one starts from now on add, update and read the live items.

        This process goes on holding them. `pickle` and `deepcopy` still give an unshared copy.

        :return: This buffer
        """
        if not self._link.is_shared:
            send_by_path(type(self))
            Owner().attach(self)
        return self

    max_bytes = property_on_owner(StoreOwner.max_bytes)

    @property
    @on_owner
    def capacity(self) -> int | None:
        """How many items the buffer keeps, or None if it keeps all."""
        return None if self._store.is_growing else self._ring.table.capacity

    @property
    def streams(self) -> int:
        """How many environments there are."""
        return self._ring.table.streams

    @property
    def device(self) -> torch.device:
        """Where batches are delivered. It may be assigned."""
        return self._ring.table.device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._ring.table.device = as_device(device)

    @on_owner
    def __len__(self) -> int:
        """How many items are stored."""
        ring = self._ring
        return min(ring.inserted, ring.table.capacity)

    @on_owner
    def __repr__(self) -> str:
        fields = list(self._ring.table.named_columns())
        capacity = f" of {self.capacity:,}" if self.capacity else ""
        return f"TensorBuffer({len(self):,}{capacity} items, fields={fields})"

    @property
    @on_owner
    def ids(self) -> range:
        """The ids of the stored items, oldest first. An id is an insertion number."""
        with self._store.lock:
            return self._ring.ids

    def add(self, item: Any, stream: Any = None) -> int:
        """Stores a copy of one item. If the item is refused, nothing has changed.

        :param item: A tensor, an array, a number, text or None, or these nested in dicts, tuples,
            namedtuples or dataclasses
        :param stream: The number of the stream that it continues. By default `id % streams`
        :return: The item's id
        :raises TypeError: If a value is of a type that cannot be stored, such as a masked array
        :raises ValueError: If the keys, a shape or a value do not fit the fields, or `stream` is
            not in `range(streams)`
        :raises MemoryError: If the buffer would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        item = on_host(item)
        with self._store.lock:
            if not self._link.is_idle:
                return self._link.add(item, stream, is_batch=False)[0]
            return self._ring.add(item, stream)

    def extend(self, batch: Any, stream: Any = None) -> range:
        """Stores copies of several items: all of them, or if one is refused, none.

        :param batch: Like an item, with a leading batch axis on every value, or a list of items
        :param stream: The number of the stream that all the items continue, or an array with one
            for each item, in any order. By default each item's is `id % streams`
        :return: The items' ids
        :raises TypeError: If a value is of a type that cannot be stored, such as a masked array
        :raises ValueError: If the keys, a shape or a value do not fit the fields, or `stream` has
            the wrong length or a number that is not in `range(streams)`
        :raises MemoryError: If the buffer would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        batch = on_host(batch)
        with self._store.lock:
            if not self._link.is_idle:
                return self._link.add(batch, stream, is_batch=True)
            return self._ring.extend(batch, stream)

    @on_owner
    def end_episodes(self, stream: Any = None) -> None:
        """Makes the next item of some streams begin an episode, whatever their flags say.

        :param stream: A stream's number, or several. By default all of them
        :raises TypeError: If `stream` is not made of whole numbers
        :raises ValueError: If a number is not in `range(streams)`
        """
        with self._store.lock:
            self._ring.end_episodes(stream)

    @on_owner
    def episodes(self, boundary: Fields = "auto") -> Sequence[torch.Tensor]:
        """Lists the episodes that are stored now, with those unfinished or partly overwritten.

        :param boundary: As for `sample_sequences`
        :return: For each episode, by its first id, its ids in order, in a tensor on the CPU
        :raises ValueError: If `boundary` does not show where episodes end
        """
        ring = self._ring
        with ring.lock:
            return ring.episodes(boundary).listed(ring.origin) if len(ring) else NO_EPISODES

    @on_owner
    def clear(self) -> None:
        """Drops every item. The fields and their scales stay, and ids do not start again."""
        with self._store.lock:
            self._ring.clear()

    @reads
    def sample(self, n: int, fields: Fields = None, return_ids: bool = False) -> Any:
        """Draws items uniformly, with replacement.

        :param n: How many items to draw
        :param fields: The names of the only fields to decode and return, with nested keys joined
            by `/`. The name of a nested dict stands for all that is in it
        :param return_ids: Whether to return `(batch, ids)`, with the ids in a tensor on the CPU
        :return: A batch nested like an item, of tensors shaped `(n, ...)` on `device`
        :raises ValueError: If the buffer is empty, or has no such field
        """
        n, ring, store = whole_number("n", n, 0), self._ring, self._store
        with store.lock:
            count, chosen = ring.require_items(), ring.table.select(fields)
            # For small items each call counts, so this goes round `randint` and `_read`.
            rows = store.draw(ring.random.generator(), count, n)
            return self._read(rows, chosen, True) if return_ids else ring.table.read(rows, chosen)

    @reads
    def sample_sequences(
        self,
        n: int,
        length: int,
        boundary: Fields = "auto",
        fields: Fields = None,
        return_ids: bool = False,
    ) -> Any:
        """Draws windows of consecutive items of one stream, uniformly and with replacement.

        :param n: How many windows to draw
        :param length: How many items each window has
        :param boundary: What ends an episode. `"auto"` goes by the usual flags, such as `done` and
            `truncated`, and by a `next_` field that the following item does not continue. Or name
            the field, or fields, that mark a last item. `end_episodes` counts either way. With
            None, windows cross episodes
        :param fields: As for `sample`
        :param return_ids: Whether to return `(batch, ids)`, with ids shaped `(n, length)`
        :return: A batch nested like an item, of tensors shaped `(n, length, ...)` on `device`
        :raises ValueError: If no window fits, there is no such field, or `boundary` does not show
            where episodes end
        """
        n, length, ring = whole_number("n", n, 0), whole_number("length", length, 1), self._ring
        with ring.lock:
            ring.require_items()
            chosen = ring.table.select(fields)
            rows = draw_windows(ring.episodes(boundary), n, length, ring.randint)
            return self._read(rows, chosen, return_ids)

    @reads
    def sample_around(self, n: int, offsets: Any, boundary: Fields = "auto") -> tuple[Any, Any]:
        """Draws anchors as `sample` does, and reads each field at its own offsets from them.

        :param n: How many anchors to draw
        :param offsets: For each field to return, steps along the anchor's stream, as in
            `{"obs": [-1, 0], "action": range(16), "task": 0}`. A list adds an axis after the
            batch's, and a single offset does not. An array of shape `(n, k)` has a list for each
            anchor
        :param boundary: As for `sample_sequences`
        :return: `(batch, is_pad)`. An offset past the edge of the anchor's episode, or of what is
            stored, gives the item at that edge. `is_pad` has the batch's keys, and marks those
        :raises TypeError: If an offset is not a whole number, or an array of them has another shape
        :raises ValueError: If the buffer is empty, there is no such field, or `boundary` does not
            show where episodes end
        """
        n, ring = whole_number("n", n, 0), self._ring
        with ring.lock:
            count, checked = (
                ring.require_items(),
                Offsets(ring.table.require_schema(), offsets, (n,)),
            )
            return self._read_around(ring.episodes(boundary), ring.randint(count, n), checked)

    @reads
    def get_around(self, ids: Any, offsets: Any, boundary: Fields = "auto") -> tuple[Any, Any]:
        """Like `sample_around`, for anchors of your choice, such as a `PrioritizedSampler`'s.

        :param ids: The anchors' ids, in any shape
        :param offsets: As for `sample_around`
        :param boundary: As for `sample_sequences`
        :return: `(batch, is_pad)`, whose leading axes are those of `ids`
        :raises IndexError: If an id is gone, or was never issued
        :raises TypeError: If an id or an offset is not a whole number
        :raises ValueError: If there is no such field, or `boundary` does not show the episodes
        """
        ring = self._ring
        with ring.lock:
            rows = ring.rows_of(stored_ids(ids, ring.ids))
            checked = Offsets(ring.table.require_schema(), offsets, rows.shape)
            return self._read_around(ring.episodes(boundary), rows, checked)

    @on_owner
    def _fields_at(self, offsets: Any) -> tuple[Selection, dict[str, str]]:
        """The fields that `offsets` names, and by name each one's dtype and shape in words."""
        with self._store.lock:
            table, schema = self._ring.table, self._ring.table.require_schema()
            chosen = Offsets(schema, offsets, ()).chosen
            leaves = (
                (schema.leaves[c], "normalised " * (c in table.scales)) for c in chosen.columns
            )
            return chosen, {x.name: f"{scaled}{x.dtype} of shape {x.shape}" for x, scaled in leaves}

    def _read_around(self, episodes: Episodes, anchors: Refs, offsets: Offsets) -> tuple[Any, Any]:
        rows, is_pad = offsets.locate(episodes, anchors)
        batch, masks = self._ring.table.gather(rows, offsets.chosen, is_pad)
        return batch, offsets.chosen.nest(masks)

    def minibatches(
        self, n: int, *, drop_last: bool = False, fields: Fields = None, return_ids: bool = False
    ) -> Iterator[Any]:
        """Goes once through the items that are stored now, in a shuffled order.

        An item that is overwritten before its turn gives way to the one that replaced it. The
        workers of a DataLoader all get the same order, so that each can take its share of it.

        :param n: How many items each batch has
        :param drop_last: Whether to leave out a last batch of fewer than `n` items
        :param fields: As for `sample`
        :param return_ids: As for `sample`
        :return: An iterator of batches like those of `sample`. It raises RuntimeError if the buffer
            is cleared before its end
        :raises ValueError: If there is no such field
        """
        n = whole_number("n", n, 1)
        fields = list(fields) if isinstance(fields, Iterator) else fields
        rows, origin = self._shuffled_rows(fields)
        starts = range(0, len(rows) - n + 1 if drop_last else len(rows), n)
        return (self._minibatch(rows[at : at + n], origin, fields, return_ids) for at in starts)

    @reads
    def _shuffled_rows(self, fields: Fields) -> tuple[Refs, int]:
        ring = self._ring
        with ring.lock:
            if ring.table.schema:
                ring.table.select(fields)  # A wrong name is reported before the first batch.
            rows = np.arange(len(ring), dtype=np.int64)
            np.random.Generator(ring.random.common_generator()).shuffle(rows)
            return rows, ring.origin

    @reads
    def _minibatch(self, rows: Refs, origin: int, fields: Fields, return_ids: bool) -> Any:
        ring = self._ring
        with ring.lock:
            if ring.origin != origin:
                raise RuntimeError("the buffer was cleared during minibatches()")
            return self._read(rows, ring.table.select(fields), return_ids)

    def _read(self, rows: Refs, chosen: Selection, return_ids: bool) -> Any:
        batch = self._ring.table.read(rows, chosen)
        return (batch, torch.from_numpy(self._ring.ids_of(rows))) if return_ids else batch

    @reads
    def get(self, ids: Any, fields: Fields = None) -> Any:
        """Reads items by id.

        :param ids: One id, or several in any shape, such as `buffer.ids`
        :param fields: As for `sample`
        :return: A batch whose leading axes are those of `ids`
        :raises IndexError: If an id is gone, or was never issued
        :raises TypeError: If an id is not a whole number
        :raises ValueError: If there is no such field
        """
        ring = self._ring
        with ring.lock:
            rows = ring.rows_of(stored_ids(ids, ring.ids))
            return ring.table.read(rows, ring.table.select(fields))

    @on_owner
    def update(self, ids: Any, values: Any, *, stored_units: bool = False) -> None:
        """Replaces some fields of stored items: all that is given, or if it is refused, nothing.

        An id that is gone is skipped. Of an id that is given twice, the last value counts.

        :param ids: One id, or several in any shape, such as those of `sample_sequences`
        :param values: A dict of the fields to replace, nested or with keys joined by `/`. Each has
            the leading axes of `ids`. A field's `next_` partner is left alone
        :param stored_units: Says that the values are as `add` takes them, and not normalised as
            reading gives them. A field that `normalize` has been given needs this
        :raises TypeError: If an id is not a whole number, or a value is not made of plain numbers
        :raises ValueError: If an id was never issued, there is no such field, a value does not fit
            its field and the ids, or a field is normalised and `stored_units` is not set
        :raises MemoryError: If the buffer would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        ring, ids, values = self._ring, as_ids(ids), on_host(values)
        with ring.lock:
            require_issued(ids, ring.ids, ValueError)
            if not stored_units:
                _refuse_normalized(ring.table, values)
            ring.update(ids, ring.table.require_schema().flatten_some(values, ids.shape))

    @on_owner
    def __setitem__(self, index: Any, items: Any) -> None:
        """Replaces whole items by age. They keep their ids, their streams and their priorities.

        :param index: An integer, a slice, integers or a boolean mask
        :param items: One item for an integer, and otherwise a batch
        :raises IndexError: If an index is out of range
        :raises TypeError: If the index is of any other kind, or a value is not plain numbers
        :raises ValueError: If the keys, a shape or a value do not fit the fields and the index, or
            a field is normalised
        :raises MemoryError: If the buffer would pass `max_bytes`
        :raises OSError: If the disk of `directory` is full
        """
        ring = self._ring
        with ring.lock:
            ids, schema = ids_by_age(index, ring.ids), ring.table.require_schema()
            _refuse_normalized(ring.table, items)
            values = schema.flatten_some(items, ids.shape)
            if missing := [name for c, name in enumerate(schema.names) if c not in values]:
                raise ValueError(
                    f"{missing[0]!r} is missing: assignment replaces whole items. To replace only "
                    "some fields, call update(ids, values)"
                )
            ring.update(ids, values)

    @reads
    def __getitem__(self, index: Any) -> Any:
        """Reads items by age, from 0 for the oldest.

        :param index: An integer, a slice, integers or a boolean mask
        :return: One item for an integer, and otherwise a batch
        :raises IndexError: If an index is out of range
        :raises TypeError: If the index is of any other kind
        """
        ring = self._ring
        with ring.lock:
            rows = ring.rows_of(ids_by_age(index, ring.ids))
            return ring.table.read(rows, ring.table.select(None))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Reads a DataLoader's batch, decoding it in one call.

        :param indices: The ages of the items
        :return: A list of the items
        """
        batch = TensorBuffer.__getitem__(self, indices)
        chosen = self._ring.table.select(None)  # A handle's table has the owner's fields too.
        tensors: list[Any] = [None] * len(chosen.columns)
        collect(chosen.tree, batch, tensors, True)
        return list(map(chosen.nest, zip(*tensors, strict=True)))

    def seed(self, seed: int | None = None) -> None:
        """Restarts the draws, as if the buffer had been made with this seed.

        In a DataLoader worker this replaces the seed that the worker would derive for itself.

        :param seed: A whole number from 0. None takes one from the operating system
        :raises ValueError: If the seed is negative
        """
        with self._ring.lock:
            self._ring.random = RandomSource(seed)

    @on_owner
    def stats(self) -> Stats:
        """Measures the buffer.

        :return: Its size now and when full, and each field's codec and back end
        """
        with self._ring.lock:
            return self._ring.stats()

    @on_owner
    def mean_std(self, field: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Averages a field over the stored items, before any normalising.

        :param field: The field's name, with nested keys joined by `/`
        :return: The mean and the standard deviation of each element, on the CPU
        :raises ValueError: If the buffer is empty, or has no such field
        :raises TypeError: If the field is complex
        """
        ring, table = self._ring, self._ring.table
        with ring.lock:
            count, schema = ring.require_items(), table.require_schema()
            c = schema.column_of(field)
            return mean_std(schema.leaves[c], table.columns[c], count)

    @on_owner
    def normalize(self, field: str, mean: Any, std: Any = 1.0) -> None:
        """From now on delivers `(value - mean) / std` for a field and its `next_` partner.

        What is stored stays as it is.

        :param field: The field's name, with nested keys joined by `/`
        :param mean: A number, or an array that broadcasts to the field. None turns this off
        :param std: The same for the divisor, which must be above zero
        :raises ValueError: If there is no such field, or `mean` or `std` does not fit it
        :raises TypeError: If the field is complex
        """
        with self._ring.lock:
            self._ring.table.normalize(field, mean, std)

    @on_owner
    def converted(
        self,
        capacity: int | None = None,
        *,
        streams: int | None = None,
        boundary: str | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        **options: Unpack[OptionValues],
    ) -> Self:
        """Copies the newest items to a new buffer. Settings that are left out stay the same.

        Ids start again, and each stream keeps its number unless `streams` differs. A subclass's
        constructor is called, and the copy then gets copies of the attributes that `save` keeps.

        :param capacity: The new buffer's capacity
        :param streams: Its number of streams. If that differs, the old streams are laid end to end
            and cut into the new ones, and an episode ends wherever an item loses its successor
        :param boundary: A flag to set at those items too
        :param device: Where the new buffer delivers batches
        :param seed: Its seed. With None, it goes on from the state of this buffer's generator
        :param options: Other keyword arguments for `TensorBuffer`, such as `codec` and `max_bytes`
        :return: The new buffer
        :raises ValueError: If an option is unknown, `boundary` is not a field of one value, or an
            attribute is not plain data, or is as long as the buffer while items move
        """
        ring, table = self._ring, self._ring.table
        with ring.lock:
            kept = attributes.copied(self, own_attributes(self))
            chosen: dict[str, Any] = {**asdict(self._store.options), **options}
            copy = type(self)(
                self.capacity if capacity is None else capacity,
                device=table.device if device is None else device,
                streams=table.streams if streams is None else streams,
                **chosen,
            )
            if ring.ids.start or (copy.capacity, copy.streams) != (self.capacity, self.streams):
                _refuse_by_item(self, {n: v for n, v in kept.items() if n != "metadata"})
            copy._ring.random = ring.random.copy() if seed is None else RandomSource(seed)
            copy_newest(ring, copy._ring, boundary)
        for name, value in kept.items():
            attributes.assign(copy, name, value)
        return copy

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Any], *, capacity: int | None = None, **options: Any
    ) -> Self:
        """Stores whole episodes, one at a time, and records where each one ends.

        :param episodes: For each episode, a batch of its items, as `extend` takes it
        :param capacity: How many of the newest items to keep. None keeps all, and lets it grow
        :param options: Keyword arguments for `TensorBuffer`, such as `device` and `codec`
        :return: The new buffer. All the items are in stream 0
        :raises TypeError: If `episodes` is one dict, or `extend` refuses a value's type
        :raises ValueError: If an episode does not fit the fields of the first
        """
        if isinstance(episodes, Mapping):
            raise TypeError("episodes is a dict: pass a list with a batch for each episode")
        buffer = cls._from_batches([], capacity, options)
        for episode in episodes:
            buffer.extend(episode, 0)
            buffer.end_episodes()
        return buffer

    @classmethod
    def from_d4rl(
        cls,
        source: Any,
        *,
        capacity: int | None = None,
        episode_length: float | None = None,
        infos: bool = False,
        **options: Any,
    ) -> Self:
        """Reads a flat table of steps, as D4RL, d3rlpy and OGBench write it, a chunk at a time.

        If the source has no `next_observations`, a row whose successor it lacks is left out,
        unless that row is terminal. The manual's page on datasets has the synonyms and the rules.

        :param source: A dict of arrays, or the path of an `.npz` or HDF5 file
        :param capacity: As for `from_episodes`
        :param episode_length: The time limit: an episode that reaches this many rows ends there.
            It is needed if nothing in the source marks time limits, and `math.inf` says that there
            is none
        :param infos: Whether the source's `infos` become fields too
        :param options: Keyword arguments for `TensorBuffer`, such as `device` and `codec`
        :return: A buffer with the fields `observations`, `next_observations`, `actions`,
            `rewards`, `terminals` and `timeouts`, and each other array that has a row for each step
        :raises ValueError: If an array is missing or has the wrong shape, nothing marks time
            limits, or the file is damaged
        :raises ImportError: For an HDF5 file, if h5py is not installed
        """
        return cls._from_batches(d4rl_batches(source, episode_length, infos), capacity, options)

    @classmethod
    def from_minari(
        cls, dataset: Any, *, capacity: int | None = None, infos: bool = False, **options: Any
    ) -> Self:
        """Reads a Minari dataset, an episode at a time.

        :param dataset: A `MinariDataset`, or the id of one on this machine
        :param capacity: As for `from_episodes`
        :param infos: Whether the episodes' `infos` become fields too
        :param options: Keyword arguments for `TensorBuffer`, such as `device` and `codec`
        :return: A buffer with the same fields as `from_d4rl` gives
        :raises ValueError: If the dataset is empty, or steps or observations are missing from it
        :raises ImportError: If Minari is not installed
        """
        return cls._from_batches(minari_batches(dataset, infos), capacity, options)

    @classmethod
    def _from_batches(cls, batches: Iterable[Any], capacity: int | None, options: Any) -> Self:
        buffer = cls(capacity, **options)
        for batch in batches:
            buffer.extend(batch, 0)  # Otherwise a trajectory's rows would take turns.
        buffer.end_episodes()
        return buffer

    @on_owner
    def save(self, path: FilePath) -> None:
        """Writes the buffer to a file, still compressed.

        Attributes that you or a subclass have set are kept, if they are plain data. A subclass
        lists those that its constructor makes again in a class attribute, `not_saved = ("log",)`.

        :param path: The file's name, to which no suffix is added
        :raises OSError: If the file cannot be written. An older file there is then still whole
        :raises ValueError: If an attribute is not plain data, and not listed in `not_saved`
        """
        archive.write(path, self._capture())

    @classmethod
    def load(
        cls,
        path: FilePath,
        device: torch.device | str = "cpu",
        seed: int | None = None,
        mmap: bool = False,
        verify: bool = True,
    ) -> Self:
        """Reads what `save` wrote. It runs no code from the file.

        A subclass's constructor is called only if the class has a `not_saved`.

        :param path: The file's name
        :param device: Where batches are delivered
        :param seed: A new seed for sampling. With None, the saved generator goes on
        :param mmap: Whether to map the file instead, so that it need not fit in memory and
            processes share it. It is never written: new items and updates go to memory
        :param verify: Whether to read and check the whole file now. False, which needs `mmap`,
            skips the checksums and checks each item when it is read
        :return: The buffer as it was saved
        :raises FormatError: If the file is damaged, holds something else, or is of a newer format
        :raises OSError: If the file cannot be read
        """
        if mmap:
            send_by_path(cls)
        return loaded_buffer(cls, *Ring.load(path, device, seed, mmap, verify))

    @on_owner
    def state_dict(self) -> dict[str, torch.Tensor]:
        """Copies all that `save` writes, for a checkpoint that `torch.save` writes.

        :return: A dict that `torch.load` reads with its defaults
        :raises ValueError: If an attribute is one that `save` refuses
        """
        return as_state_dict(self._capture())

    @on_owner
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Becomes the buffer that `load` would give, except that its device and options stay.

        :param state: What `state_dict` returned. It brings its own capacity, streams and codec
        :raises FormatError: If it is anything else, or damaged. Nothing has then changed
        """
        self._restore(*self._from_state_dict(state))

    def _from_state_dict(self, state: Any) -> tuple[Ring, dict[str, Any]]:
        with refusing_damage("this is no buffer's state_dict(), or it is"):
            file = io.BytesIO(state["file"].numpy(force=True))
        return Ring.load(file, self.device, options=self._store.options)

    def _capture(self, **extras: Any) -> dict[str, Any]:
        """What a file holds, with any `extras` that a sampler keeps beside the items."""
        with self._store.lock:
            extras["attributes"] = attributes.dump(self, own_attributes(self))
            return self._ring.capture() | {"extras": extras}

    def _restore(self, ring: Ring, extras: dict[str, Any]) -> None:
        with refusing_damage():
            attributes.restore(self, extras.get("attributes", {}), TensorBuffer, ring.table.device)
        self._attach(ring)

    def __getstate__(self) -> dict[str, Any]:
        own: dict[str, Any] = {"device": str(self.device), "attributes": own_attributes(self)}
        if link := self._link.for_pickle():
            own["link"] = link
        return own if link and link.is_shared else self._ring_state() | own

    @on_owner
    def _ring_state(self) -> dict[str, Any]:
        with self._ring.lock:
            state = self._ring.capture()
        return snapshot.in_memory(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        link = state.get("link") or Unshared()
        link.attach(self)
        if not link.is_shared:
            self._attach(Ring.from_state(state, state["device"]))
        for name, value in state["attributes"].items():
            attributes.assign(self, name, value)


_Buffer = TypeVar("_Buffer", bound=TensorBuffer)


def ring_of(buffer: TensorBuffer) -> Ring:
    """The ring under a buffer, for the rest of the package. Users see only the buffer."""
    return buffer._ring


def own_attributes(buffer: TensorBuffer) -> dict[str, Any]:
    """What a subclass or a user has set on a buffer."""
    every = attributes.attributes_of(buffer)
    return {name: value for name, value in every.items() if name not in TensorBuffer.__slots__}


def as_state_dict(captured: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The bytes of a file in a tensor, so that there is one format and one checked loader."""
    file = io.BytesIO()
    archive.write_to(file, captured)
    return {"file": torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))}


def loaded_buffer(cls: type[_Buffer], ring: Ring, extras: dict[str, Any]) -> _Buffer:
    """A buffer on a ring that was read from a file, with the attributes that were beside it."""
    buffer = cls.__new__(cls)
    buffer._attach(ring)
    if getattr(cls, "not_saved", ()):
        buffer = cls(buffer.capacity, device=buffer.device, streams=buffer.streams)
    buffer._restore(ring, extras)
    return buffer


def _refuse_by_item(buffer: TensorBuffer, values: Mapping[Any, Any], name: str = "") -> None:
    """An attribute with an entry for each item would not line up with a converted buffer."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            _refuse_by_item(buffer, value, name or key)
        shape: Any = [len(value)] if type(value) in (list, deque) else getattr(value, "shape", ())
        if len(shape) and shape[0] and shape[0] in (buffer.capacity, len(buffer)):
            reason = "it is as long as the buffer, whose items move: store it as a field"
            raise attributes.refusal(buffer, name or key, reason)


def _refuse_normalized(table: Table, values: Any) -> None:
    """Values that were read from a normalised field would be stored in the wrong units."""
    schema = table.require_schema()
    for path, _ in schema.by_field("values", values) if table.scales else ():
        if schema.column_of(name_of(path)) in table.scales:
            raise ValueError(
                f"{name_of(path)!r} is normalised when it is read, so what was read cannot be "
                "written back. Leave it out of update(ids, values), or pass values in the units "
                "that add() takes, with update(ids, values, stored_units=True)"
            )
