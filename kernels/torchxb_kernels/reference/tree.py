"""The sum tree's two loops. `levels[0]` holds the leaves, and `levels[-1][0]` is the root."""

from itertools import pairwise

import numpy as np

from torchxb_kernels.interface import Array, Refs

FAN = 8  # children of a node; every level's length is a multiple of it


def tree_set(levels: list[Array], leaves: Refs, values: Array) -> None:
    """Sets leaves, and recomputes the sums above them. A repeated leaf takes its last value."""
    nodes, last = np.unique(leaves[::-1], return_index=True)
    try:
        levels[0][nodes] = values[::-1][last]
        _add_up(levels, nodes)
    except KeyboardInterrupt:
        _add_up(levels, nodes)
        raise


def tree_find(levels: list[Array], leaves: Refs, points: Array) -> None:
    """Fills `leaves` with the leaf that each point between 0 and the root's sum falls in.

    It never gives a leaf of zero, and it overwrites `points`.
    """
    leaves[:] = 0
    rows = np.arange(len(points))
    for level in reversed(levels[:-1]):
        sums = np.zeros((len(points), FAN + 1))
        np.cumsum(level.reshape(-1, FAN)[leaves], axis=1, out=sums[:, 1:])
        np.minimum(points, np.nextafter(sums[:, FAN], 0), out=points)
        child = (sums[:, 1:FAN] <= points[:, None]).sum(axis=1)
        points -= sums[rows, child]
        leaves[:] = FAN * leaves + child


def _add_up(levels: list[Array], nodes: Refs) -> None:
    for below, level in pairwise(levels):
        nodes = np.unique(nodes // FAN)
        # Unlike `sum`, `cumsum` adds in the same order as the C does.
        level[nodes] = below.reshape(-1, FAN)[nodes].cumsum(axis=1)[:, -1]
