"""The writing end of a handle: encodes items, and says which shard they go to."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchxb._core.array import by_field
from torchxb._core.options import Options
from torchxb._store.parcel import gather
from torchxb._store.store import Store
from torchxb._tensor.schema import Schema
from torchxb_kernels.interface import Array

# Moving to another shard repeats a key and a stack for each stream: about 3% at this rate.
_MOST_STEPS_IN_A_TURN = 256
_FEWEST_TURNS = 8  # for each shard, so that several writers fill a small buffer evenly too


class Rotation:
    """The shards take turns, each for a run of items. One round of turns fills them all exactly.

    So a lone writer's buffer holds its newest `capacity` items, as a single ring would.
    """

    def __init__(self, capacities: Sequence[int], streams: int) -> None:
        self._capacities = capacities
        self._laps = max(_FEWEST_TURNS, -(-max(capacities) // (_MOST_STEPS_IN_A_TURN * streams)))
        self.turn = 0
        self.taken = 0  # in this turn

    def start_anywhere(self, generator: np.random.BitGenerator) -> None:
        """So that writers do not all queue at the same shard."""
        self.turn = generator.random_raw() % (self._laps * len(self._capacities))

    def next_run(self, live: Sequence[int], waiting: int) -> tuple[int, int]:
        """One of the `live` shards, and how many of the `waiting` items it should get."""
        while True:
            lap, shard = divmod(self.turn, len(self._capacities))
            capacity = self._capacities[shard]
            length = (lap + 1) * capacity // self._laps - lap * capacity // self._laps
            if shard in live and self.taken < length:
                return shard, min(waiting, length - self.taken)
            self.turn, self.taken = self.turn + 1, 0


class Writer:
    """Its pages hold only the recent records that the next items may share."""

    def __init__(self, schema: Schema, options: Options, streams: int) -> None:
        self.name = uuid.uuid4().bytes
        self.written = 0  # items that shards have taken
        self._streams = streams
        store = Store(options, torch.device("cpu"))
        self._groups = by_field(schema.new_columns(store, 1, streams))

    def encode(self, values: list[Array]) -> list[Any]:
        """`values`, with a parcel in place of each group of compressed columns."""
        streams = (self.written + np.arange(len(values[0]), dtype=np.int64)) % self._streams
        encoded: list[Any] = values.copy()
        for field, members in self._groups.items():
            block = field.encode([values[c] for c in members], streams)
            field.commit(block)
            parcel = gather(field.pages, block.refs)
            for c, refs in zip(members, block.refs, strict=True):
                encoded[c] = parcel  # pickled once
                field.pages.release(refs)
        return encoded
