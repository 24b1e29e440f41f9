"""The standard workload as the dicts that TensorBuffer and ShardedBuffer take."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from harness.workload import transitions, workload

Items = dict[str, np.ndarray]


def joined(batches: Sequence[Items]) -> Items:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def batches_of(game: str, steps: int, steps_a_batch: int = 1) -> Iterator[Items]:
    """The game's first `steps`. Each step is an item for each of its environments."""
    names = "obs", "next_obs", "action", "reward", "done"
    each_step = (dict(zip(names, t, strict=False)) for t in transitions(workload(game)[0], steps))
    return map(joined, iter(lambda: list(islice(each_step, steps_a_batch)), []))
