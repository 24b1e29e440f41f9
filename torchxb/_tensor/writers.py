"""Tracks which process wrote to each stream last, so that no episode joins two writers."""

from typing import Any

import numpy as np

from torchxb._core.values import as_array
from torchxb._sampling.streams import stream_numbers
from torchxb._table.schema import Schema
from torchxb._tensor.ring import Ring

OWNER = 0  # Every other writer has a random number.


class Writers:
    """Appends to a ring on behalf of several processes. Callers hold the ring's lock."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        # For each stream, who wrote its newest item, and that item's id if it is known.
        self._writers = np.full(ring.table.streams, OWNER, np.int64)
        self._ids = np.full(ring.table.streams, -1, np.int64)
        # By writer and stream, the writer's last item, where another has written since.
        self._displaced: dict[tuple[int, int], int] = {}

    def append(self, writer: int, schema: Schema, values: list[Any], stream: Any) -> range:
        """Does `Ring.receive`, and records an end in each stream that changes hands."""
        ring, count, first = self.ring, len(values[0]), self.ring.ids.stop
        ids = np.arange(first, first + count, dtype=np.int64)
        total = ring.table.streams
        streams = ids % total if stream is None else stream_numbers(stream, count, total)
        taken = set(streams[self._writers[streams] != writer].tolist())
        for number in taken:
            ring.take_over(number, self._displaced.get((writer, number)))
        stored = ring.receive(schema, values, count, stream)
        for number in taken:
            self._displaced.pop((writer, number), None)
            self._displaced[self._writers.item(number), number] = self._ids.item(number)
        self._writers[streams], self._ids[streams] = writer, ids  # Each stream's last one counts.
        # Writers that have ended never come back, so entries go once their items have.
        while taken and self._displaced and next(iter(self._displaced.values())) < ring.ids.start:
            del self._displaced[next(iter(self._displaced))]
        return stored

    def end_episodes(self, writer: int, stream: Any) -> None:
        """Does `Ring.end_episodes` for this writer's episodes, and leaves those of others alone."""
        streams = np.arange(len(self._writers), dtype=np.int64)
        if stream is not None:
            streams = stream_numbers(stream, as_array(stream).size, len(streams))
        for number in streams.tolist():  # The takeover has recorded the end of such an episode.
            self._displaced.pop((writer, number), None)
        self.ring.end_episodes(streams[self._writers[streams] == writer])
