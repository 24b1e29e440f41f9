"""Offline datasets as chunks of transitions, under D4RL's names."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._core.chunks import in_chunks, progress_bar
from torchxb._core.errors import warn
from torchxb._core.values import as_array
from torchxb._tensor.sources import import_extra, opened

Chunks: TypeAlias = Iterator[dict[str, Any]]
Flags: TypeAlias = NDArray[np.bool_]

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("next_observations", "timeouts")


@contextmanager
def d4rl_chunks(source: Any) -> Iterator[tuple[int, Chunks]]:
    """The number of transitions, and the transitions."""
    with opened(source) as everything:
        if missing := [name for name in _REQUIRED if name not in everything]:
            raise ValueError(f"the dataset lacks {missing}: it has {list(everything)}")
        names = [name for name in (*_REQUIRED, *_OPTIONAL) if name in everything]
        arrays = {name: _map(_sliceable, everything[name]) for name in names}
        count = _check_arrays(arrays)
        terminals = _flags("terminals", arrays.pop("terminals"))
        timeouts = _flags("timeouts", arrays.pop("timeouts", np.zeros(count, np.bool_)))
        is_kept = np.ones(count, np.bool_)
        if "next_observations" not in arrays:
            is_kept[:-1], is_kept[-1:] = ~timeouts[:-1], False
            is_kept |= terminals
            # The row before one that is left out becomes its episode's last.
            timeouts[:-1] |= ~is_kept[1:] & ~terminals[:-1]
        if not is_kept.any():
            raise ValueError(f"the dataset has no whole transition in its {count} row(s)")
        yield int(is_kept.sum()), _read_d4rl(arrays, terminals, timeouts, is_kept)


def _read_d4rl(arrays: dict[str, Any], terminals: Flags, timeouts: Flags, is_kept: Flags) -> Chunks:
    row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for _, a in _leaves(arrays))
    if "next_observations" not in arrays:
        pairs = _map(_Successors, arrays.pop("observations"))
    for rows in in_chunks(len(is_kept), row_bytes, "Reading"):
        chunk = _sliced(arrays, rows)
        if "next_observations" not in arrays:
            chunk |= _observed(pairs, rows, terminals[rows])
        chunk["rewards"] = chunk["rewards"].reshape(-1)
        names = "observations", "next_observations", "actions", "rewards"
        chunk = {name: chunk[name] for name in names}
        chunk |= {"terminals": terminals[rows], "timeouts": timeouts[rows]}
        yield chunk if is_kept[rows].all() else _sliced(chunk, is_kept[rows])


class _Successors:
    """Reads each row with the one after it, and no row twice, for files that cannot go back."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._carried = array[:1]

    def read(self, rows: slice, terminals: Flags) -> tuple[Any, Any]:
        """The dataset has no observation after a terminal row, so that row repeats its own."""
        following = self._array[rows.start + 1 : rows.stop + 1]
        join: Any = torch.cat if isinstance(following, torch.Tensor) else np.concatenate
        both = join([self._carried, following])
        self._carried = both[-1:]
        count = len(terminals)
        return both[:count], both[np.minimum(np.arange(count) + ~terminals, len(both) - 1)]


def _observed(pairs: Any, rows: slice, terminals: Flags) -> dict[str, Any]:
    both = _map(lambda pair: pair.read(rows, terminals), pairs)
    return {
        "observations": _map(lambda pair: pair[0], both),
        "next_observations": _map(lambda pair: pair[1], both),
    }


def _sliceable(value: Any) -> Any:
    return value if hasattr(value, "shape") and hasattr(value, "dtype") else as_array(value)


def _check_arrays(arrays: dict[str, Any]) -> int:
    """Returns the number of rows, which all must have."""
    shapes = {name: tuple(array.shape) for name, array in _leaves(arrays)}
    for name in ("rewards", "terminals", "timeouts"):
        shape = shapes.get(name, ())
        if name in arrays and (not shape or shape[1:] not in ((), (1,))):
            raise ValueError(f"{name!r} must have the shape (N,) or (N, 1), not {shape}")
    count: int = shapes["rewards"][0]
    for name, array in _leaves(arrays):
        if shapes[name][:1] != (count,):
            raise ValueError(f"{name!r} has shape {shapes[name]}, but there are {count} rewards")
        if isinstance(array.dtype, np.dtype) and array.dtype.kind not in "biufc":
            raise TypeError(f"{name!r} must hold numbers, and has the dtype {array.dtype}")
    return count


def _flags(name: str, array: Any) -> Flags:
    values = as_array(array[:]).reshape(-1)
    flags = values.astype(np.bool_)
    if (flags != values).any():
        raise ValueError(f"{name!r} must be 0 or 1, and has {values[flags != values][0]}")
    return flags


def minari_chunks(dataset: Any) -> tuple[int, Chunks]:
    """The number of transitions, and each episode's."""
    minari = import_extra("minari", "minari", "from_minari()")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"pass a MinariDataset or its id, not {type(dataset).__name__}")
    if not dataset.total_steps:
        raise ValueError("the dataset has no steps")
    return int(dataset.total_steps), _read_minari(dataset)


def _read_minari(dataset: Any) -> Chunks:
    texts: set[str] = set()
    with progress_bar(dataset.total_steps, "Reading") as bar:
        for episode in filter(len, dataset.iterate_episodes()):
            observations = _numeric("observations", episode.observations, texts)
            actions = _numeric("actions", episode.actions, texts)
            if observations is None or actions is None:
                raise TypeError(f"a buffer holds numbers, and {sorted(texts)} are text")
            terminals = _flags("terminations", episode.terminations)
            timeouts = _flags("truncations", episode.truncations)
            timeouts[-1] |= ~terminals[-1]  # a recording may stop with neither flag
            yield {
                "observations": _sliced(observations, slice(-1)),
                "next_observations": _sliced(observations, slice(1, None)),
                "actions": actions,
                # An episode whose rewards were all Python's 0 is stored as integers.
                "rewards": episode.rewards * 1.0,
                "terminals": terminals,
                "timeouts": timeouts,
            }
            bar.update(len(episode))
    if texts:
        warn(f"A buffer holds numbers, so the text in {sorted(texts)} was left out.")


def _numeric(name: str, value: Any, texts: set[str]) -> Any:
    """Tuples become dicts by position. Text becomes None, and its name joins `texts`."""
    if isinstance(value, tuple):
        value = {str(index): member for index, member in enumerate(value)}
    if isinstance(value, Mapping):
        members = {key: _numeric(f"{name}/{key}", value[key], texts) for key in value}
        return {key: member for key, member in members.items() if member is not None} or None
    if np.asarray(value).dtype.kind in "OSU":
        texts.add(name)
        return None
    return np.asarray(value)


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map(function, tree[key]) for key in tree}
    return function(tree)


def _sliced(tree: Any, rows: Any) -> Any:
    return _map(lambda array: array[rows], tree)


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
