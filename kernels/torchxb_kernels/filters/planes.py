"""Byte planes, with or without a gradient: for depth, tokens and other numbers of many values.

The stored frame has the lowest byte of every number, then the second byte of every number, and so
on. High bytes seldom change from one number to the next, so their planes are long runs.

With a `span`, the frame is rows of that many pixels, each of `channels` numbers, and what is split
into planes is `x - above - left + above_left`. That is near zero on a smooth surface.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchxb_kernels.filters.base import Filter
from torchxb_kernels.image import find_image


class Planes(Filter):
    NUMBER = 2

    @property
    def name(self) -> str:
        return "gradient" if self.span else "planes"

    @classmethod
    def candidates(cls, frames: NDArray[Any]) -> list[Filter]:
        found: list[Filter] = [cls(frames.itemsize)]
        if image := find_image(frames.shape[1:], 1):
            channels = image.channels if image.interleaved else 1
            found.append(cls(frames.itemsize, channels, image.width))
        return found

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        first, *others = [extent for extent in shape if extent > 1] or [1]
        return self.itemsize * first, *others

    def apply(self, frame: bytes) -> bytes:
        numbers = np.frombuffer(frame, self.bits).copy()
        if self.span:
            for distance in self._distances:
                numbers[distance:] = numbers[distance:] - numbers[:-distance]
            numbers = (numbers + self._bias) ^ self._bias
        return numbers.view(np.uint8).reshape(-1, self.itemsize).T.tobytes()

    def undo(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        numbers = stored.reshape(self.itemsize, -1).T.copy().view(self.bits)
        if self.span:
            numbers = (numbers ^ self._bias) - self._bias
            for distance in self._distances:
                numbers = numbers.reshape(-1, distance).cumsum(0, self.bits)
        return numbers.ravel()

    def undo_on_device(self, stored: Tensor, values: Tensor, owners: Tensor) -> Tensor:
        planes = torch.unflatten(stored, 2, (self.itemsize, -1))
        numbers = torch.stack(planes.unbind(2), 3).view(values.dtype).flatten(2)
        if self.span:
            bias = self._bias.view(f"i{self.itemsize}").item()
            numbers = numbers.bitwise_xor_(bias).sub_(bias)
            sums = torch.promote_types(values.dtype, torch.int32)  # MPS may lack narrower ones.
            for distance in self._distances:
                rows = torch.unflatten(numbers, 2, (-1, distance))
                numbers = rows.cumsum(2, dtype=sums).flatten(2)
        return numbers.to(values.dtype)

    @property
    def _distances(self) -> tuple[int, int]:
        """From a number back to the one on its left, and to the one above it."""
        return self.channels, self.channels * self.span

    @property
    def _bias(self) -> NDArray[Any]:
        """0x80 in each byte. Adding it and then flipping those bits makes every byte signed.

        A small negative difference then has zeros for its high bytes, as a positive one does. On
        depth that is 4% smaller than a zigzag code.
        """
        return np.frombuffer(b"\x80" * self.itemsize, self.bits)
