"""The reading end of a handle: draws items, asks their shards for them, and decodes them here."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from torchxb._core.array import CompressedArray, reader_of
from torchxb._core.stats import FieldStats, Stats
from torchxb._delivery.packed import unpack
from torchxb._sharing.decoder import decoded
from torchxb._store.store import Store
from torchxb._table.schema import Schema
from torchxb.ray._pool import Call, ShardPool
from torchxb_kernels.interface import Refs

# Gives the buffer's fields, and the columns that were asked for.
Select: TypeAlias = Callable[[], tuple[Schema, list[int]]]


class Request(NamedTuple):
    """The calls that fetch one batch."""

    calls: list[Call]
    sources: list[int]  # the shards that were asked for items
    order: Refs  # the index that puts the replies' items, once joined, in the order of the draws
    schema: Schema
    columns: list[int]


class Reader:
    def __init__(self, pool: ShardPool, capacities: list[int], store: Store) -> None:
        """`store` holds no items, and only decodes."""
        self._pool, self._capacities, self._store = pool, capacities, store

    def refresh(self) -> None:
        """Learns the shards' sizes. A full one stays full until it dies, so it is not asked."""
        self._pool.ask("ping", filter(self._is_growing, self._pool.wait_for_live()))

    def request(self, n: int, generator: np.random.BitGenerator, select: Select) -> Request:
        """Draws uniformly by the shards' last known sizes, and does not wait for the replies.

        `select` is called only if there are items, since until then the buffer has no fields.
        """
        pool = self._pool
        live = pool.wait_for_live()
        statuses = [pool.statuses[shard] for shard in live]
        starts = np.cumsum([0, *(status.items for status in statuses)], dtype=np.int64)
        if not starts[-1]:
            but = "" if len(live) == len(self._capacities) else ", but for shards that are down"
            raise ValueError(f"the buffer is empty{but}: extend() first")
        schema, columns = select()
        draws = self._store.draw(generator, int(starts[-1]), n)
        # Sorting groups the draws by shard, and lets neighbours share a key frame in the reply.
        # The rows travel as bytes, which Ray need not pickle.
        ascending = np.argsort(draws)
        parts = np.split(draws[ascending], np.searchsorted(draws[ascending], starts[1:-1]))
        calls = [
            pool.call(shard, "pack", status.incarnation, (part - start).tobytes(), columns)
            for shard, status, part, start in zip(live, statuses, parts, starts, strict=False)
            if len(part) or self._is_growing(shard)
        ]
        sources = [shard for shard, part in zip(live, parts, strict=True) if len(part)]
        return Request(calls, sources, np.argsort(ascending), schema, columns)

    def receive(self, request: Request, device: torch.device) -> Any:
        """The batch, or None if a shard died and the draw must be made again."""
        replies = self._pool.results(request.calls)
        packs = [packed for shard in request.sources if (packed := replies.get(shard))]
        if len(packs) < len(request.sources):
            return None
        batch: list[Any] = unpack(packs, self._store.kernels, request.order)
        for at, c in enumerate(request.columns):
            # A field that has widened in one shard has widened in the buffer.
            if any(status.widened >> c & 1 for status in self._pool.statuses):
                batch[at] = batch[at].astype(np.float64)
        return decoded(self._store, device, request.schema, request.columns, batch)[0]

    def stats(self, schema: Schema | None, device: torch.device) -> Stats:
        parts = [s for s in self._pool.ask("stats", self._pool.live()).values() if s.items]
        capacity, store, fields = sum(self._capacities), self._store, {}
        if schema and parts:
            for name, column in zip(schema.names, schema.new_columns(store, 1, 1), strict=True):
                codec = _joined(part.fields[name].codec for part in parts)
                filters = _joined(part.fields[name].filter for part in parts)
                backend = store.kernels.NAME
                if isinstance(column, CompressedArray):
                    backend = store.delivery.backend(reader_of(column), device, codec)
                fields[name] = FieldStats(codec, backend, filters or None)
        projected = sum(part.projected_bytes for part in parts)
        return Stats(
            items=sum(part.items for part in parts),
            capacity=capacity,
            raw_bytes=sum(part.raw_bytes for part in parts),
            held_bytes=sum(part.held_bytes for part in parts),
            disk_bytes=sum(part.disk_bytes for part in parts),
            projected_bytes=projected * capacity // (sum(part.capacity for part in parts) or 1),
            fields=fields,
            instruction_set=store.kernels.instruction_set(),
        )

    def _is_growing(self, shard: int) -> bool:
        return self._pool.statuses[shard].items < self._capacities[shard]


def _joined(labels: Iterable[str | None]) -> str:
    """One label such as "rle+pixel", with every name that is in these."""
    names = {name for label in labels if label for name in label.split("+")}
    return "+".join(sorted(names, reverse=True))
