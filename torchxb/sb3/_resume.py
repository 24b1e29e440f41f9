"""Reads a replay buffer for a `compressed` model, and fits it to that model."""

import os
from typing import Any

from stable_baselines3 import HerReplayBuffer

from torchxb._core.errors import FormatError, warn
from torchxb._core.options import Options
from torchxb._io import archive, snapshot
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._choice import is_ours, is_stock, our_class
from torchxb.sb3._prioritized import PrioritizedReplayBuffer
from torchxb.sb3._replay import ReplayBuffer

_KINDS = "ReplayBuffer", "NStepReplayBuffer", "HerReplayBuffer", "PrioritizedReplayBuffer"
# These describe the stored transitions, or the progress of training, and not the model.
_FROM_LOADED = {"optimize_memory_usage", "beta"}


def is_archive(path: Any) -> bool:
    """Whether `path` names a zip file, as `buffer.save` writes, and so not a pickle."""
    if not (isinstance(path, (str, os.PathLike)) and os.path.isfile(os.path.expanduser(path))):
        return False
    with open(os.path.expanduser(path), "rb") as file:
        return file.read(4) == b"PK\x03\x04"


def read_archive(path: Any, model: Any, truncate_last_traj: bool) -> Any:
    """Does for the file of `buffer.save` what SB3's `load_replay_buffer` does for a pickle."""
    state, earlier = archive.read(path), model.replay_buffer
    if (kind := state.get("kind")) not in _KINDS:
        raise FormatError(f"the file holds a {snapshot.kind_of(state)}, not an SB3 replay buffer")
    cls = type(earlier) if getattr(earlier, "_KIND", None) == kind else our_class(kind)
    buffer = cls._from_file(state, getattr(earlier, "device", model.device))
    if isinstance(buffer, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment when using `HerReplayBuffer`"
        buffer.set_env(model.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    return buffer


def fitted(loaded: Any, model: Any, earlier: Any, options: Options) -> Any:
    """`loaded` as a torchxb buffer that computes the same returns as the model's `earlier` one."""
    n_steps = getattr(earlier, "n_steps", model.n_steps)
    gamma = model.gamma if getattr(earlier, "gamma", None) is None else earlier.gamma
    buffer = _compressed(loaded, earlier, options)
    has_n_steps = hasattr(buffer, "n_steps") and not isinstance(buffer, HerReplayBuffer)
    if n_steps > 1 and not has_n_steps:
        raise ValueError(
            f"the model has n_steps={n_steps}, and the loaded {type(loaded).__name__} has no "
            "n-step returns: give the model n_steps=1, or load another buffer"
        )
    if has_n_steps:
        buffer.n_steps, buffer.gamma = n_steps, gamma
    if isinstance(buffer, ReplayBuffer):
        buffer._may_have_restarted = True
    return buffer


def _compressed(loaded: Any, earlier: Any, options: Options) -> Any:
    cls, is_compressed = type(loaded), isinstance(loaded, CompressedBuffer)
    if not (is_compressed or is_stock(cls)):
        warn(f"The loaded {cls.__name__} is a custom class, so it stays uncompressed.")
        return loaded
    if is_compressed and not is_ours(cls):  # Its constructor may need arguments that we lack.
        return _with_options(loaded, options)
    # As in SB3, the loaded buffer decides the kind, unless the model's is one that SB3 lacks.
    cls, arguments = our_class(cls.__name__), {}
    if _is_beyond_sb3(earlier):
        cls, arguments = type(earlier), earlier._arguments()
        arguments |= {n: getattr(loaded, n, arguments[n]) for n in _FROM_LOADED & arguments.keys()}
    if (
        type(loaded) is cls
        and arguments.items() <= loaded._arguments().items()
        and loaded._store.options.codec == options.codec
    ):
        return _with_options(loaded, options)
    return cls.from_sb3(loaded, **arguments, **vars(options))


def _is_beyond_sb3(buffer: Any) -> bool:
    """Whether it is prioritised, or of a user's subclass."""
    is_subclass = isinstance(buffer, ReplayBuffer) and not is_ours(type(buffer))
    return is_subclass or isinstance(buffer, PrioritizedReplayBuffer)


def _with_options(buffer: Any, options: Options) -> Any:
    buffer._use_options(options)
    limit = options.byte_limit
    if limit is not None and (held := buffer.stats().held_bytes) > limit:
        raise MemoryError(f"the loaded buffer holds {held:,} bytes, and max_bytes is {limit:,}")
    return buffer
