"""Filters turn frames of 2-, 4- or 8-byte numbers into bytes that the codecs compress well.

Note [Filters]
The codecs are made for 8-bit pictures. A filter stands around them: it makes each new frame into a
*stored* frame before it is encoded, and is undone when the frame is delivered.

A filtered stack links to a record that describes its filter in full. So a field has no filter of
its own: each item says how it is to be read, wherever it has been copied to, and items of any
filters may lie side by side. An item that a filter cannot hold is stored without it.

A new filter is a module here and an entry in `FILTERS`, and the same in csrc/simd/loops-filters.h.
"""

from torchxb_kernels.filters.base import Filter
from torchxb_kernels.filters.planes import Planes
from torchxb_kernels.filters.table import Table
from torchxb_kernels.format import FILTER_HEADER
from torchxb_kernels.image import MAX_CHANNELS

__all__ = ["FILTERS", "Filter", "parse"]

FILTERS: dict[int, type[Filter]] = {kind.NUMBER: kind for kind in (Table, Planes)}


def parse(description: bytes, itemsize: int, count: int) -> Filter:
    """The filter for frames of `count` numbers. Raises ValueError if it cannot be one."""
    number, channels, span = FILTER_HEADER.unpack_from(description.ljust(FILTER_HEADER.size))
    kind = FILTERS.get(number)
    if (
        kind is None
        or itemsize not in (2, 4, 8)
        or not 1 <= channels <= MAX_CHANNELS
        or span < kind.LEAST_SPAN
        or count % (channels * max(span, 1))
        or len(description) != FILTER_HEADER.size + channels * kind.VALUES_A_CHANNEL * itemsize
    ):
        raise ValueError("a stored filter is damaged")
    return kind(itemsize, channels, span, description[FILTER_HEADER.size :])
