"""The link of a shared TensorBuffer in the process that holds its items. See Note [Links]."""

import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import psutil

from torchxb._delivery.packed import Arena, pack
from torchxb._sharing import channel
from torchxb._sharing.links import METHODS, Link
from torchxb._sharing.writer import as_batch
from torchxb._table.fields import Selection
from torchxb._table.schema import Schema
from torchxb._tensor.handle import Handle, describe
from torchxb._tensor.ring import Ring
from torchxb._tensor.writers import OWNER, Writers
from torchxb_kernels.interface import Array


class Owner(Link):
    """Answers its handles on background threads. It is idle until one of them adds an item."""

    is_shared = True

    def __init__(self) -> None:
        super().__init__()
        # The companions that other processes may use, by key, and the process that asked for each.
        self._kept: dict[bytes, tuple[Any, int | None]] = {}
        self._writers: Writers | None = None
        self._described: tuple[Any, str] = None, ""  # the last answer of `serve_schema`
        self._pack_bytes = 0  # of the last batch, so that the next seldom outgrows its arena
        self._generators = [np.random.PCG64(0), np.random.PCG64(0)]  # They take on handles' states.
        self._address = channel.serve(self)

    def attach(self, buffer: Any) -> None:
        buffer._link.outdate_copies()  # Nothing would tell them of later changes.
        super().attach(buffer)

    def prepare_for_copy(self) -> None:
        for key, companion in list(self.companions.items()):
            self._kept.setdefault(key, (companion, None))

    def for_copy(self, is_forked: bool) -> Link:
        # While a handle's call draws, the ring has a stand-in, which keeps the real generator.
        ring = self._ring()
        random: Any = ring.random
        return Handle.like(ring.table, getattr(random, "real", random), self._address, is_forked)

    def add(self, items: Any, stream: Any, is_batch: bool) -> range:
        ring = self._ring()
        batch = as_batch(ring.table.schema, items, is_batch, ring.table.store.options)
        return self._writers_of(ring).append(OWNER, *batch, stream) if batch else range(0)

    def serve_call(self, companion: bytes | None, method: str, arguments: bytes) -> Any:
        positional, keywords = channel.expanded(arguments)
        return METHODS[method](self._target(companion), *positional, **keywords)

    def serve_read(self, states: list[Any], *call: Any) -> tuple[Any, ...]:
        """Runs a method with the handle's generators, and packs each batch that it takes.

        In the method's result, `StandIn(n, 0)` is the n-th batch, and later parts its extra arrays.
        """
        ring, taken = self._ring(), list[Any]()

        def pack_for_handle(batch: list[Any], chosen: Selection, extra: Sequence[Array]) -> Any:
            packed = pack([*batch, *extra], Arena(self._pack_bytes * 5 // 4))
            self._pack_bytes = len(packed.data)
            scales = {c: scale for c, scale in ring.table.scales.items() if c in chosen.columns}
            taken.append((packed, chosen.columns, scales))
            parts = [channel.StandIn(len(taken) - 1, part) for part in range(1 + len(extra))]
            return parts[0], parts[1:]

        # A handle's own generator comes first and the common one last, and they may be the same.
        lent = self._generators[: len(states)]
        random: Any = SimpleNamespace(generator=lambda: lent[0], common_generator=lambda: lent[-1])
        with ring.lock:
            for generator, state in zip(lent, states, strict=True):
                generator.state = state
            random.real = ring.random
            ring.random, ring.table.finish_elsewhere = random, pack_for_handle
            try:
                result = self.serve_call(*call)
            finally:
                ring.random, ring.table.finish_elsewhere = random.real, None
            states, schema = [generator.state for generator in lent], self.serve_schema()
        return states, schema, taken, channel.dumps(result)

    def serve_schema(self) -> str:
        """The number of streams and the schema, if there is one yet, in JSON."""
        table, described = self._ring().table, self._described
        if described[0] != (table.streams, table.schema):
            now = table.streams, table.schema
            described = self._described = now, describe(*now)
        return described[1]

    def serve_append(
        self, writer: int, described: str, values: list[Any], stream: Any
    ) -> range | None:
        """Stores encoded items. Returns None if they were encoded for other fields than these."""
        ring = self._ring()
        with ring.lock:
            if ring.table.schema and described != self.serve_schema():
                return None
            schema = ring.table.schema or Schema.from_json(json.loads(described)[1])
            self.is_idle = False
            return self._writers_of(ring).append(writer, schema, values, stream)

    def serve_end_episodes(self, writer: int, stream: Any = None) -> None:
        ring = self._ring()
        with ring.lock:
            self._writers_of(ring).end_episodes(writer, stream)

    def serve_register(self, make: Callable[[Any], Any], process: int) -> bytes:
        for other, (_, maker) in list(self._kept.items()):
            if maker is not None and not psutil.pid_exists(maker):
                self._kept.pop(other, None)
        made = make(self._target(None))
        self._kept[made._key] = made, process
        return bytes(made._key)

    def _target(self, companion: bytes | None) -> Any:
        if (buffer := self.buffer()) is None:
            raise RuntimeError(channel.GONE)
        if companion is not None and companion not in self._kept:
            raise RuntimeError("the process that made this sampler has ended")
        return buffer if companion is None else self._kept[companion][0]

    def _ring(self) -> Ring:
        ring: Ring = self._target(None)._ring
        return ring

    def _writers_of(self, ring: Ring) -> Writers:
        if self._writers is None or self._writers.ring is not ring:  # as after `load_state_dict`
            self._writers = Writers(ring)
        return self._writers
