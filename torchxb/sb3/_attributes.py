"""The attributes that a subclass, or its user, has added to a replay buffer.

Files and conversions keep those that are data. Any other object is left for the subclass's
constructor to make again, with a warning. If it holds a column, leaving it out would lose part of
the transitions, so the whole operation is refused instead.
"""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from types import NoneType
from typing import Any

import numpy as np
import torch

from torchxb._core.attributes import assign, attributes_of
from torchxb._core.errors import warn
from torchxb._io import archive, snapshot
from torchxb.sb3._steps import (
    ARRAY_TYPES,
    STATELESS_TYPES,
    has_column,
    lengths,
    may_have_steps,
)
from torchxb_kernels.interface import Refs

_JSON_TYPES = NoneType, bool, int, str
_DATA_TYPES = (*_JSON_TYPES, *ARRAY_TYPES, float, np.generic, bytes, list, tuple, dict, deque, set)
_MAX_VALUES = 5000  # In one attribute's lists and dicts, which go in a file's manifest.
_MISSING = object()


def own(buffer: Any, bare: Any) -> dict[str, Any]:
    """The attributes of `buffer` that `bare`, an instance of torchxb's own class, lacks."""
    attributes = attributes_of(buffer).items()
    return {n: v for n, v in attributes if not hasattr(bare, n) and n not in bare._DERIVED}


def dump(buffer: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes as a tree for a file, which refers to their arrays."""
    tree = {}
    for name, value in attributes.items():
        try:
            tree[name] = _dump(value, buffer, iter(range(_MAX_VALUES)))
        except _UnsavableError as error:
            _leave_out(buffer, name, value, f"a file cannot hold {error}", "pickle the buffer")
    return tree


def load(buffer: Any, tree: Mapping[str, Any], bare: Any) -> None:
    """Sets the attributes of a file on a new buffer, whose `device` is already set."""
    for name, value in own(buffer, bare).items():
        if name not in tree and may_have_steps(value, buffer):
            warn(f"The file has no {name!r}, so that is as {type(buffer).__name__}() left it.")
    for name, node in tree.items():
        if hasattr(bare, name):
            raise ValueError(f"it has a second attribute {name!r}")
        assign(buffer, name, _load(node, buffer.device))


def copy_to_same_slots(source: Any, attributes: Mapping[str, Any], target: Any) -> None:
    """For a target whose transitions lie where they do in the source."""
    for name, value in attributes.items():
        if isinstance(value, _DATA_TYPES):
            assign(target, name, deepcopy(value))
        else:
            _leave_out_object(source, name, value)


def copy_to_other_slots(
    source: Any, attributes: Mapping[str, Any], target: Any, unused: Any, slots: Refs
) -> None:
    """For a target whose first transitions are those in these slots of the source.

    `unused` is a new buffer like the source. Comparing with it shows which attributes have changed
    since the constructor, and which depend on the buffer's size.
    """
    index = np.divmod(slots.reshape(-1, target.n_envs), source.n_envs)

    def converted(name: str, value: Any, old: Any, new: Any) -> Any:
        """`old` and `new` are what the constructor makes for the two sizes."""
        if _is_same(value, old):
            return new
        if type(value) is dict and any(may_have_steps(v, source) for v in value.values()):
            old, new = (made if type(made) is dict else {} for made in (old, new))
            return {
                key: converted(
                    f"{name}[{key!r}]", v, old.get(key, _MISSING), new.get(key, _MISSING)
                )
                for key, v in value.items()
            }
        if (column := _moved_column(value, old, new, source, target, index)) is not None:
            return column
        is_count = type(old) is type(new) is int
        depends_on_size = old != new if is_count else lengths(old) != lengths(new)
        is_suspect = may_have_steps(value, source)
        if not isinstance(value, _DATA_TYPES) and not (depends_on_size and is_suspect):
            _leave_out_object(source, name, value)
            return new
        if depends_on_size or has_column(value, source):
            raise ValueError(
                f"cannot keep {name!r}: it depends on the buffer's size, and is not an array with "
                "the axes (buffer_size, n_envs, ...). Make it one, or delete it first"
            )
        if is_suspect:
            warn(f"{name!r} is copied as it is: any entries for steps do not follow them.")
        return deepcopy(value)

    for name, value in attributes.items():
        made = (attributes_of(buffer).get(name, _MISSING) for buffer in (unused, target))
        if (value := converted(name, value, *made)) is not _MISSING:
            assign(target, name, value)


def _moved_column(
    value: Any, old: Any, new: Any, source: Any, target: Any, index: tuple[Refs, Refs]
) -> Any:
    """`value` with its rows where the target has them, or None if it is not a column."""
    rows = index[0][:, 0]
    has_same_envs = source.n_envs == target.n_envs
    if type(value) is type(old) is type(new) is list:
        sizes = len(value), len(old), len(new)
        if has_same_envs and sizes == (source.buffer_size, source.buffer_size, target.buffer_size):
            return deepcopy([value[row] for row in rows]) + new[len(rows) :]
    if not isinstance(value, ARRAY_TYPES):
        return None
    axes: tuple[int, ...]
    if value.shape[:2] == (source.buffer_size, source.n_envs):
        axes, picked = (target.buffer_size, target.n_envs), value[index]
    elif value.shape[:1] == (source.buffer_size,) and has_same_envs:
        axes, picked = (target.buffer_size,), value[rows]
    else:
        return None
    shape = (*axes, *value.shape[len(axes) :])
    if type(new) is type(value) and new.shape[: len(axes)] != axes:
        return None  # The axes only happened to have those lengths.
    if type(new) is not type(value) or (new.shape, new.dtype) != (shape, value.dtype):
        is_tensor = isinstance(value, torch.Tensor)
        new = value.new_zeros(shape) if is_tensor else np.zeros_like(value, shape=shape)  # type: ignore[union-attr]
    new[: len(picked)] = deepcopy(picked) if value.dtype == object else picked
    return new


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, ARRAY_TYPES):
        return (
            (a.shape, a.dtype) == (b.shape, b.dtype) and a.dtype != object and bool((a == b).all())
        )
    with suppress(ValueError, RuntimeError):  # It holds arrays, which compare by element.
        return (a == b) is True
    return False


def _leave_out_object(buffer: Any, name: str, value: Any) -> None:
    problem = f"a {type(value).__name__} is not copied"
    _leave_out(buffer, name, value, problem, "keep its data in arrays")


def _leave_out(buffer: Any, name: str, value: Any, problem: str, remedy: str) -> None:
    if isinstance(value, STATELESS_TYPES) or inspect.isroutine(value):
        return
    if has_column(value, buffer):
        raise ValueError(f"cannot keep {name!r}, since {problem}: {remedy}, or delete it first")
    warn(
        f"{name!r} is left for the buffer's constructor to make again, since {problem}. What it "
        f"holds now is not kept: if that matters, {remedy}."
    )


class _UnsavableError(Exception):
    """Its message names what a file cannot hold."""


def _dump(value: Any, buffer: Any, allowance: Iterator[int]) -> Any:
    """JSON's own values stand for themselves. Any other becomes `{its type: its content}`."""
    if next(allowance, None) is None:
        raise _UnsavableError(f"more than {_MAX_VALUES:,} values outside arrays")
    kind = type(value)
    if kind in _JSON_TYPES:
        return value
    if kind is float:
        return {"float": repr(value)}  # JSON has no infinity.
    if kind in (list, tuple):
        return {kind.__name__: [_dump(member, buffer, allowance) for member in value]}
    if kind is dict:
        return {"dict": [[_dump(x, buffer, allowance) for x in pair] for pair in value.items()]}
    if kind is torch.Tensor:
        try:
            array = _dump_array(value.numpy(force=True), buffer)
        except TypeError:
            raise _UnsavableError(f"a {value.layout} tensor of {value.dtype}") from None
        return {"tensor" if value.is_cpu else "device tensor": array}
    if kind is np.ndarray or isinstance(value, np.generic):
        return {"array" if kind is np.ndarray else "scalar": _dump_array(np.asarray(value), buffer)}
    raise _UnsavableError(f"a {kind.__name__}")


def _dump_array(array: Any, buffer: Any) -> Any:
    if not archive.is_storable(array.dtype):
        raise _UnsavableError(f"an array of {array.dtype}")
    plain = (column for column in buffer._columns().values() if isinstance(column, np.ndarray))
    if any(np.may_share_memory(array, column) for column in plain):
        raise _UnsavableError("a view of another column")
    if array.shape[:1] == (buffer.buffer_size,):
        return snapshot.padded(array)
    return array


def _load(node: Any, device: torch.device) -> Any:
    if type(node) in _JSON_TYPES:
        return node
    ((kind, content),) = node.items()
    if kind == "float":
        return float(content)
    if kind in ("list", "tuple"):
        members = [_load(member, device) for member in content]
        return members if kind == "list" else tuple(members)
    if kind == "dict":
        return {_load(key, device): _load(member, device) for key, member in content}
    array = content.array if isinstance(content, archive.Padded) else content
    if type(array) is np.ndarray:
        if kind in ("array", "scalar"):
            return array if kind == "array" else array[()]
        if kind in ("tensor", "device tensor"):
            return torch.from_numpy(array).to("cpu" if kind == "tensor" else device)
    raise ValueError(f"an attribute has the impossible type {kind!r:.40}")
