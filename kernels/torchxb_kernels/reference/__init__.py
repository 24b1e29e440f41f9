"""The kernels in NumPy: the reference for all others, and the fallback without a compiler."""

from typing import Any

import numpy as np

from torchxb_kernels.interface import Appended, Array, Outcome, Refs
from torchxb_kernels.reference.decoder import check, decode, first_alike, read
from torchxb_kernels.reference.encoder import Encoder
from torchxb_kernels.reference.mover import move
from torchxb_kernels.reference.tree import tree_find, tree_set
from torchxb_kernels.selection import take

NAME = "numpy"
new_encoder = Encoder

__all__ = [
    "NAME",
    "append",
    "check",
    "decode",
    "draw",
    "first_alike",
    "fits",
    "gae",
    "instruction_set",
    "is_aligned",
    "move",
    "new_encoder",
    "put",
    "read",
    "take",
    "tree_find",
    "tree_set",
]


def draw(bits: np.random.BitGenerator, bound: int, count: int) -> Refs:
    return np.random.RandomState(bits).randint(0, bound, count, np.int64)


def append(*_: Any) -> Appended:
    return Outcome.DECLINED, []


def _decline(*_: Any) -> bool:
    """Declines a fast path, since the general path that torchxb then takes is NumPy already."""
    return False


fits = put = gae = _decline


def is_aligned(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % 64 == 0


def instruction_set() -> None:
    return None
