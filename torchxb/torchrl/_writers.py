"""Keeps TorchRL's writers in step with a storage that can refuse a write.

A writer moves its cursor before it calls `set`, and a storage's length only counts the steps
written. After a refusal, the next append would thus skip rows that samplers go on to draw.
"""

from typing import Any

import torch
from torchrl.data import RoundRobinWriter


def rewind(storage: Any, index: Any) -> None:
    """Undoes the move of the round-robin writer, if any, whose append at `index` was refused."""
    if not (rows := _appended_rows(index)):
        return
    shape, last = storage._total_shape, storage._last_cursor_index
    length = shape[0] if shape else storage.max_size
    following = 0 if last is None or not len(storage) else (last + 1) % length
    if rows[0] != following and _first_gap(storage, rows) is None:
        return  # It does not follow the last append, so the user called `set`.
    for buffer in storage._attached_entities:
        writer = getattr(buffer, "_writer", None)
        if not isinstance(writer, RoundRobinWriter) or writer._write_count < len(rows):
            continue
        # Before the first write, the length of a storage with several axes is not known.
        if shape is None or writer._cursor == (rows[0] + len(rows)) % length:
            writer._cursor, writer._write_count = following, writer._write_count - len(rows)


def require_no_gap(storage: Any, index: Any) -> None:
    """Refuses a buffer's append beyond the stored steps, from a writer that was not rewound."""
    gap = _first_gap(storage, _appended_rows(index))
    if gap is not None and storage._attached_entities:
        raise RuntimeError(
            f"this append would leave row {gap} unwritten, for samplers to draw. The writer's "
            "cursor is ahead of the storage, as after a refused write. If trying again does not "
            "help, extend a new buffer with buffer[:]"
        )


def _first_gap(storage: Any, rows: list[int]) -> int | None:
    """The first row that would be left unwritten before one of these."""
    stored = storage._len_along_dim0 or 0
    beyond = sorted({row for row in rows if row >= stored})
    return next((wanted for wanted, row in enumerate(beyond, stored) if row != wanted), None)


def _appended_rows(index: Any) -> list[int]:
    """The rows of an index such as writers pass, which is an integer or a tensor of them."""
    if isinstance(index, torch.Tensor) and index.dtype == torch.int64:
        return index.numpy(force=True).ravel().tolist()  # type: ignore[no-any-return]
    return [index] if isinstance(index, int) else []
