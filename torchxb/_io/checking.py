"""Checks stored items before a kernel may trust them: all at a load, or each as it is read."""

from contextlib import suppress
from typing import Any

import numpy as np
from zlib_ng.zlib_ng import crc32

from torchxb._core.array import CompressedArray, refs_of, stored_field
from torchxb._core.codecs import expand
from torchxb._core.errors import FormatError
from torchxb._core.field import Field
from torchxb._core.lock import Guard
from torchxb._io.mapped import MappedPieces
from torchxb._io.members import Member
from torchxb._io.needed_pages import copy_of
from torchxb_kernels.interface import Array, Refs
from torchxb_kernels.page_table import PageTable

_BYTES_AT_ONCE = 1 << 22


def restore(field: Field, state: dict[str, Any], columns: list[Refs]) -> None:
    """Gives a new field the pages of its state, and sees that no kernel meets a damaged item."""
    numbers, saved, uses = state["numbers"], state["pages"], state.get("uses")
    pages = dict(zip(numbers.tolist(), saved, strict=True))
    if (np.diff(numbers) <= 0).any():
        raise ValueError(f"the pages of {field.spec.name!r} are out of order")
    if not is_taken_unread(state) or uses is None:  # Before version 3, files had no `uses`.
        refs = np.concatenate(columns)
        refs.sort(kind="stable")  # A ring is two sorted runs, which this merges in one pass.
        starts = numbers << field.table.shift
        uses = np.searchsorted(refs, starts + field.table.page_bytes) - np.searchsorted(
            refs, starts
        )
    if uses.dtype != np.int64 or uses.shape != numbers.shape or (uses < 0).any():
        raise ValueError(f"the pages of {field.spec.name!r} have impossible counts")
    field.restore_pages(state["head"], pages, uses)
    if not is_taken_unread(state):
        _check_all(field, pages, refs, getattr(saved, "to_verify", None))
    elif is_checked(field.guard) and not saved.is_checked:
        field.guard.before_read += (_check_batch,)


def is_taken_unread(state: dict[str, Any]) -> bool:
    """Whether a field was loaded with `verify=False`, or sent by a process that has it loaded."""
    return type(state["pages"]) is MappedPieces and state["pages"].to_verify is None


def is_checked(guard: Guard) -> bool:
    """Whether all of a store's items are known to be sound."""
    return _check_batch not in guard.before_read


def _check_all(field: Field, pages: dict[int, Array], refs: Refs, member: Member | None) -> None:
    """Raises FormatError unless each of these sorted references leads to a sound item.

    If the pages are mapped, their `member`'s checksum is worked out on the way, so that a file
    which is larger than memory is read only once.
    """
    table, numbers = copy_of(field.table), list(pages)
    for number in numbers[-1:]:  # The field's copy of it has unwritten bytes, which must not pass.
        table.insert(number, np.ascontiguousarray(pages[number]))
    crc, checked, step = 0, 0, max(1, _BYTES_AT_ONCE >> table.shift)
    for at in range(0, len(numbers), step):
        for number in numbers[at : at + step] if member else ():
            crc = crc32(pages[number].data, crc)
        end = int(np.searchsorted(refs, numbers[at : at + step][-1] + 1 << table.shift))
        require_sound(field, table, refs[checked:end])
        checked = end
    require_sound(field, table, refs[checked:])
    if member:
        member.require_checksum(crc)


def _check_batch(columns: list[Any], index: Any) -> None:
    """Runs before each read of a store that was loaded with `verify=False`."""
    with suppress(IndexError):  # The read itself reports a bad index.
        wanted: dict[Field, list[Refs]] = {}
        for column in columns:
            if type(column) is CompressedArray:
                refs = np.ravel(refs_of(column)[tuple(index or ())])
                wanted.setdefault(stored_field(column), []).append(refs)
        for field, parts in wanted.items():
            require_sound(field, field.table, np.sort(np.concatenate(parts)))


def require_sound(field: Field, table: PageTable, refs: Refs) -> None:
    """Raises FormatError if one of these references leads to a damaged item."""
    refs = refs[np.diff(refs, prepend=0) != 0]  # An item and its partner often share one stack.
    valid = field.kernels.check(table, refs, field.geometry.span_pages << table.shift, expand)
    if valid < len(refs):
        raise FormatError(f"the saved item at {refs[valid]} of {field.spec.name!r} is damaged")
