"""What a `boundary=` argument means for a table's fields."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._table.fields import Fields
from torchxb._table.leaf import Leaf
from torchxb._table.schema import Schema
from torchxb._table.table import Table
from torchxb_kernels.interface import Array, Refs

# These flags are set when the task itself has ended, and so say nothing of time limits.
_TERMINAL = "terminated", "terminal", "termination"
_LAST = *_TERMINAL, "done", "truncated", "timeout", "truncation", "is_last"
_FIRST = "is_first"


class Rule(NamedTuple):
    """What ends an episode, besides the ends that were recorded."""

    last_flags: frozenset[int]  # the columns that mark an episode's last item
    first_flags: frozenset[int] = frozenset()  # and of those that mark its first
    has_breaks: bool = False  # whether it also ends where `next_x` is not the following `x`

    def is_flagged(self, table: Table, rows: Refs, following: Refs) -> NDArray[np.bool_]:
        """Whether a flag ends the episode between each row and the one that follows it."""
        is_flagged = np.zeros(rows.shape, np.bool_)
        for columns, at in (self.last_flags, rows), (self.first_flags, following):
            for c in columns:
                is_flagged |= is_set(table.require_schema().leaves[c], table.columns[c].take(at))
        return is_flagged


class Flags:
    """The fields of a schema that `boundary="auto"` goes by."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        names = {
            c: leaf.name.removeprefix("next/").removesuffix("s")
            for c, leaf in enumerate(schema.leaves)
            if can_be_flag(leaf)
        }
        last_flags = frozenset(c for c in names if names[c] in _LAST)
        first_flags = frozenset(c for c in names if schema.names[c] == _FIRST)
        # A flag and its `next/` twin agree on nearly every step, whatever became of the stream.
        self.pairs = [
            pair
            for pair in schema.pairs
            if not any(names.get(c) in (*_LAST, _FIRST) for c, _ in pair)
        ]
        self.auto = Rule(last_flags, first_flags, bool(self.pairs))
        self._shows_time_limits = bool(first_flags or self.pairs) or any(
            names[c] not in _TERMINAL for c in last_flags
        )

    def rule(self, boundary: Fields, has_declared_ends: bool) -> Rule | None:
        """Checks a `boundary=` argument. None lets windows cross episodes."""
        given: Any = boundary
        if isinstance(boundary, str):
            if boundary == "auto":
                if not has_declared_ends:
                    self._require_flags()
                return self.auto
            given = [boundary]
        elif not isinstance(boundary, Iterable):
            given = [boundary] if boundary else []
        names = list(given)
        if not all(isinstance(name, str) for name in names):
            raise TypeError(
                f"boundary is a field's name, a list of names, 'auto' or None, not {boundary!r}"
            )
        return Rule(frozenset(flag_column(self.schema, name) for name in names)) if names else None

    def _require_flags(self) -> None:
        remedies = (
            "call end_episodes() after each episode, name the flags with boundary=, or pass "
            "boundary=None to cross episodes"
        )
        if not self.auto.last_flags and not self.auto.first_flags:
            raise ValueError(
                f"nothing marks where episodes end: the fields are {self.schema.names}. Store a "
                f"flag such as 'done', with one value an item, {remedies}"
            )
        if not self._shows_time_limits:
            names = [self.schema.names[c] for c in sorted(self.auto.last_flags)]
            raise ValueError(
                f"nothing marks time limits, so {names} alone could join two episodes. Store "
                f"'truncated' too, {remedies}. If there is no time limit, pass boundary={names}"
            )


def can_be_flag(leaf: Leaf) -> bool:
    return not leaf.is_text and all(extent == 1 for extent in leaf.shape)


def flag_column(schema: Schema, name: str) -> int:
    """The column of a field that is named as a boundary."""
    if not isinstance(name, str):
        raise TypeError(f"boundary must be the name of one field, not {name!r}")
    if name not in schema.names or not can_be_flag(schema.leaves[schema.column_of(name)]):
        raise ValueError(
            f"boundary={name!r} must name a field with one value an item, or be None. "
            f"The fields are {schema.names}"
        )
    return schema.column_of(name)


def is_set(leaf: Leaf, values: Array) -> NDArray[np.bool_]:
    """Whether each stored value of a flag is other than zero."""
    if leaf.is_reinterpreted:  # The column holds bits, and those of -0.0 are not zero.
        return torch.from_numpy(values).view(leaf.dtype).bool().numpy()
    return values.astype(np.bool_, copy=False)
