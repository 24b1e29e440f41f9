"""Reads a flat table of steps, as D4RL, d3rlpy and OGBench write it, in batches of transitions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchxb._core.chunks import in_chunks
from torchxb._core.values import as_array, refuse_masked, whole_number
from torchxb._datasets.ends import Ends, find_ends
from torchxb._datasets.sources import opened
from torchxb._datasets.trees import Flags, as_flags, leaves, mapped, row_bytes, sliced

# The arrays that have a meaning, with the names that sources give them. The first that is there
# counts. `dones` beside another array of terminals marks every end, as `episode_terminals` does.
_SYNONYMS = {
    "observations": ("observations", "observation", "obs"),
    "next_observations": ("next_observations", "next_observation", "next_obs"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminals": (
        *("terminals", "terminal", "terminations", "termination", "terminated"),
        *("dones", "done"),
    ),
    "timeouts": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "episode_terminals": ("episode_terminals", "dones", "done", "is_last"),
    "valids": ("valids",),
}
_REQUIRED = ("observations", "actions", "terminals")
_FLAGS = ("terminals", "timeouts", "episode_terminals", "valids")


def d4rl_batches(source: Any, episode_length: float | None, infos: bool) -> Iterator[Any]:
    """Batches for `extend`, a few megabytes at a time. The source is checked before the first."""
    if episode_length is not None and episode_length != math.inf:
        episode_length = whole_number("episode_length", episode_length, 1, 1 << 62)
    with opened(source) as everything:
        names = _names_in(everything)
        known = {name: mapped(_sliceable, everything[name]) for name in names.values()}
        count = _count_rows(known, names)
        flags = _read_flags(known, names)
        arrays = {role: known[name] for role, name in names.items() if role not in flags}
        ends = find_ends(arrays, flags, episode_length)
        if not ends.is_kept.any():
            raise ValueError(f"the dataset has no whole transition in its {count} row(s)")
        # D4RL's `metadata` holds a policy's weights, whose lengths can equal `count` by chance.
        skipped = {*known, "metadata"} if infos else {*known, "metadata", "infos"}
        others = {name: everything[name] for name in everything if name not in skipped}
        yield from _read(arrays, ends, _with_a_row_a_step(others, count))


def _names_in(source: Mapping[str, Any]) -> dict[str, str]:
    """The source's own name for each array of _SYNONYMS that it has."""
    names: dict[str, str] = {}
    for role, synonyms in _SYNONYMS.items():
        if found := [name for name in synonyms if name in source and name not in names.values()]:
            names[role] = found[0]
    if missing := [role for role in _REQUIRED if role not in names]:
        raise ValueError(
            f"the dataset lacks {missing}: it has {list(source)}. TensorBuffer.from_episodes takes "
            "data of any other layout"
        )
    return names


def _sliceable(value: Any) -> Any:
    refuse_masked(value)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return value
    is_text = isinstance(value, (list, tuple)) and any(isinstance(v, (str, bytes)) for v in value)
    return np.array(value, object) if is_text else as_array(value)


def _count_rows(arrays: dict[str, Any], names: dict[str, str]) -> int:
    """Checks the arrays' shapes and dtypes, and returns the number of rows that all must have."""
    shapes = {name: tuple(array.shape) for name, array in leaves(arrays)}
    for name in (names[role] for role in ("rewards", *_FLAGS) if role in names):
        shape = shapes.get(name, ())
        if not shape or shape[1:] not in ((), (1,)):
            raise ValueError(f"{name!r} must have the shape (N,) or (N, 1), not {shape}")
    count: int = shapes[names["terminals"]][0]
    for name, shape in shapes.items():
        if shape[:1] != (count,):
            raise ValueError(f"{name!r} has shape {shape}, but {names['terminals']!r} has {count}")
    numeric = {name: arrays[name] for role, name in names.items() if "observations" not in role}
    for name, array in leaves(numeric):
        if isinstance(array.dtype, np.dtype) and array.dtype.kind not in "biufc":
            raise TypeError(f"{name!r} must hold numbers, and has the dtype {array.dtype}")
    return count


def _read_flags(arrays: dict[str, Any], names: dict[str, str]) -> dict[str, Flags]:
    flags = {role: as_flags(names[role], arrays[names[role]]) for role in _FLAGS if role in names}
    if names["terminals"] in ("dones", "done") and "timeouts" in flags:
        dones, timeouts = flags["terminals"], flags["timeouts"]
        if dones[timeouts].all():  # As in SB3, the time limits are among the dones.
            flags["terminals"] = dones & ~timeouts
    # Some of d3rlpy's files flag the last two rows as terminal, and it counts only the last.
    if names.get("episode_terminals") == "episode_terminals":
        flags["terminals"] &= flags["episode_terminals"]
    return flags


def _with_a_row_a_step(tree: Mapping[str, Any], count: int) -> dict[str, Any]:
    kept = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            if members := _with_a_row_a_step(value, count):
                kept[name] = members
        elif isinstance(value, (list, tuple)):
            if len(value) == count:
                kept[name] = _sliceable(value)
        elif tuple(getattr(value, "shape", None) or ())[:1] == (count,):
            kept[name] = _sliceable(value)
    return kept


def _read(arrays: dict[str, Any], ends: Ends, others: dict[str, Any]) -> Iterator[Any]:
    size = sum(row_bytes(array) for _, array in leaves(arrays | others))
    readers = None
    if "next_observations" not in arrays:
        readers = mapped(_Successors, arrays.pop("observations"))
    for rows in in_chunks(len(ends.is_kept), size, "Reading"):
        batch = {} if readers is None else _observed(readers, rows, ends.has_successor[rows])
        batch |= sliced(arrays, rows)
        if "rewards" in batch:
            batch["rewards"] = batch["rewards"].reshape(-1)
        batch |= {"terminals": ends.terminals[rows], "timeouts": ends.timeouts[rows]}
        batch |= sliced(others, rows)
        is_kept = ends.is_kept[rows]
        yield mapped(_decoded, batch if is_kept.all() else sliced(batch, is_kept))


def _decoded(values: Any) -> Any:
    """HDF5 and .npz files give their text as UTF-8 bytes."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "OSU" or values.ndim != 1:
        return values
    return [value.decode() if isinstance(value, bytes) else value for value in values.tolist()]


class _Successors:
    """Reads each row with the one after it. No row is read twice, since going back can be slow."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._carried = array[:1]

    def read(self, rows: slice, has_successor: Flags) -> tuple[Any, Any]:
        """The rows and their successors. A row that has none repeats itself."""
        following = self._array[rows.start + 1 : rows.stop + 1]
        join: Any = torch.cat if isinstance(following, torch.Tensor) else np.concatenate
        both = join([self._carried, following])
        self._carried = both[-1:]
        count = len(has_successor)
        return both[:count], both[np.arange(count, dtype=np.int64) + has_successor]


def _observed(readers: Any, rows: slice, has_successor: Flags) -> dict[str, Any]:
    pairs = mapped(lambda reader: reader.read(rows, has_successor), readers)
    return {
        "observations": mapped(lambda pair: pair[0], pairs),
        "next_observations": mapped(lambda pair: pair[1], pairs),
    }
