"""Compressed tensor buffers for reinforcement learning. The SB3 classes are in `torchxb.sb3`."""

from torchxb._core.array import CompressedArray
from torchxb._core.backends import BackendUnavailableError
from torchxb._core.errors import FormatError
from torchxb._core.stats import FieldStats, Stats
from torchxb._tensor.buffer import TensorBuffer
from torchxb._tensor.priorities import PrioritizedSampler

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError",
    "CompressedArray",
    "FieldStats",
    "FormatError",
    "PrioritizedSampler",
    "Stats",
    "TensorBuffer",
    "__version__",
]
