"""What every filter provides. See Note [Filters]."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchxb_kernels.format import FILTER_HEADER


@dataclass(frozen=True)
class Filter(ABC):
    """A filter works on the bits of numbers, so NaN payloads and negative zero come back.

    What `span` and `values` mean is up to each filter.
    """

    NUMBER: ClassVar[int]  # the first byte of its description
    IS_NARROW: ClassVar[bool] = False  # whether it stores one byte for each number, or as many
    LEAST_SPAN: ClassVar[int] = 0
    VALUES_A_CHANNEL: ClassVar[int] = 0

    itemsize: int
    channels: int = 1
    span: int = 0
    values: bytes = b""

    @property
    def header(self) -> bytes:
        """Filters with the same header differ only in their `values`."""
        return FILTER_HEADER.pack(self.NUMBER, self.channels, self.span)

    @property
    def description(self) -> bytes:
        return self.header + self.values

    @property
    def bits(self) -> np.dtype[Any]:
        """The unsigned integers that are as wide as the numbers."""
        return np.dtype(f"<u{self.itemsize}")

    @property
    def prefers_pixel(self) -> bool:
        """Whether streams should start with the pixel codec even if the stored frames are grey."""
        return False

    @property
    @abstractmethod
    def name(self) -> str:
        """As `stats()` shows it."""

    @classmethod
    @abstractmethod
    def candidates(cls, frames: NDArray[Any]) -> list["Filter"]:
        """The filters of this kind that are worth trying on these frames, which share an axis 0."""

    @abstractmethod
    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which the codecs see the bytes stored for a frame of this shape."""

    @abstractmethod
    def apply(self, frame: bytes) -> bytes | None:
        """The stored frame, or None if this filter cannot hold the frame."""

    @abstractmethod
    def undo(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        """The frame, as `bits`."""

    @abstractmethod
    def undo_on_device(self, stored: Tensor, values: Tensor, owners: Tensor) -> Tensor:
        """`undo` for uint8 frames shaped (items, frames, bytes). It gives signed integers.

        `values` has a row for each of several filters with this header, and `owners` gives each
        item's row.
        """

    def extended(self, frame: NDArray[Any]) -> "Filter | None":
        """A filter that holds this frame too, and reads all earlier ones as this one does."""
        return self
