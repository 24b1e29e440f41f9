"""Columns that cross the bus whole: plain arrays, and fields that the host decodes."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from torchxb._core.array import by_field, refs_of
from torchxb._delivery.packed import Arena


class Span(NamedTuple):
    """Where an array lies in a run of bytes."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def view_of(self, data: torch.Tensor) -> torch.Tensor:
        end = self.start + math.prod(self.shape) * self.dtype.itemsize
        return data[self.start : end].view(torch_dtype(self.dtype)).view(self.shape)


def stage_whole(columns: list[Any], staging: Arena, narrowed: Mapping[Any, Any]) -> list[Span]:
    """Puts the columns in staging, each in the dtype that `narrowed` gives for its own, if any."""
    spans = {}
    for field, members in by_field(columns).items():
        if field.spec.dtype.type not in narrowed:  # It is decoded straight into staging.
            for c in members:
                spans[c] = Span(
                    staging.claim(columns[c].nbytes), columns[c].shape, field.spec.dtype
                )
            places = (spans[c] for c in members)
            outs = [
                np.ndarray(span.shape, span.dtype, staging.bytes, span.start) for span in places
            ]
            field.decode([refs_of(columns[c]) for c in members], outs)
    for c, column in enumerate(columns):
        if c not in spans:
            array = np.asarray(column, narrowed.get(column.dtype.type))
            spans[c] = Span(staging.put(array), array.shape, array.dtype)
    return [spans[c] for c in range(len(columns))]


@cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
