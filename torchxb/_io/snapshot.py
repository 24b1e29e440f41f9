"""A store and its columns as plain types and arrays, for pickles and files.

docs/format.md has the keys.
"""

import io
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.array import (
    Column,
    CompressedArray,
    by_stored_field,
    reader_of,
    refs_of,
    stored_array,
)
from torchxb._core.backends import BackendUnavailableError
from torchxb._core.disk import bytes_in_file
from torchxb._core.errors import FormatError, warn_once
from torchxb._core.field import Field
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._core.pages import Geometry
from torchxb._io import mapped
from torchxb._io.archive import (
    FORMAT_VERSION,
    Padded,
    Streamed,
    check_version,
    read,
    refusing_damage,
)
from torchxb._io.atomic import FilePath
from torchxb._io.checking import is_checked, is_taken_unread, require_sound, restore
from torchxb._io.frozen_rows import FrozenRows, rows_in_use
from torchxb._io.needed_pages import copy_of, keep_needed
from torchxb._store.store import Store
from torchxb_kernels.interface import Array
from torchxb_kernels.page_table import PageTable

MAX_STREAMS = 1 << 20
_MAX_AXES = 64  # NumPy's limit, and the C extension's. A column has one more than its items.
_MAX_OFFSET = 1 << 62
_LEAST_TABLE_ROWS = 1 << 20  # Any file may ask for a page table of this size.


def capture(store: Store, columns: Mapping[Any, Column], end: int | None = None) -> dict[str, Any]:
    """The store as it is now, whatever is written to it later. It is quick, and needs the lock.

    The slow part is done by `archive.write` or `in_memory`, which need no lock. Either can be
    given the state once. The rows from `end` on are known to be zeros, and are not searched.
    """
    names, is_sending = list(columns), mapped.is_sending.get()
    frozen = {name: FrozenRows(stored_array(columns[name]), end, store.guard) for name in names}
    described: Any = {name: {"field": None, "rows": frozen[name].streamed} for name in names}
    sent = {name for name in names if is_sending and isinstance(columns[name], np.ndarray)}
    fields: dict[str, Any] = {}
    for field, members in by_stored_field(list(columns.values())).items():
        label, own = str(field.spec.name), [names[c] for c in members]
        while label in fields:  # A column from another buffer can repeat a name.
            label += "'"
        if is_sending and (pages := mapped.pages_by_path(field, is_checked(store.guard))):
            fields[label] = _description(field) | pages
            sent.update(own)
        else:
            moment = _description(field), copy_of(field.table), [frozen[name] for name in own]
            fields[label] = partial(_field_state, field, *moment)
        for name in own:
            described[name]["field"] = label
    for name in sent:
        if by_path := _by_path(stored_array(columns[name]), end):
            described[name]["rows"] = by_path
    return {
        "format": FORMAT_VERSION,
        "options": store.options.saved(),
        "fields": fields,  # These come first, since finishing one may renumber its references.
        "columns": described,
    }


def in_memory(state: dict[str, Any]) -> dict[str, Any]:
    """Finishes what `capture` began, as plain types and arrays for a pickle."""
    fields = {name: part() if callable(part) else part for name, part in state["fields"].items()}
    for field in fields.values():
        if isinstance(field["pages"], Streamed):
            field["pages"] = list(field["pages"].parts)
    for column in state["columns"].values():
        rows = column["rows"]() if callable(column["rows"]) else column["rows"]
        if isinstance(rows, Streamed):
            column |= {"rows": rows.joined(), "length": rows.length}
    return state | {"fields": fields}


def load(
    state: dict[str, Any], in_epochs: bool = False, options: Options | None = None
) -> tuple[Store, dict[Any, Column]]:
    """Uses the arrays of `state` in place. Raises FormatError unless every item can be decoded.

    `options` take the place of the saved ones, except for the codec, which the records are in.
    """
    with refusing_damage():
        check_version(state.get("format"))
        saved_options = Options.from_saved(state["options"])
        options = replace(options or saved_options, codec=saved_options.codec)
        store = _store_for(options, in_epochs)
        saved = state["columns"]
        arrays = {name: _load_array(saved[name]) for name in saved}
        columns: dict[Any, Column] = {name: arrays[name].array for name in saved}
        sharers: dict[Any, list[Any]] = {name: [] for name in (None, *state["fields"])}
        for name in saved:
            sharers[saved[name]["field"]].append(name)
        for label, field_state in state["fields"].items():
            names = sharers[label]
            field = _load_field(store, field_state, [arrays[name] for name in names])
            columns |= {name: CompressedArray(field, arrays[name].array) for name in names}
    fields = state["fields"].values()
    mapped.watch(store.guard, chain((a for a, _ in arrays.values()), *(f["pages"] for f in fields)))
    if not any(map(is_taken_unread, fields)):
        store.clean(list(columns.values()))  # Files of version 1 can be mostly dead pages.
    store.has_mapped_columns = any(bytes_in_file(array) for array, _ in arrays.values())
    return store, columns


def read_file(
    source: FilePath | io.BytesIO, kind: str, mmap: bool = False, verify: bool = True
) -> dict[str, Any]:
    """The state in a file, for `load`. Raises FormatError unless it is of this kind."""
    if not (verify or mmap):
        raise ValueError("verify=False needs mmap=True: otherwise the whole file is read anyway")
    state = read(source, mmap, verify)
    if state.get("kind") != kind:
        raise FormatError(
            f"the file holds a {kind_of(state)}, not a {kind}: load it with that class"
        )
    return state


def kind_of(state: dict[str, Any]) -> str:
    """The class that a file names, short and with no control codes, for an error message."""
    return repr(str(state.get("kind"))[:40])[1:-1]


class ColumnForm(NamedTuple):
    """What a loaded column must be like. An `item` or a `dtype` of None allows any."""

    rows: tuple[int, ...]
    item: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    field: str | None = None  # If the column may be compressed, the name of its field.


def check_columns(
    loaded: Mapping[Any, Column], forms: Mapping[Any, ColumnForm], streams: int
) -> None:
    """Raises ValueError unless the loaded columns are exactly those that `forms` describes."""
    if loaded.keys() != forms.keys():
        raise ValueError(f"it has the columns {list(loaded)}, and should have {list(forms)}")
    for name, (rows, item, dtype, field) in forms.items():
        column = loaded[name]
        fits = column.shape[: len(rows)] == rows and item in (None, column.shape[len(rows) :])
        if isinstance(column, CompressedArray):
            spec = reader_of(column).spec
            fits &= (refs_of(column).shape, spec.name, spec.streams) == (rows, field, streams)
        if not fits or (dtype is not None and dtype != column.dtype):
            raise ValueError(
                f"the column {name!r}, of shape {column.shape}, does not fit the buffer"
            )


def _store_for(options: Options, in_epochs: bool) -> Store:
    """Falls back on `auto` if this machine lacks the back end that the buffer was saved with.

    The store gets no device, so nothing is probed or pinned until the first sample.
    """
    try:
        return Store(options, None, in_epochs)
    except BackendUnavailableError as error:
        warn_once(f"A loaded buffer asks for backend={options.backend!r} and gets 'auto': {error}")
        return Store(replace(options, backend="auto"), None, in_epochs)


def _description(field: Field) -> dict[str, Any]:
    spec = field.spec
    return {
        "name": str(spec.name),  # A Dict space's key need not be a string.
        "shape": spec.shape,
        "dtype": spec.dtype.str,
        "capacity": spec.capacity,
        "streams": spec.streams,
        **field.geometry._asdict(),
    }


def _field_state(
    field: Field, description: dict[str, Any], table: PageTable, columns: list[FrozenRows]
) -> dict[str, Any]:
    refs = [column.load().reshape(-1) for column in columns]
    if not is_checked(field.guard):  # Otherwise the new file could be one that does not load.
        require_sound(field, table, np.sort(np.concatenate(refs), kind="stable"))
    return description | keep_needed(field, table, refs)


def _load_field(store: Store, state: dict[str, Any], refs: list[Padded]) -> Field:
    name = state["name"]
    spec = FieldSpec(
        name, tuple(state["shape"]), np.dtype(state["dtype"]), state["capacity"], state["streams"]
    )
    geometry, head = Geometry(state["shift"], state["span_pages"]), state["head"]
    counts = (*spec.shape, spec.capacity, spec.streams, *geometry, head)
    is_possible = (
        all(type(count) is int and 0 < count < _MAX_OFFSET for count in counts)
        and type(name) is str
        and spec.dtype.kind in "biufc"
        and 0 < len(spec.shape) < _MAX_AXES
        and spec.streams <= MAX_STREAMS
        and geometry.suits(spec.item_bytes)
        and len(refs) > 0
        and all(array.dtype == np.int64 and array.size == spec.capacity for array, _ in refs)
        and _fit_in_table(state["numbers"], geometry.shift)
    )
    if not is_possible:
        raise ValueError(f"the description of {name!r} is impossible")
    field = store.new_field(spec, geometry)
    restore(field, state, [array[:rows].reshape(-1) for array, rows in refs])
    return field


def _fit_in_table(numbers: Array, shift: int) -> bool:
    """Whether each page gets a row of its own, in a page table that is not far larger than they.

    The widest gaps that a save leaves take a row for every 32 bytes of pages.
    """
    rows = max(_LEAST_TABLE_ROWS, 1 << (len(numbers) << shift >> 5).bit_length())
    return numbers.dtype == np.int64 and numbers.shape == np.unique(numbers % rows).shape


def _by_path(array: Array, end: int | None) -> mapped.Call | None:
    rows = rows_in_use(array[:end])
    by_path = mapped.column_by_path(array, rows)
    return by_path and mapped.Call(Padded, by_path, rows)


def padded(array: Array) -> Streamed:
    """A copy of an array for a file, without its unused capacity. It is read back as `Padded`."""
    rows = array[: max(rows_in_use(array), 1)].copy()
    return Streamed(rows.dtype, rows.shape, [rows], len(array))


def _load_array(state: dict[str, Any]) -> Padded:
    rows = state["rows"]
    if isinstance(rows, Padded):
        return rows
    array = np.zeros((state["length"], *rows.shape[1:]), np.dtype(rows.dtype.str))
    array[: len(rows)] = rows
    return Padded(array, len(rows))
