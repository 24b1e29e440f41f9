"""Feeds the C encoder, which reads observations in the memory order that they arrive in.

SB3 hands over channel-first views of channel-last memory. Transposing those would cost more than
all the rest of an add.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from torchxb_kernels.interface import Array, Block, EncoderConfig, Refs, StoredKey
from torchxb_kernels.native import _native
from torchxb_kernels.page_table import PageTable

# Changing order starts every stream afresh, so a few odd arrays are copied instead.
_COPIES_BEFORE_CHANGING_ORDER = 16
_UNKNOWN = np.empty(0)


class Encoder:
    def __init__(self, config: EncoderConfig) -> None:
        self._config = config
        self._order: list[int] = []  # the axes of an item, outermost in memory first
        self._strides: tuple[int, ...] = ()
        # An empty array with the dtype and strides of the items that last arrived. The native
        # write takes only items like it. Its strides may differ from those above on unit axes.
        self._like = _UNKNOWN
        self._copied_in_a_row = _COPIES_BEFORE_CHANGING_ORDER
        self._handle: object = None

    def encode(
        self, arrays: list[Array], streams: Refs, head: int, keys: Sequence[StoredKey] = ()
    ) -> Block:
        if arrays[0].strides[1:] == arrays[-1].strides[1:] == self._like.strides[1:]:
            self._copied_in_a_row = 0
        else:
            arrays = self._in_working_order(arrays)
        for key in filter(self._config.can_resume, keys):
            _native.resume(self._handle, head, key[:-1])
        return Block._make(_native.encode(self._handle, arrays, streams, head))

    def describe(self, table: PageTable, members: int) -> Any:
        if self._copied_in_a_row:
            return None  # `encode` is counting the arrays that come in another order.
        return (
            self._handle,
            self._like,
            table.entries,
            table.counts,
            table.head,
            table.shift,
            table,
            members,
        )

    def forget_before(self, floor: int) -> None:
        if self._handle is not None:
            _native.forget_before(self._handle, floor)

    def relocate(self, copies: Refs, head: int, end: int) -> None:
        if self._handle is not None:
            _native.relocate(self._handle, copies, head, end)

    def _in_working_order(self, arrays: list[Array]) -> list[Array]:
        if self._copied_in_a_row >= _COPIES_BEFORE_CHANGING_ORDER:
            strides = arrays[-1].strides[1:]
            order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
            if order != self._order:
                self._adopt(order)
            self._copied_in_a_row = 0
        ordered = [array if self._lies_in_order(array) else self._copy(array) for array in arrays]
        kept = any(new is old for new, old in zip(ordered, arrays, strict=True))
        self._copied_in_a_row = 0 if kept else self._copied_in_a_row + 1
        last = ordered[-1]
        self._like = as_strided(np.empty(1, last.dtype), (0, *last.shape[1:]), last.strides)
        return ordered

    def _lies_in_order(self, array: Array) -> bool:
        axes = zip(self._config.shape, array.strides[1:], self._strides, strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in axes)

    def _copy(self, array: Array) -> Array:
        order = [0, *(axis + 1 for axis in self._order)]
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))

    def _adopt(self, order: list[int]) -> None:
        config = self._config
        strides = [0] * len(order)
        step = config.itemsize
        for axis in reversed(order):
            strides[axis] = step
            step *= config.shape[axis]
        handle = _native.new_encoder(
            config.streams,
            config.item_bytes,
            config.page_bytes,
            config.reach,
            config.preferred_kind,
            config.compares_codecs,
            config.image or (0, 0, 0, 0),
            config.extend_filter if config.filter else config.compress,
            _split(config, strides),
            config.columns_apart,
            config.filter.description if config.filter else None,
            config.itemsize,
            torch.get_num_threads,
        )
        # One call sets them all, since Ctrl-C between two would leave frames read in a wrong order.
        self.__dict__.update(_handle=handle, _order=order, _strides=(*strides,), _like=_UNKNOWN)


def _split(
    config: EncoderConfig, strides: list[int]
) -> tuple[int, int, int, int, tuple[int, ...], tuple[int, ...]]:
    """The Split of encoder.h, with as few and as long loops as the strides allow."""
    frames, axis = config.layout
    extents = list(config.shape)
    extents[axis] //= frames
    loops: list[tuple[int, int]] = []
    for extent, stride in zip(extents, strides, strict=True):
        if extent > 1 and loops and loops[-1][1] == extent * stride:
            loops[-1] = (loops[-1][0] * extent, stride)
        elif extent > 1:
            loops.append((extent, stride))
    chunk = config.itemsize
    if loops and loops[-1][1] == chunk:
        chunk *= loops.pop()[0]
    loop_extents, loop_strides = zip(*(loops or [(1, chunk)]), strict=True)
    return frames, axis, extents[axis] * strides[axis], chunk, loop_extents, loop_strides
