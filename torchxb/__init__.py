"""Compressed tensor buffers for reinforcement learning. The SB3 classes are in `torchxb.sb3`."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "BackendUnavailableError",
    "CompressedArray",
    "FieldStats",
    "FormatError",
    "PrioritizedSampler",
    "Stats",
    "TensorBuffer",
    "Windows",
    "__version__",
]

if TYPE_CHECKING:
    from torchxb._core.array import CompressedArray
    from torchxb._core.backends import BackendUnavailableError
    from torchxb._core.errors import FormatError
    from torchxb._core.stats import FieldStats, Stats
    from torchxb._tensor.buffer import TensorBuffer
    from torchxb._tensor.priorities import PrioritizedSampler
    from torchxb._tensor.windows import Windows
else:
    # Each name is imported when it is first used, so that `torchxb --help` need not wait for torch.
    _MODULES = {
        "BackendUnavailableError": "_core.backends",
        "CompressedArray": "_core.array",
        "FieldStats": "_core.stats",
        "FormatError": "_core.errors",
        "PrioritizedSampler": "_tensor.priorities",
        "Stats": "_core.stats",
        "TensorBuffer": "_tensor.buffer",
        "Windows": "_tensor.windows",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'torchxb' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"torchxb.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
