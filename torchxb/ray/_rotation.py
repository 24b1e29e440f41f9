"""Says which shard a handle's next items go to."""

from collections.abc import Sequence

import numpy as np

# Each move to another shard stores a key frame and a stack again for each stream. With turns of
# this many steps, that adds about 3% to the memory.
_MOST_STEPS_IN_A_TURN = 256
# It takes at least this many turns to fill a shard, so that several writers fill the shards evenly.
_FEWEST_TURNS = 8


class Rotation:
    """The shards take turns, each for a run of items.

    Any `_laps` consecutive turns of one shard add up to exactly its capacity. A lone writer's
    buffer therefore holds its newest `capacity` items, as one ring would.
    """

    def __init__(self, capacities: Sequence[int], streams: int) -> None:
        self._capacities = capacities
        self._laps = max(_FEWEST_TURNS, -(-max(capacities) // (_MOST_STEPS_IN_A_TURN * streams)))
        self.turn = 0
        self.taken = 0  # how many items the shard has taken in this turn

    def start_anywhere(self, generator: np.random.BitGenerator) -> None:
        """Starts at a random turn, so that writers do not all queue at the same shard."""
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
