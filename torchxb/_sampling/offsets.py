"""Reads each field at its own offsets from an anchor, within the anchor's episode."""

from typing import Any

import numpy as np

from torchxb._core.values import as_array
from torchxb._sampling.episodes import Episodes
from torchxb._table.paths import name_of
from torchxb._table.schema import Schema
from torchxb_kernels.interface import Array, Refs


class Offsets:
    """A checked `offsets` argument, for anchors of a given shape."""

    def __init__(self, schema: Schema, offsets: Any, anchors: tuple[int, ...]) -> None:
        found, wanted = dict[int, Refs](), [0]
        for path, value in schema.by_field("offsets", offsets):
            name, given = name_of(path), as_array(value)
            if given.ndim > 1 and given.shape[:-1] != anchors:
                raise TypeError(
                    f"the offsets of {name!r} are a whole number or a list of them, or a list for "
                    f"each anchor, of shape ({', '.join(map(str, (*anchors, 'k')))}), and not of "
                    f"shape {given.shape}"
                )
            if given.size and given.dtype.kind not in "iu":
                raise TypeError(
                    f"the offsets of {name!r} are a whole number or a list of them, not {value!r}"
                )
            given = given.astype(np.int64)
            if given.ndim > 1:
                wanted += int(given.min(initial=0)), int(given.max(initial=0))
            else:  # For a short list, Python is quicker.
                wanted += given.reshape(-1).tolist()
            for c in schema.columns_under(name):
                if c in found:
                    raise ValueError(f"offsets names {schema.names[c]!r} twice")
                found[c] = given
        self._lowest, self._highest = min(wanted), max(wanted)
        self.chosen = schema.select([schema.names[c] for c in found])
        self._offsets = [found[c] for c in self.chosen.columns]

    def locate(self, episodes: Episodes, anchors: Refs) -> tuple[list[Refs], list[Array]]:
        """For each chosen column, the rows to read, and the mask of those that repeat an edge."""
        flat, rows, is_pad = anchors.reshape(-1), [], []
        first = -episodes.reach(flat, -1, -self._lowest) if self._lowest else 0
        last = episodes.reach(flat, 1, self._highest) if self._highest else np.zeros_like(flat)
        for offsets in self._offsets:
            if not offsets.ndim and not offsets.item():
                rows.append(anchors)
                is_pad.append(np.zeros(anchors.shape, np.bool_))
                continue
            # The anchors are the last axis until the end, since NumPy is quickest along a long one.
            shape, wanted = anchors.shape + offsets.shape[-1:], offsets.reshape(-1, 1)
            if offsets.ndim > 1:
                wanted = offsets.reshape(len(flat), shape[-1]).T
            steps = np.minimum(np.maximum(wanted, first), last)
            rows.append(episodes.order.shift(flat, steps).T.copy().reshape(shape))
            is_pad.append((steps != wanted).T.copy().reshape(shape))
        return rows, is_pad
