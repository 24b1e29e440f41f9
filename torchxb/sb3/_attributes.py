"""Which of a subclass's attributes are columns, and how they follow their transitions.

An array or a tensor with the axes `(buffer_size, n_envs, ...)` is a column, whether it is the
attribute itself or lies in its containers. `_core/attributes.py` says what is kept.
"""

from collections import deque
from collections.abc import Mapping, Sized
from copy import copy
from typing import Any

import numpy as np
import torch

from torchxb._core import attributes
from torchxb._io import snapshot
from torchxb_kernels.interface import Array, Refs

_ARRAY_TYPES = np.ndarray, torch.Tensor


def dump(buffer: Any, own: Mapping[str, Any], columns: list[Any]) -> dict[str, Any]:
    """A buffer's `own` attributes as a tree for a file, which will hold its `columns` too."""
    plain = [column for column in columns if isinstance(column, np.ndarray)]

    def pack(array: Array) -> Any:
        if any(np.may_share_memory(array, column) for column in plain):
            raise TypeError("a file cannot hold a view of another column")
        return snapshot.padded(array) if array.shape[:1] == (buffer.buffer_size,) else array.copy()

    return attributes.dump(buffer, own, pack)


def has_column(value: Any, buffer: Any) -> bool:
    if isinstance(value, _ARRAY_TYPES):
        return value.shape[:2] == (buffer.buffer_size, buffer.n_envs)
    return any(has_column(member, buffer) for member in _members(value).values())


def move(source: Any, own: Mapping[str, Any], target: Any, unused: Any, slots: Refs) -> None:
    """Gives `target` the `own` attributes of `source`, whose `slots` it has in its first ones.

    `unused` is a new buffer with the source's sizes, and `target` is new too. So what differs
    between those two is what the constructor derives from the sizes.
    """
    index = np.divmod(slots.reshape(-1, target.n_envs), source.n_envs)
    buffer_lengths = source.buffer_size, source.buffer_size * source.n_envs

    def moved(name: str, value: Any, old: Any, new: Any) -> Any:
        """`old` is the same part of `unused`, and `new` of `target`. Either may be None."""
        if isinstance(value, _ARRAY_TYPES) and has_column(value, source):
            return _moved_column(value, new, target, index)
        if _size(old) != _size(new) and _is_equal(value, old):
            return new
        if _size(old) != _size(new) or _length(value) in buffer_lengths:
            reason = "it goes with the buffer's size, and lacks the axes (buffer_size, n_envs, ...)"
            raise attributes.refusal(source, name, reason)
        if not (members := _members(value)):
            return value
        container, old, new = copy(value), _members(old), _members(new)
        parts = {key: moved(name, v, old.get(key), new.get(key)) for key, v in members.items()}
        if type(value) is tuple:
            return tuple(parts.values())
        for key, part in parts.items():
            container[key] = part
        return container

    made = attributes.attributes_of(unused), attributes.attributes_of(target)
    for name, value in attributes.copied(source, own).items():
        attributes.assign(target, name, moved(name, value, *(each.get(name) for each in made)))


def _moved_column(column: Any, new: Any, target: Any, index: tuple[Refs, Refs]) -> Any:
    """The rows that get no transition stay as the target's constructor made them, in `new`."""
    shape = (target.buffer_size, target.n_envs, *column.shape[2:])
    if type(new) is not type(column) or (new.shape, new.dtype) != (shape, column.dtype):
        is_tensor = isinstance(column, torch.Tensor)
        new = column.new_zeros(shape) if is_tensor else np.zeros_like(column, shape=shape)
    new[: len(index[0])] = column[index]
    return new


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    return dict(enumerate(value)) if isinstance(value, (list, tuple, deque)) else {}


def _length(value: Any) -> int | None:
    if isinstance(value, _ARRAY_TYPES):
        return len(value) if value.ndim else None
    if isinstance(value, Sized) and not isinstance(value, str):
        return getattr(value, "maxlen", None) or len(value)
    return None


def _size(value: Any) -> Any:
    """A count itself, an array's shape, or a container's length."""
    return value if type(value) is int else getattr(value, "shape", _length(value))


def _is_equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or _size(one) != _size(other):
        return False
    if members := _members(one):
        return all(_is_equal(member, _members(other).get(key)) for key, member in members.items())
    return bool((one == other).all() if isinstance(one, _ARRAY_TYPES) else one == other)
