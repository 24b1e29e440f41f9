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
from torchxb._core.values import as_array, refuse_masked, whole_number
from torchxb._datasets.sources import import_extra, opened
from torchxb_kernels.interface import Array

Chunks: TypeAlias = Iterator[dict[str, Any]]
Flags: TypeAlias = NDArray[np.bool_]

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("next_observations", "timeouts")


@contextmanager
def d4rl_chunks(source: Any, episode_length: int | None) -> Iterator[tuple[int, Chunks]]:
    """Opens a dataset, and gives the number of its transitions and an iterator over them."""
    if episode_length is not None:
        episode_length = whole_number("episode_length", episode_length, 1, 1 << 62)
    with opened(source) as everything:
        if missing := [name for name in _REQUIRED if name not in everything]:
            raise ValueError(f"the dataset lacks {missing}: it has {list(everything)}")
        names = [name for name in (*_REQUIRED, *_OPTIONAL) if name in everything]
        arrays = {name: _map(_sliceable, everything[name]) for name in names}
        count = _check_arrays(arrays)
        terminals = _flags("terminals", arrays.pop("terminals"))
        timeouts = _timeouts(arrays, terminals, episode_length)
        arrays.pop("timeouts", None)
        is_kept = np.ones(count, np.bool_)
        if "next_observations" not in arrays:
            is_kept[:-1], is_kept[-1:] = ~timeouts[:-1], False
            is_kept |= terminals
            # The row before one that is left out becomes its episode's last.
            timeouts[:-1] |= ~is_kept[1:] & ~terminals[:-1]
        if not is_kept.any():
            raise ValueError(f"the dataset has no whole transition in its {count} row(s)")
        yield int(is_kept.sum()), _read_d4rl(arrays, terminals, timeouts, is_kept)


def _timeouts(arrays: dict[str, Any], terminals: Flags, episode_length: int | None) -> Flags:
    """The rows at which an episode is cut off, as the dataset gives them or else as it shows."""
    if "timeouts" in arrays:
        timeouts = _flags("timeouts", arrays["timeouts"])
    else:
        breaks = _breaks(arrays, len(terminals))
        timeouts = np.zeros_like(terminals) if breaks is None else breaks & ~terminals
        is_unknown = breaks is None or not (breaks | terminals).any()
        if is_unknown and episode_length is None and not terminals[:-1].all():
            warn(
                "The dataset has no `timeouts`, and no `next_observations` that show where an "
                "episode was cut off, so transitions and sequences may join two episodes. Add "
                "`timeouts`, all False if there are none, or give the limit as episode_length=."
            )
    if episode_length is not None:
        rows_so_far = np.arange(1, len(terminals) + 1, dtype=np.int64)
        last_end = np.maximum.accumulate(np.where(terminals | timeouts, rows_so_far, 0))
        steps = rows_so_far - last_end  # This is 0 on a row that is already an end.
        timeouts |= (steps > 0) & (steps % episode_length == 0)
    return timeouts


def _breaks(arrays: dict[str, Any], count: int) -> Flags | None:
    """The rows whose next observation is not the following row's. None if nothing compares."""
    if "next_observations" not in arrays:
        return None
    current = dict(_leaves({"": arrays["observations"]}))
    pairs = [
        (current[name], following)
        for name, following in _leaves({"": arrays["next_observations"]})
        if name in current and tuple(current[name].shape) == tuple(following.shape)
    ]
    breaks = np.zeros(count, np.bool_)
    for observations, following in pairs:
        for rows in in_chunks(count - 1, 2 * _row_bytes(following), "Finding episodes"):
            later = observations[rows.start + 1 : rows.stop + 1]
            breaks[rows] |= _rows_differ(as_array(following[rows]), as_array(later))
    return breaks if pairs else None


def _rows_differ(a: Array, b: Array) -> Flags:
    """NaN counts as equal to NaN, and floats of two widths are compared in the narrower."""
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b)) if a.dtype.kind in "fc" else a != b
    return np.asarray(differs.any(axis=tuple(range(1, a.ndim))))


def _read_d4rl(arrays: dict[str, Any], terminals: Flags, timeouts: Flags, is_kept: Flags) -> Chunks:
    row_bytes = sum(_row_bytes(array) for _, array in _leaves(arrays))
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


def _row_bytes(array: Any) -> int:
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


class _Successors:
    """Reads each row with the one after it. No row is read twice, since going back can be slow."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._carried = array[:1]

    def read(self, rows: slice, terminals: Flags) -> tuple[Any, Any]:
        """The rows and their successors. A terminal row has none, so it repeats itself."""
        following = self._array[rows.start + 1 : rows.stop + 1]
        join: Any = torch.cat if isinstance(following, torch.Tensor) else np.concatenate
        both = join([self._carried, following])
        self._carried = both[-1:]
        successors = np.arange(len(terminals), dtype=np.int64) + ~terminals
        return both[: len(terminals)], both[np.minimum(successors, len(both) - 1)]


def _observed(pairs: Any, rows: slice, terminals: Flags) -> dict[str, Any]:
    both = _map(lambda pair: pair.read(rows, terminals), pairs)
    return {
        "observations": _map(lambda pair: pair[0], both),
        "next_observations": _map(lambda pair: pair[1], both),
    }


def _sliceable(value: Any) -> Any:
    refuse_masked(value)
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
    """The number of transitions, and an iterator that gives an episode of them at a time."""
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
    lengths: list[tuple[int, int]] = []  # each episode's id, and the steps that Minari gave of it
    with progress_bar(dataset.total_steps, "Reading") as bar:
        for episode in dataset.iterate_episodes():
            lengths.append((int(episode.id), len(episode)))
            if not len(episode):
                continue
            observations = _numeric("observations", episode.observations, texts)
            actions = _numeric("actions", episode.actions, texts)
            if observations is None or actions is None:
                raise TypeError(f"a buffer holds numbers, and {sorted(texts)} are text")
            terminals = _flags("terminations", episode.terminations)
            timeouts = _flags("truncations", episode.truncations)
            each_step = {"actions": actions, "terminations": terminals, "truncations": timeouts}
            _check_episode(episode, {"observations": observations}, len(episode) + 1)
            _check_episode(episode, each_step, len(episode))
            timeouts[-1] |= ~terminals[-1]  # A recording may stop with neither flag set.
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
    _check_total(dataset, lengths)
    if texts:
        warn(f"A buffer holds numbers, so the text in {sorted(texts)} was left out.")


def _check_episode(episode: Any, arrays: dict[str, Any], rows: int) -> None:
    for name, array in _leaves(arrays):
        if len(array) != rows:
            raise ValueError(
                f"episode {episode.id} has {len(episode)} steps, so it needs {rows} rows of "
                f"{name!r}, and it has {len(array)}: record it again, or leave it out with "
                "dataset.filter_episodes()"
            )


def _check_total(dataset: Any, lengths: list[tuple[int, int]]) -> None:
    """Raises unless Minari gave as many steps as it says that it has."""
    total, read = int(dataset.total_steps), sum(length for _, length in lengths)
    if read == total:
        return
    fault = f"{total - read:,} are missing" if read < total else f"{read - total:,} are too many"
    recorded = dataset.storage.get_episode_metadata([number for number, _ in lengths])
    for (number, length), metadata in zip(lengths, recorded, strict=False):
        if (steps := metadata.get("total_steps", length)) != length:
            fault += f", first in episode {number}, which gave {length:,} of its {steps:,}"
            break
    raise ValueError(
        f"Minari read {read:,} steps of a dataset of {total:,}, so {fault}. In the Arrow and "
        "Parquet formats its reader cuts very long episodes, and those that lack their last "
        "observation. Save long episodes with data_format='hdf5'"
    )


def _numeric(name: str, value: Any, texts: set[str]) -> Any:
    """Turns tuples into dicts by position, and drops text, whose names it adds to `texts`."""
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
