"""A store and its columns as plain types and arrays, for pickles and files.

docs/format.md has the keys.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.array import Column, CompressedArray, by_field, stored_array
from torchxb._core.backends import BackendUnavailableError
from torchxb._core.errors import FormatError, warn_once
from torchxb._core.field import Field, FieldSpec
from torchxb._core.options import Options
from torchxb._core.pages import Geometry
from torchxb._io.archive import (
    FORMAT_VERSION,
    FilePath,
    Padded,
    check_version,
    read,
    refusing_damage,
)
from torchxb._store.store import Store
from torchxb_kernels.interface import Array

MAX_STREAMS = 1 << 20
_MAX_OFFSET = 1 << 62
_SPARE_TABLE_ROWS = 1 << 20  # of the page table, which gaps between the pages make larger
_SCAN_BYTES = 1 << 20


def dump(store: Store, columns: Mapping[Any, Column], for_file: bool = False) -> dict[str, Any]:
    """A snapshot that later writes do not change.

    `for_file` copies nothing instead, so the state must be written before the lock is released.
    """
    labels: dict[Field, str] = {}
    for field in by_field(list(columns.values())):
        label = str(field.spec.name)
        while label in labels.values():  # a column may have been taken from another buffer
            label += "'"
        labels[field] = label
    return {
        "format": FORMAT_VERSION,
        "options": asdict(store.options),
        "fields": {label: _dump_field(field) for field, label in labels.items()},
        "columns": {name: _dump_column(c, labels, for_file) for name, c in columns.items()},
    }


def load(state: dict[str, Any], in_epochs: bool = False) -> tuple[Store, dict[Any, Column]]:
    """Takes the arrays of `state` over. Raises FormatError unless every item is safe to decode."""
    with refusing_damage():
        check_version(state.get("format"))
        store = _store_for(Options(**state["options"]), in_epochs)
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
    return store, columns


def read_file(path: FilePath, kind: str) -> dict[str, Any]:
    state = read(path)
    if state.get("kind") != kind:
        raise FormatError(
            f"the file holds a {state.get('kind')!s:.40}, not a {kind}: load it with that class"
        )
    return state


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
    """A back end describes the machine that saved the buffer, not the data.

    With no device, nothing is probed or pinned until the first sample.
    """
    try:
        return Store(options, None, in_epochs)
    except BackendUnavailableError as error:
        warn_once(f"A loaded buffer asks for backend={options.backend!r} and gets 'auto': {error}")
        return Store(replace(options, backend="auto"), None, in_epochs)


def _dump_field(field: Field) -> dict[str, Any]:
    spec, state = field.spec, field.pages.state()
    numbers = sorted(state["pages"])
    return {
        "name": str(spec.name),  # a Dict key may be any object
        "shape": spec.shape,
        "dtype": spec.dtype.str,
        "capacity": spec.capacity,
        "streams": spec.streams,
        **field.pages.geometry._asdict(),
        "head": state["head"],
        "numbers": np.array(numbers, np.int64),
        "pages": [state["pages"][number] for number in numbers],
    }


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
        and 0 < len(spec.shape) < 32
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
    field.restore({"head": head, "pages": pages}, [array[:rows] for array, rows in refs])
    return field


def _fit_in_table(numbers: Array) -> bool:
    """Whether pages of these numbers all get a row of their own in a table of a sane size."""
    rows = _SPARE_TABLE_ROWS << (len(numbers) >> 16).bit_length()
    return numbers.dtype == np.int64 and numbers.shape == np.unique(numbers % rows).shape


def _dump_column(column: Column, labels: Mapping[Field, str], for_file: bool) -> dict[str, Any]:
    array = stored_array(column)
    rows = _rows_in_use(array)
    state = {"field": labels[column._field] if isinstance(column, CompressedArray) else None}
    if for_file:
        return state | {"rows": Padded(array, rows)}
    return state | {"rows": array[:rows].copy(), "length": len(array)}


def _rows_in_use(array: Array) -> int:
    """Leaves out the rows of zeros at the end, which is where unused capacity is."""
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
