"""A store and its columns as plain types and arrays, for pickles and files.

docs/format.md has the keys.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.array import Column, CompressedArray, by_stored_field, stored_array, stored_field
from torchxb._core.backends import BackendUnavailableError
from torchxb._core.disk import bytes_in_file
from torchxb._core.errors import FormatError, warn_once
from torchxb._core.field import Field
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._core.pages import Geometry
from torchxb._io import mapped
from torchxb._io.archive import FORMAT_VERSION, Padded, check_version, read, refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._store.store import Store
from torchxb_kernels.interface import Array

MAX_STREAMS = 1 << 20
_MAX_AXES = 64  # NumPy's limit, and the C extension's. A column has one more than its items.
_MAX_OFFSET = 1 << 62
_SPARE_TABLE_ROWS = 1 << 20  # Gaps between page numbers make the page table larger: by this much.
_SCAN_BYTES = 1 << 20


class _Checked(NamedTuple):
    """Marks a field that was sent by path, with its pages' counts. No file can hold this type."""

    counts: Array


def dump(
    store: Store, columns: Mapping[Any, Column], for_file: bool = False, end: int | None = None
) -> dict[str, Any]:
    """A snapshot that later writes do not change.

    `for_file` copies nothing instead, so the state must be written before the lock is released.
    `end` is a row from which nothing can have been written, and spares a search of the rest.
    """
    labels: dict[Field, str] = {}
    for field in by_stored_field(list(columns.values())):
        label = str(field.spec.name)
        while label in labels.values():  # A column from another buffer can repeat a name.
            label += "'"
        labels[field] = label
    return {
        "format": FORMAT_VERSION,
        "options": store.options.saved(),
        "fields": {label: _dump_field(field) for field, label in labels.items()},
        "columns": {name: _dump_column(c, labels, for_file, end) for name, c in columns.items()},
    }


def load(
    state: dict[str, Any], in_epochs: bool = False, options: Options | None = None
) -> tuple[Store, dict[Any, Column]]:
    """Uses the arrays of `state` in place. Raises FormatError unless every item can be decoded.

    `options` take the place of the saved ones.
    """
    with refusing_damage():
        check_version(state.get("format"))
        store = _store_for(options or Options.from_saved(state["options"]), in_epochs)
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
    store.has_mapped_columns = any(bytes_in_file(array) for array, _ in arrays.values())
    return store, columns


def read_file(path: FilePath, kind: str, mmap: bool = False) -> dict[str, Any]:
    state = read(path, mmap)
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
            spec = column._field.spec
            fits &= (column._refs.shape, spec.name, spec.streams) == (rows, field, streams)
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


def _dump_field(field: Field) -> dict[str, Any]:
    spec, state = field.spec, field.pages.state()
    numbers = np.array(sorted(state["pages"]), np.int64)
    pages = [state["pages"][number] for number in numbers.tolist()]
    described = {
        "name": str(spec.name),  # A Dict space's key need not be a string.
        "shape": spec.shape,
        "dtype": spec.dtype.str,
        "capacity": spec.capacity,
        "streams": spec.streams,
        **field.pages.geometry._asdict(),
        "head": state["head"],
        "numbers": numbers,
        "pages": pages,
    }
    if mapped.is_sending.get() and (by_path := mapped.pages_by_path(pages)):
        described |= {"pages": by_path, "checked": _Checked(field.pages.counts_by_page(numbers))}
    return described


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
        and _fit_in_table(state["numbers"])
    )
    if not is_possible:
        raise ValueError(f"the description of {name!r} is impossible")
    pages = dict(zip(state["numbers"].tolist(), state["pages"], strict=True))
    field = store.new_field(spec, geometry)
    if isinstance(checked := state.get("checked"), _Checked):
        field.restore_checked({"head": head, "pages": pages}, state["numbers"], checked.counts)
    else:
        field.restore({"head": head, "pages": pages}, [array[:rows] for array, rows in refs])
    return field


def _fit_in_table(numbers: Array) -> bool:
    """Whether pages of these numbers all get a row of their own in a table of a sane size."""
    rows = _SPARE_TABLE_ROWS << (len(numbers) >> 16).bit_length()
    return numbers.dtype == np.int64 and numbers.shape == np.unique(numbers % rows).shape


def _dump_column(
    column: Column, labels: Mapping[Field, str], for_file: bool, end: int | None
) -> dict[str, Any]:
    array = stored_array(column)
    rows = _rows_in_use(array[:end])
    state = {"field": labels[stored_field(column)] if isinstance(column, CompressedArray) else None}
    if for_file:
        return state | {"rows": Padded(array, rows)}
    if mapped.is_sending.get() and (by_path := mapped.column_by_path(array, rows)):
        return state | {"rows": mapped.Call(Padded, by_path, rows)}
    return state | {"rows": array[:rows].copy(), "length": len(array)}


def padded(array: Array) -> Padded:
    """An array for a file, without its unused capacity."""
    return Padded(array, _rows_in_use(array))


def _rows_in_use(array: Array) -> int:
    """Leaves out the rows of zeros at the end, which is where unused capacity is.

    Linux maps one shared page of zeros wherever untouched memory is read, so this takes no memory.
    """
    step = max(1, _SCAN_BYTES // max(array[:1].nbytes, 1))
    for end in range(len(array) if array.size else 0, 0, -step):
        rows = np.ascontiguousarray(array[max(end - step, 0) : end])
        data = rows.reshape(len(rows), -1).view(np.uint8)
        if data.max():
            return end - int(np.flip(data.any(axis=1)).argmax())
    return 0


def _load_array(state: dict[str, Any]) -> Padded:
    rows = state["rows"]
    if isinstance(rows, Padded):
        return rows
    array = np.zeros((state["length"], *rows.shape[1:]), np.dtype(rows.dtype.str))
    array[: len(rows)] = rows
    return Padded(array, len(rows))
