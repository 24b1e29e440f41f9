"""Reads each field at its own offsets from an anchor, within the anchor's episode."""

from itertools import chain
from typing import Any

import numpy as np

from torchxb._core.values import as_array
from torchxb._sampling.streams import Order
from torchxb._sampling.steps import is_end
from torchxb._table.fields import Fields, name_of
from torchxb._table.table import Table
from torchxb_kernels.interface import Refs

_STEPS_A_LOOK = 256  # Far offsets are approached in stages, since most episodes end sooner.


class Around:
    """The checked `offsets` and `boundary` of one read."""

    def __init__(self, table: Table, offsets: Any, boundary: Fields) -> None:
        schema, found = table.require_schema(), dict[int, Refs]()
        for path, value in schema.by_field("offsets", offsets):
            name, given = name_of(path), as_array(value)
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
        flat, rows, is_pad = anchors.reshape(-1), [], []
        wanted = [0, *chain(*(offsets.reshape(-1).tolist() for offsets in self._offsets))]
        first = -self._reach(order, flat, -1, -min(wanted)) if min(wanted) else 0
        last = self._reach(order, flat, 1, max(wanted)) if max(wanted) else np.zeros_like(flat)
        for offsets in self._offsets:
            if not offsets.ndim and not offsets.item():
                rows.append(anchors)
                is_pad.append(np.zeros(anchors.shape, np.bool_))
                continue
            # The anchors are the last axis until the end, since NumPy is quickest along a long one.
            column, shape = offsets.reshape(-1, 1), anchors.shape + offsets.shape
            steps = np.minimum(np.maximum(column, first), last)
            rows.append(order.shift(flat, steps).T.copy().reshape(shape))
            is_pad.append((steps != column).T.copy().reshape(shape))
        batch, masks = self._table.gather(rows, self._chosen, is_pad)
        return batch, self._chosen.nest(masks)

    def _reach(self, order: Order, anchors: Refs, sign: int, most: int) -> Refs:
        """How many steps in one direction each anchor's episode goes on, up to `most`."""
        stored = order.count_after(anchors) if sign > 0 else order.count_before(anchors)
        most = min(most, len(order.stored))
        reach = np.minimum(stored, most)
        for done in range(0, most if self._boundaries else 0, _STEPS_A_LOOK):
            if done and not (reach > done).any():
                break
            # Step `n` forward leaves the item at `n - 1`, and step `n` back enters the one at `-n`.
            # Either is refused if that item ends an episode.
            steps = np.arange(done, min(done + _STEPS_A_LOOK, most), dtype=np.int64)[:, None]
            crossed = order.shift(anchors, sign * np.minimum(steps + (sign < 0), reach))
            cut_at, cut = is_end(crossed, self._boundaries).nonzero()
            np.minimum.at(reach, cut, done + cut_at)
        return reach
