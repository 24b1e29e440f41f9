"""sb3-extra-buffers' names and arguments, on torchxb's buffers. See docs/migrating.md."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from typing_extensions import Self, Unpack

from torchxb._core.options import OptionValues
from torchxb._io.archive import refusing_damage
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from torchxb.sb3._base import CompressedBuffer
from torchxb_kernels.selection import Index

__all__ = [
    "CompressedDictReplayBuffer",
    "CompressedDictRolloutBuffer",
    "CompressedReplayBuffer",
    "CompressedRolloutBuffer",
    "find_buffer_dtypes",
    "find_smallest_dtype",
    "has_igzip",
    "has_numba",
    "init_jit",
]

# Each method's codec, and the level that it has when none is given.
_METHODS = {
    "none": ("none", None),
    "rle": ("rle", None),
    "rle-jit": ("rle", None),
    "rle-old": ("rle", None),
    "gzip": ("gzip", 9),
    "igzip": ("gzip", 3),
    "zstd": ("zstd", 3),
    "lz4-frame": ("lz4", 0),
    "lz4-block": ("lz4", 9),
}
_NO_CONVERSION = {"normalize_images": False, "output_dtype": "raw"}
_WITH_LEVEL = re.compile(r"([a-z]+|[a-z0-9-]+(?=/))/?(-?[0-9]+)")


class _ConvertsObservations(CompressedBuffer):
    """Applies `output_dtype` and `normalize_images` on the device, after decoding."""

    normalize_images: bool
    output_dtype = "raw"

    def _tensors(self, columns: list[Any], index: Index | None = None) -> list[torch.Tensor]:
        tensors = super()._tensors(columns, index)
        for at in range(len(self._OBSERVATIONS) * len(self._spaces)):  # Observations come first.
            if self.output_dtype == "float":
                tensors[at] = tensors[at].float()
            if self.normalize_images:
                tensors[at] = tensors[at] / 255
        return tensors


class CompressedReplayBuffer(_ConvertsObservations, ReplayBuffer):
    """`torchxb.sb3.ReplayBuffer` with sb3-extra-buffers' arguments.

    :param buffer_size: The capacity in transitions, over all environments
    :param observation_space: The space of one observation
    :param action_space: The space of one action
    :param device: Where samples go
    :param n_envs: The number of environments
    :param optimize_memory_usage: Only changes the random draws, to match SB3's
    :param handle_timeout_termination: Whether samples treat a time limit as not done
    :param dtypes: Ignored: observations are kept exactly, in the dtype of their space
    :param normalize_images: Divides sampled observations by 255, under every key of a Dict
    :param compression_method: A method and perhaps a level, as in `rle`, `zstd-3`, `lz4-frame/5`
    :param compression_kwargs: Only `compresslevel` has an effect
    :param decompression_kwargs: Ignored
    :param output_dtype: `raw` for the space's dtype, or `float` for float32
    :param options: Keyword options of torchxb's class, such as `backend` and `max_bytes`. A `codec`
        takes the place of `compression_method`
    :raises ValueError: If the method or an option is unknown

    >>> from gymnasium import spaces
    >>> from torchxb.compat import CompressedReplayBuffer
    >>> space = spaces.Box(0, 255, (4, 84, 84), "uint8")
    >>> buffer = CompressedReplayBuffer(99, space, spaces.Discrete(4), compression_method="zstd5")
    >>> buffer.stats().fields["observations"].codec
    'zstd/5'
    """

    _ARGUMENTS = (*ReplayBuffer._ARGUMENTS, *_NO_CONVERSION)

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        dtypes: Any = None,
        normalize_images: bool = False,
        compression_method: str = "rle",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        output_dtype: Literal["raw", "float"] = "raw",
        **options: Unpack[OptionValues],
    ) -> None:
        if output_dtype not in ("raw", "float"):
            raise ValueError(f"unknown output_dtype {output_dtype!r}: use 'raw' or 'float'")
        self.normalize_images, self.output_dtype = normalize_images, output_dtype
        options.setdefault("codec", _codec(compression_method, compression_kwargs))
        sb3_arguments = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *sb3_arguments, **options)

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: torch.device | str) -> Self:
        with refusing_damage():
            arguments = _NO_CONVERSION | state["arguments"]  # A plain ReplayBuffer saves neither.
        return super()._from_file(state | {"arguments": arguments}, device)


class CompressedDictReplayBuffer(CompressedReplayBuffer, DictReplayBuffer):
    """`CompressedReplayBuffer` for Dict spaces only. It takes that class's arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.compat import CompressedDictReplayBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = CompressedDictReplayBuffer(1000, space, spaces.Discrete(4))
    >>> buffer.observations["camera"].shape
    (1000, 1, 4, 84, 84)
    """


class CompressedRolloutBuffer(_ConvertsObservations, RolloutBuffer):
    """`torchxb.sb3.RolloutBuffer` with sb3-extra-buffers' arguments.

    :param buffer_size: The steps of each environment in one rollout
    :param observation_space: The space of one observation
    :param action_space: The space of one action
    :param device: Where samples go
    :param gae_lambda: The trade between bias and variance in GAE
    :param gamma: The discount factor
    :param n_envs: The number of environments
    :param dtypes: Ignored: observations are kept exactly, in the dtype of their space
    :param normalize_images: Divides sampled observations by 255, under every key of a Dict
    :param compression_method: A method and perhaps a level, as in `rle`, `zstd-3`, `lz4-frame/5`
    :param compression_kwargs: Only `compresslevel` has an effect
    :param decompression_kwargs: Ignored
    :param options: Keyword options of torchxb's class, such as `backend` and `max_bytes`. A `codec`
        takes the place of `compression_method`
    :raises ValueError: If the method or an option is unknown

    >>> from gymnasium import spaces
    >>> from torchxb.compat import CompressedRolloutBuffer
    >>> space = spaces.Box(0, 255, (4, 84, 84), "uint8")
    >>> buffer = CompressedRolloutBuffer(128, space, spaces.Discrete(4), n_envs=8)
    >>> buffer.observations.shape
    (128, 8, 4, 84, 84)
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
        dtypes: Any = None,
        normalize_images: bool = False,
        compression_method: str = "rle",
        compression_kwargs: Mapping[str, Any] | None = None,
        decompression_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[OptionValues],
    ) -> None:
        self.normalize_images = normalize_images
        options.setdefault("codec", _codec(compression_method, compression_kwargs))
        sb3_arguments = device, gae_lambda, gamma, n_envs
        super().__init__(buffer_size, observation_space, action_space, *sb3_arguments, **options)


class CompressedDictRolloutBuffer(CompressedRolloutBuffer, DictRolloutBuffer):
    """`CompressedRolloutBuffer` for Dict spaces only. It takes that class's arguments.

    >>> from gymnasium import spaces
    >>> from torchxb.compat import CompressedDictRolloutBuffer
    >>> space = spaces.Dict(camera=spaces.Box(0, 255, (4, 84, 84), "uint8"))
    >>> buffer = CompressedDictRolloutBuffer(128, space, spaces.Discrete(4), n_envs=8)
    >>> buffer.observations["camera"].shape
    (128, 8, 4, 84, 84)
    """


def _codec(method: str, settings: Mapping[str, Any] | None) -> str:
    name, level = method, (settings or {}).get("compresslevel")
    if isinstance(method, str) and (match := _WITH_LEVEL.fullmatch(method)):
        name, level = match[1], int(match[2])
    if name not in _METHODS:
        raise ValueError(
            f"Unknown compression method {method!r}: use one of {', '.join(_METHODS)}, "
            "with any level after a slash, as in 'lz4-frame/5'"
        )
    codec, default = _METHODS[name]
    if level is None or codec == "none":
        level = default
    elif name == "igzip":
        level = min(max(level, 1), 3)  # Level 0 compresses in igzip, but not in gzip.
    elif codec == "lz4":
        level = min(level, 12)  # LZ4 treats every higher level as 12.
    elif (name, level) == ("gzip", -1):
        level = None  # In zlib, -1 means the default level.
    return codec if level is None else f"{codec}/{level}"


def find_smallest_dtype(max_val: float, signed: bool = False, fallback: Any = np.float32) -> Any:
    """Finds the smallest NumPy type that holds a number.

    :param max_val: The largest value to hold
    :param signed: Whether an integer type must be signed
    :param fallback: The result if no type is large enough
    :return: The smallest integer type that is large enough, or else the smallest float type

    >>> find_smallest_dtype(300)
    <class 'numpy.uint16'>
    """
    for size in (1, 2, 4, 8):
        integer = np.dtype(f"{'i' if signed else 'u'}{size}")
        if max_val <= np.iinfo(integer).max:
            return integer.type
    floats = np.float32, np.float64
    return next((dtype for dtype in floats if max_val <= float(np.finfo(dtype).max)), fallback)


def find_buffer_dtypes(
    obs_shape: int | tuple[int, ...], elem_dtype: Any = np.uint8, compression_method: str = "rle"
) -> dict[str, Any]:
    """Finds the `dtypes` that sb3-extra-buffers would want. torchxb's buffers ignore them.

    :param obs_shape: The shape of one observation, or its number of elements
    :param elem_dtype: The type of its elements
    :param compression_method: Ignored
    :return: `elem_type`, and as `runs_type` the smallest type that counts an observation's elements

    >>> find_buffer_dtypes((4, 84, 84))
    {'elem_type': <class 'numpy.uint8'>, 'runs_type': <class 'numpy.uint16'>}
    """
    return {"elem_type": elem_dtype, "runs_type": find_smallest_dtype(int(np.prod(obs_shape)))}


def init_jit(**dtypes: Any) -> None:
    """Does nothing, since torchxb compiles no kernel for a dtype.

    :param dtypes: Ignored
    """


def has_igzip() -> bool:
    """Says whether the method `igzip` can be used.

    :return: Always True, since it needs no other package here
    """
    return True


def has_numba() -> bool:
    """Says whether the method `rle-jit` can be used.

    :return: Always True, since it needs no other package here
    """
    return True
