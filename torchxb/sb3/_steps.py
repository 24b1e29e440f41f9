"""Judges from its sizes whether a subclass's attribute holds something for each transition.

Sizes can match by chance, as a layer of 256 units does a buffer of 256 steps. So only `has_column`,
which does not depend on how full the buffer is, may be the sole reason for a refusal.
"""

import logging
from collections import deque
from collections.abc import Iterator, Sized
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer

from torchxb._core.attributes import attributes_of

ARRAY_TYPES = np.ndarray, torch.Tensor
STATELESS_TYPES = type, np.dtype, torch.dtype, torch.device, spaces.Space
# Their sizes say nothing about the buffer that refers to them.
_UNRELATED_TYPES = (*STATELESS_TYPES, str, ModuleType, logging.Logger, torch.nn.Module, BaseBuffer)


def has_column(value: Any, buffer: Any) -> bool:
    """Whether a value is an array with a row for each step, or holds one of its own."""
    rows, n_envs = buffer.buffer_size, buffer.n_envs
    if isinstance(value, ARRAY_TYPES):
        return value.shape[:1] in ((rows,), (rows * n_envs,))
    kept_anyway = {id(attribute) for attribute in attributes_of(buffer).values()}
    arrays = (part for part in _parts(value) if isinstance(part, ARRAY_TYPES))
    return any(a.shape[:2] == (rows, n_envs) and id(a) not in kept_anyway for a in arrays)


def may_have_steps(value: Any, buffer: Any) -> bool:
    """Whether a value has room for every row, or as many entries as there have been adds."""
    added = (buffer.size(), buffer.size() * buffer.n_envs) if buffer.size() > 4 else ()
    return any(length >= buffer.buffer_size or length in added for length in lengths(value))


def lengths(value: Any) -> list[int]:
    """The lengths of a value and of its parts. An array has those of its first two axes."""
    found: list[int] = []
    for part in _parts(value):
        if isinstance(part, ARRAY_TYPES):
            found += part.shape[:2]
        elif isinstance(part, Sized):
            found.append(len(part))
    return found


def _parts(value: Any, depth: int = 3) -> Iterator[Any]:
    """A value and the first few things in it, a few levels deep."""
    if isinstance(value, _UNRELATED_TYPES):
        return
    yield value
    if depth and not isinstance(value, ARRAY_TYPES):
        members = value if isinstance(value, (dict, list, tuple, deque)) else attributes_of(value)
        for member in islice(members.values() if isinstance(members, dict) else members, 100):
            yield from _parts(member, depth - 1)
