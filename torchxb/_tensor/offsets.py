"""Reads each field at its own offsets from an anchor, within the anchor's episode."""

from typing import Any

import numpy as np

from torchxb._core.values import as_array
from torchxb._tensor.fields import Fields, name_of, walk
from torchxb._tensor.streams import Order
from torchxb._tensor.table import Table
from torchxb._tensor.windows import Boundaries, is_end
from torchxb_kernels.interface import Refs

_STEPS_A_LOOK = 256  # Far offsets are approached in stages, since most episodes end sooner.


class Around:
    """The checked `offsets` and `boundary` of one read."""

    def __init__(self, table: Table, offsets: Any, boundary: Fields) -> None:
        schema, found = table.require_schema(), dict[int, Refs]()
        for path, value in walk(offsets):
            name, given = name_of(path), as_array(value)
            if not path and schema.leaves[0].path:
                raise TypeError(f"offsets is a dict with each field's offsets, not {offsets!r}")
            if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
                raise TypeError(
                    f"the offsets of {name!r} are a whole number or a list of them, not {value!r}"
                )
            for c in schema.columns_under(name):
                if c in found:
                    raise ValueError(f"offsets names {schema.names[c]!r} twice")
                found[c] = given.astype(np.int64)
        self._table, self._boundaries = table, table.boundaries(boundary)
        self._chosen = schema.select([schema.names[c] for c in found])
        self._offsets = [found[c] for c in self._chosen.columns]

    def read(self, order: Order, anchors: Refs) -> tuple[Any, Any]:
        """Returns the batch around these rows, and the masks of where it repeats an edge."""
        flat, stored = anchors.reshape(-1), len(order.stored)
        wanted = np.concatenate([np.zeros(1, np.int64), *self._offsets], axis=None)
        back = np.minimum(order.count_before(flat), min(-int(wanted.min()), stored))
        forward = np.minimum(order.count_after(flat), wanted.max())
        first = -_reach(flat, -1, back, order, self._boundaries)[:, None]
        last = _reach(flat, 1, forward, order, self._boundaries)[:, None]
        rows, is_pad = [], []
        for offsets in self._offsets:
            steps = np.minimum(np.maximum(offsets, first), last)
            shape = anchors.shape + offsets.shape
            rows.append(order.shift(flat[:, None], steps).reshape(shape))
            is_pad.append((steps != offsets).reshape(shape))
        batch, masks = self._table.gather(rows, self._chosen, is_pad)
        return batch, self._chosen.nest(masks)


def _reach(anchors: Refs, sign: int, most: Refs, order: Order, boundaries: Boundaries) -> Refs:
    """How many steps in one direction each anchor's episode goes on, up to `most`."""
    reach, done = most.copy(), 0
    while boundaries and len(going := np.flatnonzero(reach > done)):
        limits = reach[going, None]
        # Step `n` forward leaves the item at `n - 1`, and step `n` back enters the one at `-n`.
        # Either is refused if that item ends an episode.
        steps = np.arange(done, min(done + _STEPS_A_LOOK, limits.max()), dtype=np.int64) + 1
        tried = np.minimum(steps, limits)
        crossed = order.shift(anchors[going, None], tried - 1 if sign > 0 else -tried)
        reach[going] = np.where(is_end(crossed, boundaries), tried - 1, limits).min(axis=1)
        done += _STEPS_A_LOOK
    return reach
