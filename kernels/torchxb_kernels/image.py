"""Guesses how a frame is best read as pixels. Any guess is exact, and a wrong one costs memory."""

import math
from typing import NamedTuple

MAX_CHANNELS = 4
_MAX_EXTENT = 0xFFFF


class Image(NamedTuple):
    """The header of a pixel record. A frame may hold several such images in a row."""

    channels: int
    interleaved: int  # 1 if the channels come last, and 0 if each has a plane
    height: int
    width: int

    @property
    def row_bytes(self) -> int:
        """The distance from a pixel to the one below it."""
        return self.width * (self.channels if self.interleaved else 1)

    def fits(self, length: int) -> bool:
        """Whether a frame of `length` bytes is a whole number of these images."""
        size = self.channels * self.height * self.width
        is_valid = size > 0 and self.channels <= MAX_CHANNELS and self.interleaved <= 1
        return is_valid and length % size == 0


def find_image(shape: tuple[int, ...], itemsize: int) -> Image | None:
    """The image in a frame of this shape, or None if it has no rows and columns."""
    axes = [extent for extent in shape if extent > 1]
    if len(axes) < 2:
        return None
    has_channels_last = len(axes) > 2 and (axes[-1] <= MAX_CHANNELS or axes[-1] < min(axes[-3:-1]))
    height, *row = axes[-3:] if has_channels_last else axes[-2:]
    if itemsize > 1:  # The bytes of a number are the channels, so a palette holds whole numbers.
        channels = math.gcd(itemsize, MAX_CHANNELS)
    else:
        channels = _group(axes[-1] if has_channels_last else axes[-3] if len(axes) > 2 else 1)
    if itemsize > 1 or has_channels_last:
        image = Image(channels, int(channels > 1), height, math.prod(row) * itemsize // channels)
    else:
        image = Image(channels, 0, height, row[0])
    return image if max(image) <= _MAX_EXTENT else None


def _group(channels: int) -> int:
    """How many channels make a pixel. More than four are several colour images, or grey ones."""
    return channels if channels <= MAX_CHANNELS else 3 if channels % 3 == 0 else 1
