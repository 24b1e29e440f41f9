"""Which rows of which columns a batch holds. Every kernel that reads a batch starts from these.

An index has an array for each leading axis of the columns, as in NumPy.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.page_table import PageTable


class Masked(NamedTuple):
    """Stands for the column `values * (1 - flags)`."""

    values: NDArray[Any]
    flags: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype


Index: TypeAlias = list[NDArray[Any]]
Selectable: TypeAlias = NDArray[Any] | Masked
# A field's pages, the positions of one or two equally long columns of references into them, and an
# output for each.
Decoding: TypeAlias = tuple[PageTable, list[int], list[NDArray[Any]]]


def take(columns: list[Selectable], index: Index) -> list[NDArray[Any]]:
    """Every `column[index]` in a new array, for any index that NumPy takes."""
    return [_take_column(column, tuple(index)) for column in columns]


def _take_column(column: Selectable, index: tuple[Any, ...]) -> NDArray[Any]:
    if isinstance(column, Masked):
        values = _take_column(column.values, index)
        values *= 1 - _take_column(column.flags, index)
        return values
    try:
        return np.array(column[index], order="C")
    except IndexError as error:
        raise IndexError(f"{error}: use whole numbers below {len(column)}") from None
