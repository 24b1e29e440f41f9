"""Draws the same indices as `RandomState.randint`, with less overhead."""

import numpy as np

from torchxb_kernels import reference
from torchxb_kernels.interface import Refs
from torchxb_kernels.native import _native


def draw(bits: np.random.BitGenerator, bound: int, count: int) -> Refs:
    drawn = _native.draw(bits, bound, count)
    return reference.draw(bits, bound, count) if drawn is None else drawn
