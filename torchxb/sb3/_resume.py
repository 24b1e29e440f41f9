"""Fits the buffer that `load_replay_buffer` has read to a `compressed` model."""

from dataclasses import replace
from typing import Any

from torchxb._core.errors import warn
from torchxb._core.options import Options
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._choice import is_ours, is_stock, our_class
from torchxb.sb3._prioritized import PrioritizedReplayBuffer
from torchxb.sb3._replay import ReplayBuffer

# These describe the stored transitions, or the progress of training, and not the model.
_FROM_LOADED = "optimize_memory_usage", "beta"


def fitted(loaded: Any, earlier: Any, options: Options) -> Any:
    """`loaded` as a torchxb buffer with `options`, to replace the model's `earlier` one."""
    cls, is_compressed = type(loaded), isinstance(loaded, CompressedBuffer)
    if not (is_compressed or is_stock(cls)):
        warn(f"The loaded {cls.__name__} is a custom class, so it stays uncompressed.")
        return loaded
    if is_compressed and not is_ours(cls):  # Its constructor may need arguments that we lack.
        return _with_options(loaded, replace(options, codec=loaded._store.options.codec))
    # As in SB3, the loaded buffer decides the kind, unless the model's is one that SB3 lacks.
    cls, arguments = our_class(cls.__name__), {}
    if _is_beyond_sb3(earlier):
        cls, arguments = type(earlier), earlier._arguments()
        arguments = {k: v for k, v in arguments.items() if not _is_kept(loaded, k)}
    if (
        type(loaded) is cls
        and arguments.items() <= loaded._arguments().items()
        and loaded._store.options.codec == options.codec
    ):
        return _with_options(loaded, options)
    return cls.from_sb3(loaded, **arguments, **vars(options))


def _is_kept(loaded: Any, argument: str) -> bool:
    return argument in _FROM_LOADED and hasattr(loaded, argument)


def _is_beyond_sb3(buffer: Any) -> bool:
    """Whether it is prioritised, a user's subclass, or has n-step returns on a Dict space."""
    if not isinstance(buffer, ReplayBuffer):
        return False
    is_special = isinstance(buffer, PrioritizedReplayBuffer) or not is_ours(type(buffer))
    return is_special or (buffer._is_dict and buffer.n_steps > 1)


def _with_options(buffer: Any, options: Options) -> Any:
    buffer._use_options(options)
    limit = options.byte_limit
    if limit is not None and (held := buffer.stats().held_bytes) > limit:
        raise MemoryError(f"the loaded buffer holds {held:,} bytes, and max_bytes is {limit:,}")
    return buffer
