"""The form of a TensorBuffer's items: how nested dicts of tensors become columns, and back."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.masked import is_masked_tensor

from torchxb._core.array import Column
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._core.pages import check_item_size
from torchxb._core.values import as_array, least_item_bytes
from torchxb._io.snapshot import ColumnForm, check_columns
from torchxb._store.general_write import RowSpec
from torchxb._store.store import Store
from torchxb._table.fields import (
    Fields,
    Path,
    Selection,
    collect,
    name_of,
    walk,
    without_next,
    without_synonym,
)
from torchxb_kernels.interface import Array

_SELECTIONS_KEPT = 64
_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}
# The dtypes that NumPy lacks, such as bfloat16, are stored as integers with the same bits.
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Leaf(NamedTuple):
    """One field of an item."""

    path: Path  # the keys that lead to it
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_reinterpreted(self) -> bool:
        """Whether NumPy lacks the dtype, so that the column holds integers in its place."""
        return self.dtype not in _NUMPY_DTYPES

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return _NUMPY_DTYPES[
            _INTEGERS_BY_SIZE[self.dtype.itemsize] if self.is_reinterpreted else self.dtype
        ]

    def convert(self, value: Any) -> Array:
        if type(value) is torch.Tensor and value.dtype is self.dtype in _NUMPY_DTYPES:
            return value.numpy(force=True)
        return _convert(self, self.stored_dtype, value)


class Schema:
    """The fields of an item.

    Each of the `leaves` has a column. The columns in each of the `groups` share their frames.
    """

    def __init__(self, leaves: Sequence[Leaf], follows: Mapping[str, str]) -> None:
        self._given, self._follows = list(leaves), follows
        grouped = _groups(self._given, follows)
        self.leaves = [leaf for group in grouped for leaf in group]
        self.names = [leaf.name for leaf in self.leaves]
        self.groups = [[self.leaves.index(leaf) for leaf in group] for group in grouped]
        self.row_spec = RowSpec(self.names)
        self._stored = [(c, leaf.shape, leaf.stored_dtype) for c, leaf in enumerate(self.leaves)]
        self._reinterpreted = {c: x.dtype for c, x in enumerate(self.leaves) if x.is_reinterpreted}
        self._selections: dict[tuple[str, ...], Selection] = {}
        self.everything = self._selection(range(len(self.leaves)))

    @classmethod
    def infer(cls, item: Any, is_batch: bool, options: Options) -> Self:
        """The schema of one item, or of the items along the first axis of a batch."""
        if isinstance(item, tuple):
            raise TypeError("a tuple would be stored as one array: give its parts names in a dict")
        for path, value in walk(item):  # This comes first, since converting can take seconds.
            partners = path, *without_next(path), *without_synonym(path)
            if all(options.codec_for(name_of(one)).label != "plain" for one in partners):
                check_item_size(name_of(path), least_item_bytes(value, is_batch))
        leaves = []
        for path, value in walk(item):
            shape, dtype = _describe(name_of(path), value)
            leaves.append(Leaf(path, shape[is_batch:], dtype))
        return cls(leaves, _followers(leaves, options))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "path": list(leaf.path),
                "shape": list(leaf.shape),
                "dtype": str(leaf.dtype).removeprefix("torch."),
                "follows": self._follows.get(leaf.name),
            }
            for leaf in self._given
        ]

    @classmethod
    def from_json(cls, described: list[dict[str, Any]]) -> Self:
        leaves = []
        for leaf in described:
            path, shape, dtype = leaf["path"], leaf["shape"], vars(torch).get(leaf["dtype"])
            if not (
                isinstance(dtype, torch.dtype)
                and _is_storable(dtype)
                and all(type(key) is str for key in path)
                and all(type(extent) is int and extent >= 0 for extent in shape)
            ):
                raise ValueError(f"the description of the field {path!r} is impossible")
            leaves.append(Leaf(tuple(path), tuple(shape), dtype))
        if not any("follows" in leaf for leaf in described):  # Format 1 pairs only `next_x`.
            return cls(leaves, _followers(leaves, None))
        follows = {x.name: leaf["follows"] for x, leaf in zip(leaves, described, strict=True)}
        return cls(leaves, {name: first for name, first in follows.items() if first is not None})

    def column_of(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"there is no field {name!r}: the fields are {self.names}")
        return self.names.index(name)

    def columns_under(self, name: str) -> list[int]:
        """The column of a field, or those of all the fields in a nested dict."""
        if not isinstance(name, str):
            raise TypeError(f"a field's name is a string, with keys joined by '/', not {name!r}")
        inside = [c for c, other in enumerate(self.names) if other.startswith(f"{name}/")]
        return inside if inside and name not in self.names else [self.column_of(name)]

    def select(self, fields: Fields) -> Selection:
        """Checks a `fields=` argument. None selects every field."""
        if fields is None:
            return self.everything
        if not isinstance(fields, Iterable):
            raise TypeError(f"fields is a name or a list of names, not {fields!r}")
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        if not all(type(name) is str for name in names) or names not in self._selections:
            if not names:
                raise ValueError(f"no field is asked for: name some of {self.names}")
            if len(self._selections) >= _SELECTIONS_KEPT:
                self._selections.clear()
            columns = {c for name in names for c in self.columns_under(name)}
            self._selections[names] = self._selection(columns)
        return self._selections[names]

    def with_partner(self, c: int) -> list[int]:
        """A column and its `next_` partner, found by name, whether or not they share frames."""
        path = self.leaves[c].path
        return [
            at
            for at, leaf in enumerate(self.leaves)
            if at == c or path in without_next(leaf.path) or leaf.path in without_next(path)
        ]

    def field_specs(self, capacity: int, streams: int) -> list[FieldSpec]:
        """Describes the storage of each group of columns."""
        firsts = (self.leaves[group[0]] for group in self.groups)
        return [FieldSpec(x.name, x.shape, x.stored_dtype, capacity, streams) for x in firsts]

    def new_columns(self, store: Store, capacity: int, streams: int) -> list[Column]:
        self._check_codecs(store)
        specs = zip(self.field_specs(capacity, streams), self.groups, strict=True)
        return [
            c for spec, group in specs for c in store.new_columns(spec, (capacity,), len(group))
        ]

    def loaded_columns(
        self, loaded: Mapping[str, Column], capacity: int, streams: int
    ) -> list[Column]:
        """Raises ValueError unless these can stand in for new ones."""
        forms = {
            self.names[c]: ColumnForm((capacity,), spec.shape, spec.dtype, spec.name)
            for spec, group in zip(self.field_specs(capacity, streams), self.groups, strict=True)
            for c in group
        }
        check_columns(loaded, forms, streams)
        return [loaded[name] for name in self.names]

    def flatten(self, item: Any, is_batch: bool) -> list[Array]:
        """Checks an item, and returns an array for each column. They may not be copies."""
        values: list[Any] = [None] * len(self.leaves)
        if not collect(self.everything.tree, item, values):
            raise ValueError(self._mismatch(item))
        rows: tuple[int, ...] = ()
        for c, shape, dtype in self._stored:
            value = values[c]
            if type(value) is not np.ndarray or value.dtype is not dtype or self._reinterpreted:
                value = values[c] = _convert(self.leaves[c], dtype, value)
            if is_batch and not c:
                rows = value.shape[:1] or (1,)
            if value.shape != rows + shape:
                raise ValueError(self._wrong_shape(c, value.shape, rows))
        return values

    def by_field(self, argument: str, given: Any) -> Iterator[tuple[Path, Any]]:
        """Walks an argument that has something for each of some fields."""
        if not isinstance(given, Mapping):
            if self.leaves[0].path:
                raise TypeError(f"{argument} is a dict by field, and the fields are {self.names}")
        elif not len(given.keys()):
            raise ValueError(f"{argument} is an empty dict: name some of {self.names}")
        return walk(given)

    def flatten_some(self, given: Any, rows: tuple[int, ...]) -> dict[int, Array]:
        """Checks values for some of the fields, with `rows` as their leading axes. By column."""
        values = {}
        for path, value in self.by_field("values", given):
            c = self.column_of(name_of(path))
            leaf = self.leaves[c]
            if c in values:
                raise ValueError(f"{leaf.name!r} is given twice")
            values[c] = leaf.convert(value)
            if values[c].shape != rows + leaf.shape:
                raise ValueError(
                    f"{leaf.name!r} has shape {values[c].shape}, but ids of shape {rows} and items "
                    f"of shape {leaf.shape} call for {rows + leaf.shape}"
                )
        return values

    def _selection(self, columns: Container[int]) -> Selection:
        paths = {c: leaf.path for leaf in self._given if (c := self.leaves.index(leaf)) in columns}
        return Selection(paths, self._reinterpreted)

    def _check_codecs(self, store: Store) -> None:
        codec = store.options.codec
        store.options.check_fields(self.names)
        for first, *others in ([self.names[c] for c in group] for group in self.groups):
            for name in others if isinstance(codec, Mapping) else ():
                if name in codec and codec[name] != codec.get(first):  # type: ignore[index,union-attr]
                    raise ValueError(
                        f"{name!r} shares the frames of {first!r}, and so its codec: "
                        f"name {first!r} in `codec`"
                    )

    def _mismatch(self, item: Any) -> str:
        given, wanted = [path for path, _ in walk(item)], [leaf.path for leaf in self._given]
        faults = [f"{name_of(path)!r} is missing" for path in wanted if path not in given]
        faults += [f"{name_of(path)!r} is not a field" for path in given if path not in wanted]
        return f"{', '.join(faults)}: the first item fixed the fields as {self.names}"

    def _wrong_shape(self, c: int, given: tuple[int, ...], rows: tuple[int, ...]) -> str:
        shape = self.leaves[c].shape
        fault = f"{self.names[c]!r} has shape {given}, and its items have shape {shape}"
        if given and given[1:] == shape:
            if rows:
                return (
                    f"{self.names[c]!r} has {given[0]} items, and {self.names[0]!r} has {rows[0]}"
                )
            return f"{fault}: add() takes one item, and extend() a batch"
        if rows and given == shape:
            return f"{fault}: extend() takes a batch, and add() one item"
        return fault


def _followers(leaves: list[Leaf], options: Options | None) -> dict[str, str]:
    """For each field that is to share the frames of another, that one's name.

    `next_x` always follows `x`. The other spellings do if `options` gives both the same codec.
    """
    follows: dict[str, str] = {}
    for rule in (without_next, without_synonym) if options else (without_next,):
        for leaf in leaves:
            for present in (leaf._replace(path=path) for path in rule(leaf.path)):
                names = {leaf.name, present.name}
                is_free = present in leaves and names.isdisjoint([*follows, *follows.values()])
                codecs = {options.codec_for(name).label for name in names} if options else ()
                if is_free and (rule is without_next or len(codecs) == 1):
                    follows[leaf.name] = present.name
    return follows


def _groups(leaves: list[Leaf], follows: Mapping[str, str]) -> list[list[Leaf]]:
    """Puts each follower after the field that it follows."""
    groups = {leaf.name: [leaf] for leaf in leaves}
    if not leaves or len(groups) < len(leaves):
        names = [leaf.name for leaf in leaves]
        raise ValueError(f"fields need names of their own, and these are {names}")
    for name, present in follows.items():
        first, second = pair = groups[present] + groups.pop(name)
        if name == present or (first.shape, first.dtype) != (second.shape, second.dtype):
            raise ValueError(f"{name!r} cannot share the frames of {present!r}")
        groups[present] = pair
    return list(groups.values())


def _is_storable(dtype: torch.dtype) -> bool:
    return dtype in _NUMPY_DTYPES or dtype.is_floating_point or dtype.is_complex


def _numbers(name: str, value: Any) -> Array:
    if isinstance(value, dict):
        raise ValueError(f"{name!r} is a dict here, and was not in the first item")
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot store {name!r}: {error}") from None
    if array.dtype not in _TORCH_DTYPES and array.dtype.newbyteorder() not in _TORCH_DTYPES:
        raise TypeError(f"cannot store {name!r}: torch has no dtype for {array.dtype}")
    return array


def _describe(name: str, value: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        shape, dtype = _describe(name, value[0])
        return (len(value), *shape), dtype
    if not isinstance(value, torch.Tensor):
        array = _numbers(name, value)
        if array.dtype == np.int32 and _is_python_int(value):  # NumPy 1 on Windows makes these.
            return array.shape, torch.int64
        return array.shape, _TORCH_DTYPES[array.dtype.newbyteorder("=")]
    if not _is_storable(value.dtype) or value.layout != torch.strided:
        raise TypeError(f"cannot store {name!r}: it is not a dense tensor of plain numbers")
    return tuple(value.shape), value.dtype


def _is_python_int(value: Any) -> bool:
    """Whether this is one of Python's integers, or a nested sequence that starts with one."""
    if isinstance(value, (list, tuple, range)):
        return bool(value) and _is_python_int(value[0])
    return isinstance(value, int)


def _convert(leaf: Leaf, stored: np.dtype[Any], value: Any) -> Array:
    """A float field rounds what it is given. Any other change to a value is refused."""
    if (
        isinstance(value, torch.Tensor)
        and value.dtype == leaf.dtype
        and not is_masked_tensor(value)
    ):
        return (
            value.detach().view(_TORCH_DTYPES[stored]) if leaf.is_reinterpreted else value
        ).numpy(force=True)
    array = _numbers(leaf.name, value)
    if array.dtype.kind == "c" and not leaf.dtype.is_complex:
        raise ValueError(f"{leaf.name!r} is {leaf.dtype}, and cannot hold complex numbers")
    if leaf.is_reinterpreted:
        return _convert(leaf, stored, torch.from_numpy(array.copy()).to(leaf.dtype))
    if stored.kind in "fc" or array.dtype == stored:
        return array.astype(stored, copy=False)
    with np.errstate(invalid="ignore"):
        converted = array.astype(stored)
    if not np.array_equal(converted, array):
        raise ValueError(
            f"the first item made {leaf.name!r} {leaf.dtype}, which cannot hold "
            f"{array[converted != array].flat[0]}: give that item the dtype that you want"
        )
    return converted
