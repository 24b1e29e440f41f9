"""The handle that users hold, and pass to their tasks and actors."""

import os
import threading
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch
from typing_extensions import Self

from torchxb._core.backends import Backend, BackendUnavailableError
from torchxb._core.errors import warn_once
from torchxb._core.options import Directory, Options, Storage
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._delivery.download import on_host
from torchxb._io import snapshot
from torchxb._io.archive import refusing_damage
from torchxb._sampling.randomness import RandomSource
from torchxb._sharing.writer import Writer, as_batch, host_options
from torchxb._store.store import Store
from torchxb._table.fields import Fields
from torchxb._table.schema import Schema
from torchxb._tensor.ring import as_device
from torchxb.ray import _folder, _saving
from torchxb.ray._pool import ShardDownError, ShardPool, require_ray
from torchxb.ray._reader import Reader, Request, Select
from torchxb.ray._registry import Registry, Status
from torchxb.ray._rotation import Rotation
from torchxb.ray._shard import Shard

# Shards reserve no CPU, so they start even when the environments have taken them all.
_ACTOR_DEFAULTS = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "max_restarts": -1}


class ShardedBuffer:
    """A ring of compressed items, in Ray actors. Pass it to tasks and actors to write through it.

    Items are as for `TensorBuffer`. Whoever calls `extend` encodes, and whoever samples decodes.

    Once `ray.init` has been called:

    >>> import torch
    >>> from torchxb.ray import ShardedBuffer
    >>> buffer = ShardedBuffer(1000, shards=2, seed=0)
    >>> buffer.extend({"obs": torch.ones(10, 84, 84).tril(), "reward": torch.zeros(10)})
    >>> len(buffer), buffer.sample(32)["obs"].shape
    (10, torch.Size([32, 84, 84]))
    >>> buffer.close()

    :param capacity: How many items all the shards keep together
    :param shards: How many actors share them
    :param device: Where batches are delivered. It may be assigned later
    :param streams: How many environments each writer has
    :param seed: The seed for sampling through this handle. Copies of it draw their own
    :param codec: As for `TensorBuffer`
    :param backend: What decodes, in the process where `sample` is called
    :param storage: Only `host`: the pages are in other processes
    :param pin_memory: As for `TensorBuffer`, where `sample` is called
    :param max_bytes: A budget for all the shards, of which each gets an equal part
    :param directory: A folder on each shard's node, whose disk holds that shard's pages
    :param actor_options: For Ray's `.options()` of each shard, such as `resources` or `memory`
    :raises ValueError: If a number is out of range, or an option is unknown or does not apply
    :raises RuntimeError: If Ray has not been started
    :raises BackendUnavailableError: If the chosen `backend` cannot run on this machine
    """

    __module__ = "torchxb.ray"
    _reader: Reader | None

    def __init__(
        self,
        capacity: int,
        *,
        shards: int,
        device: torch.device | str = "cpu",
        streams: int = 1,
        seed: int | None = None,
        codec: str | Mapping[str, str] = "auto",
        backend: Backend = "auto",
        storage: Storage = "host",
        pin_memory: bool | None = None,
        max_bytes: float | None = None,
        directory: Directory = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        shards = whole_number("shards", shards, 1)
        capacity = whole_number("capacity", capacity, shards)
        streams = whole_number("streams", streams, 1, snapshot.MAX_STREAMS)
        for_shards = Options(codec, backend, storage, pin_memory, max_bytes, directory)
        options = replace(for_shards, directory=None)  # A handle's node need not have the folder.
        if storage != "host":
            raise ValueError("a ShardedBuffer keeps its pages in its shards: use storage='host'")
        if (actor_options or {}).get("max_concurrency", 1) != 1:
            raise ValueError("a shard takes one call at a time: leave out max_concurrency")
        capacities = [(capacity + shard) // shards for shard in range(shards)]
        self._random = RandomSource(seed)
        store = Store(options, as_device(device))  # This refuses a back end that cannot run.
        require_ray()
        pool = ShardPool([], Registry(), [Status()] * shards)
        self._set_up(pool, capacities, streams, options, device)
        self._reader = Reader(pool, capacities, store)
        self._start_shards(actor_options or {}, for_shards.directory)

    def _set_up(
        self,
        pool: ShardPool,
        capacities: list[int],
        streams: int,
        options: Options,
        device: torch.device | str,
    ) -> None:
        self._pool, self._capacities, self._streams = pool, capacities, streams
        self._options, self.device = options, device
        self._schema: Schema | None = None
        # The reader is made on first use, since a writer's machine may lack the learner's device.
        self._reader = None
        self._writer: Writer | None = None
        self._writing = threading.Lock()
        self._name, self._serial = uuid.uuid4().bytes, 0  # These two identify each write.
        self._rotation = Rotation(capacities, streams)

    def _start_shards(self, actor_options: Mapping[str, Any], directory: Directory) -> None:
        pool, options = self._pool, host_options(self._options)
        options["directory"] = directory
        if self._options.max_bytes:
            options["max_bytes"] = max(1, self._options.max_bytes // self.shards)
        actor = ray.remote(Shard).options(**_ACTOR_DEFAULTS | dict(actor_options))
        try:
            for number, capacity in enumerate(self._capacities):
                shard = actor.remote(pool.registry, number, capacity, self._streams, options)
                pool.actors.append(shard)
            ray.get([shard.ping.remote() for shard in pool.actors])
        except BaseException:
            pool.close()
            raise

    @property
    def capacity(self) -> int:
        """How many items all the shards keep together."""
        return sum(self._capacities)

    @property
    def shards(self) -> int:
        """How many actors share the items."""
        return len(self._capacities)

    @property
    def streams(self) -> int:
        """How many environments each writer has."""
        return self._streams

    @property
    def device(self) -> torch.device:
        """Where this handle delivers batches. It may be assigned."""
        return self._device

    @device.setter
    def device(self, device: torch.device | str) -> None:
        self._device = as_device(device)

    def __len__(self) -> int:
        """How many items the shards that are alive hold."""
        with self._pool as pool:
            return sum(pool.statuses[shard].items for shard in pool.ask("ping", pool.live()))

    def __repr__(self) -> str:
        return f"ShardedBuffer({self.capacity}, shards={self.shards})"

    def extend(self, batch: Any, stream: Any = None) -> None:
        """Encodes several items, and returns once shards have stored them.

        :param batch: Like an item, with a leading batch axis on every value
        :param stream: The stream of this writer that all the items continue, or an array with one
            for each item. By default the streams take turns
        :raises TypeError: If a value is masked, or not made of plain numbers. Nothing is stored
        :raises ValueError: If the batch does not fit the fields, or `stream` does not fit the
            batch or `range(streams)`. Nothing is stored
        :raises MemoryError: If a shard would pass its part of `max_bytes`. Any items of the batch
            that were stored before stay, and the message says how many
        :raises RuntimeError: If the buffer is closed, or its shards cannot be reached
        """
        batch = on_host(batch)
        with self._pool as pool, self._writing:
            schema = self._known_schema() or self._propose_schema(batch, stream)
            if schema is None:
                return
            writer = self._writer = self._writer or Writer(schema, self._options, self._streams)
            values, done = schema.flatten(batch, True), 0
            streams = writer.streams_of(len(values[0]), stream)
            while done < len(streams):
                shard, count = self._rotation.next_run(pool.wait_for_live(), len(streams) - done)
                run, self._serial = slice(done, done + count), self._serial + 1
                encoded = writer.encode([value[run] for value in values], streams[run])
                try:
                    call = pool.call(shard, "store", self._name, self._serial, encoded)
                    pool.result(call, is_write=True)
                except ShardDownError:
                    continue
                except MemoryError as error:
                    stored = f"Of this batch, the first {done} items were stored"
                    raise MemoryError(f"{str(error).rstrip('.')}. {stored}") from None
                self._rotation.taken += count
                writer.written += count
                done += count

    def sample(self, n: int, fields: Fields = None) -> Any:
        """Draws items uniformly from all the shards, with replacement.

        :param n: How many items to draw
        :param fields: The only fields to send, decode and return, as for `TensorBuffer.sample`
        :return: A batch nested like an item, of tensors shaped `(n, ...)` on `device`
        :raises ValueError: If the buffer is empty, or has no such field
        :raises RuntimeError: If the buffer is closed, or no shard is left
        """
        n, reader = whole_number("n", n, 1), self._reading()
        select = cache(partial(self._select, fields))
        with self._pool:
            while True:
                reader.refresh()
                request = reader.request(n, self._random.generator(), select)
                if (batch := reader.receive(request, self._device)) is not None:
                    return batch

    def batches(self, n: int, *, prefetch: int = 2, fields: Fields = None) -> Iterator[Any]:
        """Samples endlessly, with the shards packing the next batches while you train.

        :param n: How many items each batch has
        :param prefetch: How many batches are requested ahead
        :param fields: As for `sample`
        :return: An iterator of batches, which raises what `sample` raises
        """
        n, prefetch = whole_number("n", n, 1), whole_number("prefetch", prefetch, 0)
        return self._batches(n, prefetch, cache(partial(self._select, fields)))

    def _batches(self, n: int, prefetch: int, select: Select) -> Iterator[Any]:
        reader, requests = self._reading(), deque[Request]()
        while True:
            with self._pool:
                if not requests:  # From then on, each reply reports its shard's size.
                    reader.refresh()
                while len(requests) <= prefetch:
                    requests.append(reader.request(n, self._random.generator(), select))
                batch = reader.receive(requests.popleft(), self._device)
            if batch is None:
                requests.clear()
            else:
                yield batch

    def seed(self, seed: int | None = None) -> None:
        """Restarts this handle's draws, as if the buffer had been made with this seed.

        :param seed: A whole number from 0. None takes one from the operating system
        :raises ValueError: If the seed is negative
        """
        self._random = RandomSource(seed)

    def stats(self) -> Stats:
        """Measures the buffer.

        :return: The sums over the shards that are alive, and each field's codec and back end
        """
        with self._pool:
            return self._reading().stats(self._known_schema(), self._device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Has every shard write its items to a folder. A shard that dies later restarts from it.

        :param path: The folder, which every node must see. A save that is there is replaced
        :raises OSError: If a file cannot be written. The earlier save is then still whole
        :raises RuntimeError: If a shard is out of reach. The earlier save is then still whole
        """
        with self._pool as pool:
            description = {
                "capacity": self.capacity,
                "streams": self._streams,
                "options": self._options.saved(),
                "random": self._random.state,
                "route": [self._rotation.turn, self._rotation.taken],
            }
            _saving.save(pool, Path(path).expanduser().absolute(), description)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str = "cpu",
        seed: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Starts as many shards as were saved, each of which reads its own file.

        :param path: The folder that `save` wrote, which every node must see
        :param device: Where batches are delivered
        :param seed: A new seed for sampling. With None, the saved generator goes on
        :param actor_options: For Ray's `.options()` of each shard
        :return: A handle to the new shards
        :raises FormatError: If the folder is not a saved buffer, or a file in it is damaged
        :raises OSError: If a file cannot be read
        """
        folder = Path(path).expanduser().absolute()
        index = _folder.read_index(folder)
        with refusing_damage():
            options = Options.from_saved(index["options"])
            schema = index["schema"] and Schema.from_json(index["schema"])
            sizes = {"shards": len(index["files"]), "streams": index["streams"]}
            capacity, saved_by = index["capacity"], str(index["author"])
            random = RandomSource.from_state(index["random"], str(folder))
            turn, taken = (whole_number("route", number, 0) for number in index["route"])
        random = random if seed is None else RandomSource(seed)
        try:
            Store(options, as_device(device))
        except BackendUnavailableError as error:
            warn_once(f"A loaded buffer asks for {options} and gets the defaults: {error}")
            options = Options(options.codec, max_bytes=options.max_bytes)
        buffer = cls(capacity, device=device, actor_options=actor_options, **sizes, **vars(options))
        buffer._random, buffer._rotation.turn, buffer._rotation.taken = random, turn, taken
        try:
            with buffer._pool as pool:
                if schema:
                    pool.registry.propose_schema(schema)
                pool.registry.post_save(str(folder), saved_by)
                pool.ask("restore", range(buffer.shards))
        except BaseException:
            buffer.close()
            raise
        return buffer

    def close(self) -> None:
        """Ends the shards, for every handle. Ray also ends them once no handle is left."""
        self._pool.close()

    def __getstate__(self) -> tuple[Any, ...]:
        settings = self._capacities, self._streams, self._options, str(self._device)
        return self._random.state, self._pool, *settings

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._set_up(*state[1:])
        self._random = RandomSource.from_state(state[0])
        self._random.diverge()
        self._rotation.start_anywhere(np.random.PCG64())

    def _reading(self) -> Reader:
        if self._reader is None:
            self._reader = Reader(self._pool, self._capacities, Store(self._options, self._device))
        return self._reader

    def _known_schema(self) -> Schema | None:
        self._schema = self._schema or self._pool.registry.schema()
        return self._schema

    def _propose_schema(self, batch: Any, stream: Any) -> Schema | None:
        """Fixes the fields for all handles, once this batch is known to be storable."""
        if first := as_batch(None, batch, True, self._options):
            schema, values = first
            Writer(schema, self._options, self._streams).streams_of(len(values[0]), stream)
            self._schema = self._pool.registry.propose_schema(schema)
        return self._schema

    def _select(self, fields: Fields) -> tuple[Schema, list[int]]:
        schema = self._known_schema()
        assert schema is not None, "a writer posts the schema before it sends items"
        return schema, schema.select(fields).columns
