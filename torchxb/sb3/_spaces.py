"""Gymnasium's spaces as JSON values and arrays: those that SB3's buffers can hold."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from torchxb_kernels.interface import Array


def dump_space(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: dump_space(space[key]) for key in space}}
    described = {"shape": space.shape, "dtype": np.dtype(space.dtype).name}
    if isinstance(space, spaces.Box):
        return described | {"type": "Box", "low": _bound(space.low), "high": _bound(space.high)}
    if isinstance(space, spaces.Discrete):
        return described | {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return described | {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return described | {"type": "MultiBinary", "n": space.n}
    raise TypeError(f"cannot save a {type(space).__name__} space")


def load_space(described: dict[str, Any]) -> spaces.Space[Any]:
    """A Box allocates its bounds, so check `element_count` against the file's data first."""
    kind = described["type"]
    if kind == "Dict":
        return spaces.Dict([(key, load_space(value)) for key, value in described["spaces"].items()])
    dtype: Any = np.dtype(described["dtype"])
    if dtype.kind not in "biuf":
        raise ValueError(f"a space cannot have the dtype {dtype}")
    if kind == "Box":
        low, high = (_full_bound(described[end], described["shape"], dtype) for end in _ENDS)
        return spaces.Box(low, high, low.shape, dtype)
    if kind == "Discrete":
        # Older releases of gymnasium have int64 alone, and no argument for it.
        more = {} if dtype == np.int64 else {"dtype": dtype}
        return spaces.Discrete(described["n"], start=described["start"], **more)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(described["nvec"], dtype, start=described["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(described["n"])
    raise ValueError(f"unknown space {kind!r}")


def element_count(described: dict[str, Any]) -> int:
    if described["type"] == "Dict":
        return sum(map(element_count, described["spaces"].values()))
    return math.prod(abs(int(extent)) for extent in described["shape"])


_ENDS = ("low", "high")


def _bound(bound: Array) -> Any:
    """A bound that is the same everywhere becomes text, since JSON has no infinity."""
    return str(bound.flat[0].item()) if bound.size and (bound == bound.flat[0]).all() else bound


def _full_bound(bound: Any, shape: list[int], dtype: np.dtype[Any]) -> Array:
    if isinstance(bound, str):
        return np.full(shape, bound == "True" if dtype.kind == "b" else dtype.type(bound), dtype)
    if (bound.shape, bound.dtype) != (tuple(shape), dtype):
        raise ValueError("a Box's bounds do not fit it")
    return np.asarray(bound)
