"""The link of a shared TensorBuffer in every process but its owner. See Note [Links]."""

import json
import os
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from torchxb._core.options import Options
from torchxb._delivery.packed import Packed, unpack
from torchxb._sampling.randomness import RandomSource
from torchxb._sharing import channel
from torchxb._sharing.decoder import decoded
from torchxb._sharing.links import Link, Method, key_of
from torchxb._sharing.writer import Writer, as_batch, host_options
from torchxb._store.store import Store
from torchxb._table.moments import Scale
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb._tensor.ring import Ring


def describe(streams: int, schema: Schema | None) -> str:
    """What a handle must know of the owner's table, in text that is equal for equal tables."""
    return json.dumps([streams, schema and schema.to_json()])


class Handle(Link):
    """Encodes what it writes and decodes what it reads, and has the owner do all the rest.

    Its buffer has a ring with no items, which keeps this process's device, generator and schema.
    """

    is_shared = True

    def __init__(
        self, address: str, options: Options, streams: int, device: torch.device, random: Any
    ) -> None:
        """`random` is a `RandomSource`, or the state of one."""
        super().__init__()
        self.is_idle, self._owner = False, channel.Channel(address)
        self._table = Table(Store(options, None), 1, streams, device)
        self._ring = Ring(self._table, 0)
        self._ring.random = RandomSource.from_state(random) if type(random) is dict else random
        self._name = secrets.randbits(62) + 1  # as a writer
        self._described = ""  # the streams and the schema, as the owner last described them
        self._writer: Writer | None = None

    @staticmethod
    def like(table: Table, random: RandomSource, address: str, is_forked: bool) -> "Handle":
        """A handle for another process, with the settings that `table` has in this one."""
        options = replace(table.store.options, storage="host", max_bytes=None, directory=None)
        device = table.device
        if is_forked:  # No accelerator can be used after a fork.
            options, device = Options(**host_options(options)), torch.device("cpu")
        return Handle(address, options, table.streams, device, random)

    def __reduce__(self) -> tuple[Any, ...]:
        table = self._table
        settings = table.store.options, table.streams, table.device, dict(self._ring.random.state)
        return Handle, (self._owner.address, *settings)

    def for_copy(self, is_forked: bool) -> Link:
        return self.like(self._table, self._ring.random, self._owner.address, is_forked)

    def attach(self, buffer: Any) -> None:
        super().attach(buffer)
        buffer._attach(self._ring)

    def register(self, companion: Any, make: Callable[[Any], Any]) -> bytes:
        return bytes(self._owner.ask("register", make, os.getpid()))

    def call(self, method: Method, target: Any, arguments: Any, keywords: Any) -> Any:
        if method.__name__ == "end_episodes":
            return self._owner.ask("end_episodes", self._name, *arguments, **keywords)
        if method.__name__ == "save":  # The owner may be in another folder.
            path = os.path.expanduser(arguments[0] if arguments else keywords["path"])
            arguments, keywords = [os.path.join(os.getcwd(), os.fsdecode(path))], {}
        return self._owner.ask("call", *self._request(method, target, arguments, keywords))

    def read(self, method: Method, target: Any, arguments: Any, keywords: Any) -> Any:
        request, random = self._request(method, target, arguments, keywords), self._ring.random
        with self._ring.lock:
            generators = dict.fromkeys([random.generator(), random.common_generator()])
            states = [generator.state for generator in generators]
            states, described, taken, result = self._owner.ask("read", states, *request)
            for generator, state in zip(generators, states, strict=True):
                generator.state = state
            self._learn(described)
            parts = [self._decode(*one) for one in taken]
        return channel.loads(result, lambda batch, part: parts[batch][part])

    def add(self, items: Any, stream: Any, is_batch: bool) -> range:
        if self._table.schema is None:
            self._learn(self._owner.ask("schema"))
        try:
            return self._add(items, stream, is_batch)
        except ValueError:
            if not self._learn(self._owner.ask("schema")):  # The owner may have loaded a state.
                raise
        return self._add(items, stream, is_batch)

    def _add(self, items: Any, stream: Any, is_batch: bool) -> range:
        table, options = self._table, self._table.store.options
        while batch := as_batch(table.schema, items, is_batch, options):
            schema, values = batch
            writer = self._writer or Writer(schema, options, table.streams)
            streams = writer.streams_of(len(values[0]), stream)
            described = self._described if table.schema else describe(table.streams, schema)
            encoded, named = writer.encode(values, streams), None if stream is None else streams
            ids: range | None = self._owner.ask("append", self._name, described, encoded, named)
            if ids is not None:
                self._learn(described)
                self._writer, writer.written = writer, writer.written + len(ids)
                return ids
            self._learn(self._owner.ask("schema"))
        return range(0)

    def _request(self, method: Method, target: Any, *arguments: Any) -> tuple[Any, ...]:
        companion = None if target is self.buffer() else target._key
        return companion, key_of(method), channel.compressed(arguments)

    def _learn(self, described: str) -> bool:
        """Takes the owner's streams and schema. Returns whether they have changed."""
        if is_new := described != self._described:
            self._writer, (self._table.streams, fields) = None, json.loads(described)
            self._table.schema, self._described = fields and Schema.from_json(fields), described
        return is_new

    def _decode(self, packed: Packed, columns: list[int], scales: Mapping[int, Scale]) -> list[Any]:
        store, schema = self._table.store, self._table.require_schema()
        unpacked = unpack([packed], store.kernels)
        return decoded(store, self._table.device, schema, columns, unpacked, scales)
