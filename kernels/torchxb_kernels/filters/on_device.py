"""Undoes filters on a device, after a plan has been decoded there.

A plan puts a filtered item's stored frames end to end, at the start of the item's place in the
output. The functions here turn them into the item, in place. They use only torch's own operations,
so they serve every back end.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchxb_kernels.filters import Filter
from torchxb_kernels.interface import Array, HostKernels, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference.records import read_filter, read_stack


class Group(NamedTuple):
    """Items of a batch that have one layout, and filters that differ only in their values."""

    filter: Filter  # without its values
    frames: int
    chunks: int  # the pieces that each frame is cut into in the item
    # For the device: the items' positions in the batch, the bytes of each distinct filter's values,
    # and which of those each item has.
    arrays: list[Array]


def find_groups(kernels: HostKernels, table: PageTable, refs: Refs) -> list[Group]:
    """The filtered items among `refs`, which are counted in C order."""
    refs = np.ascontiguousarray(refs).reshape(-1)
    firsts = kernels.first_alike(table, refs)
    forms: dict[tuple[Filter, int, int], dict[int, bytes]] = {}
    for first in np.flatnonzero(firsts == np.arange(len(refs))).tolist():
        stack = read_stack(table, int(refs[first]))
        found = read_filter(table, stack)
        form = replace(found, values=b""), len(stack.records), math.prod(table.shape[: stack.axis])
        forms.setdefault(form, {})[first] = found.values
    groups = []
    for form, values in forms.items():
        numbers = np.full(len(refs) + 1, -1, np.int32)  # The last is for the unfiltered items.
        numbers[list(values)] = np.arange(len(values))
        rows = np.flatnonzero(numbers[firsts] >= 0)
        # A filter with no values gets one, since an empty tensor cannot be viewed as another dtype.
        joined = np.frombuffer(b"".join(values.values()) or bytes(form[0].itemsize), np.uint8)
        groups.append(Group(*form, [rows, joined, numbers[firsts[rows]]]))
    return groups


def undo(items: Tensor, group: Group, arrays: list[Tensor]) -> None:
    """`items` has a contiguous uint8 row for each reference, and `arrays` are `group.arrays`."""
    (rows, values, owners), itemsize = arrays, group.filter.itemsize
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[itemsize]
    is_whole_batch = len(rows) == len(items)
    stored = items[:, : items.shape[1] // itemsize] if group.filter.IS_NARROW else items
    stored = stored if is_whole_batch else stored.index_select(0, rows)
    frames = group.filter.undo_on_device(
        torch.unflatten(stored, 1, (group.frames, -1)), values.view(dtype), owners
    )
    pieces = torch.unflatten(frames, 2, (group.chunks, -1)).transpose(1, 2)
    places = torch.unflatten(items.view(dtype), 1, (group.chunks, group.frames, -1))
    if is_whole_batch:
        places.copy_(pieces)
    else:
        places[rows] = pieces
