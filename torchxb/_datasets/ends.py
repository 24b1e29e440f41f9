"""Works out where a flat table of steps has its episodes' ends, and which rows are transitions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.chunks import in_chunks
from torchxb._core.values import as_array
from torchxb._datasets.trees import Flags, leaves, row_bytes
from torchxb_kernels.interface import Array


class Ends(NamedTuple):
    """One flag for each row of the source."""

    terminals: Flags
    timeouts: Flags
    is_kept: Flags  # False for a row that is no transition.
    has_successor: Flags  # True if the following row holds this row's next observation.


def find_ends(arrays: Mapping[str, Any], flags: Mapping[str, Flags], limit: float | None) -> Ends:
    """`flags` are the source's own, under D4RL's names, and `limit` is the time limit if given."""
    terminals = flags["terminals"]
    is_valid = flags.get("valids", np.ones_like(terminals))
    timeouts = _time_limits(arrays, flags, is_limit_given=limit is not None)
    if limit is not None and limit != math.inf:
        rows_so_far = np.arange(1, len(terminals) + 1, dtype=np.int64)
        last_end = np.maximum.accumulate(np.where(terminals | timeouts | ~is_valid, rows_so_far, 0))
        steps = rows_so_far - last_end  # This is 0 on a row that is already an end.
        timeouts |= (steps > 0) & (steps % limit == 0)

    has_successor = ~timeouts & ~_final_terminals(flags)
    if "valids" in flags:  # An invalid row is there only to be the next observation of another.
        has_successor[:-1] |= ~is_valid[1:]
    has_successor[-1:] = False
    is_kept = is_valid
    if "next_observations" not in arrays:
        is_kept = is_valid & (has_successor | terminals)
    # The row before one that is left out becomes its trajectory's last. A terminal flag says so
    # already, unless the source plays on after it.
    plays_on = has_successor[:-1] & is_valid[1:]
    timeouts[:-1] |= ~is_kept[1:] & (~terminals[:-1] | plays_on)
    return Ends(terminals, timeouts, is_kept, has_successor)


def _final_terminals(flags: Mapping[str, Flags]) -> Flags:
    """The terminal rows after which the source starts another trajectory.

    Some sources play on after a terminal step. Antmaze sets the flag for as long as the ant is near
    its goal, so its terminals come in runs, and only `timeouts` end a trajectory.
    """
    terminals = flags["terminals"]
    if "timeouts" not in flags or "episode_terminals" in flags:
        return terminals
    padded = np.pad(terminals, 1)
    return terminals & ~padded[:-2] & ~padded[2:]


def _time_limits(
    arrays: Mapping[str, Any], flags: Mapping[str, Flags], is_limit_given: bool
) -> Flags:
    """The rows at which an episode is cut off, as the source marks them or else as it shows."""
    terminals = flags["terminals"]
    none = np.zeros_like(terminals)
    if "timeouts" in flags or "episode_terminals" in flags:
        return flags.get("timeouts", none) | flags.get("episode_terminals", none) & ~terminals
    if "valids" in flags:
        return none
    breaks = _breaks(arrays, len(terminals))
    # With no rewards there is no task to finish, so `terminals` can only mark where the recorded
    # trajectories end, as in OGBench's downloads.
    are_terminals_all_ends = terminals[:-1].all() or ("rewards" not in arrays and terminals.any())
    if not (breaks.any() or is_limit_given or are_terminals_all_ends):
        raise ValueError(
            "nothing in the dataset marks time limits, so its episodes would run into each other: "
            "it has no `timeouts`, and no `next_observations` that ever differ from the following "
            "row's observations. Give the limit as episode_length=, or math.inf if there is none"
        )
    return breaks & ~terminals


def _breaks(arrays: Mapping[str, Any], count: int) -> Flags:
    """The rows whose next observation is not the following row's observation."""
    breaks = np.zeros(count, np.bool_)
    if "next_observations" not in arrays:
        return breaks
    current = dict(leaves({"": arrays["observations"]}))
    for name, following in leaves({"": arrays["next_observations"]}):
        if name not in current or tuple(current[name].shape) != tuple(following.shape):
            continue
        for rows in in_chunks(count - 1, 2 * row_bytes(following), "Finding episodes"):
            later = current[name][rows.start + 1 : rows.stop + 1]
            breaks[rows] |= _rows_differ(as_array(following[rows]), as_array(later))
    return breaks


def _rows_differ(a: Array, b: Array) -> Flags:
    """NaN counts as equal to NaN, and floats of two widths are compared in the narrower."""
    if a.dtype.kind == b.dtype.kind == "f":
        dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
    differs = (a != b) & ~(np.isnan(a) & np.isnan(b)) if a.dtype.kind in "fc" else a != b
    return np.asarray(differs.any(axis=tuple(range(1, a.ndim))))
