"""The form of a TensorBuffer's items: how nested dicts of tensors become columns, and back."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.masked import is_masked_tensor

from torchxb._core.array import Column
from torchxb._core.field import FieldSpec
from torchxb._core.values import as_array
from torchxb._io.snapshot import ColumnForm, check_columns
from torchxb._store.store import RowSpec, Store
from torchxb_kernels.interface import Array

Path = tuple[str, ...]

_BARE_NAME = "item"  # the only field of an item that is not a dict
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
        return _name(self.path)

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
        return _convert(self, self.stored_dtype, value)


class Schema:
    """The fields of an item.

    Each of the `leaves` has a column. The columns in each of the `groups` share their frames.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._given = list(leaves)
        grouped = _pair(self._given)
        self.leaves = [leaf for group in grouped for leaf in group]
        self.names = [leaf.name for leaf in self.leaves]
        if not leaves or len(set(self.names)) < len(leaves):
            raise ValueError(f"fields need names of their own, and these are {self.names}")
        self.groups = [[self.leaves.index(leaf) for leaf in group] for group in grouped]
        self.row_spec = RowSpec(self.names)
        self._tree: Any = _tree([(leaf.path, self.leaves.index(leaf)) for leaf in self._given])
        self._stored = [(c, leaf.shape, leaf.stored_dtype) for c, leaf in enumerate(self.leaves)]
        self._reinterpreted = [
            (c, leaf.dtype) for c, leaf in enumerate(self.leaves) if leaf.is_reinterpreted
        ]

    @classmethod
    def infer(cls, item: Any, is_batch: bool) -> Self:
        """The schema of one item, or of the items along the first axis of a batch."""
        if isinstance(item, tuple):
            raise TypeError("a tuple would be stored as one array: give its parts names in a dict")
        leaves = []
        for path, value in _walk(item):
            shape, dtype = _describe(_name(path), value)
            leaves.append(Leaf(path, shape[is_batch:], dtype))
        return cls(leaves)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"path": list(path), "shape": list(shape), "dtype": str(dtype).removeprefix("torch.")}
            for path, shape, dtype in self._given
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
        return cls(leaves)

    def column_of(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"there is no field {name!r}: the fields are {self.names}")
        return self.names.index(name)

    def with_partner(self, c: int) -> list[int]:
        """A column and its `next_` partner, found by name, whether or not they share frames."""
        path = self.leaves[c].path
        return [
            at
            for at, leaf in enumerate(self.leaves)
            if at == c or path in _present_paths(leaf.path) or leaf.path in _present_paths(path)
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
        if not _collect(self._tree, item, values):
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

    def typed(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Gives each column's tensor its true dtype, in the same list."""
        for c, dtype in self._reinterpreted:
            tensors[c] = tensors[c].view(dtype)
        return tensors

    def nest(self, values: Sequence[Any]) -> Any:
        """Arranges one value for each column in the nested dicts of an item."""
        return _fill(self._tree, values)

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
        given, wanted = [path for path, _ in _walk(item)], [leaf.path for leaf in self._given]
        faults = [f"{_name(path)!r} is missing" for path in wanted if path not in given]
        faults += [f"{_name(path)!r} is not a field" for path in given if path not in wanted]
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


def _name(path: Path) -> str:
    return "/".join(path) if path else _BARE_NAME


def _walk(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(item, Mapping):
        yield path, item
        return
    if not len(item.keys()):
        raise ValueError(f"{_name(path)!r} is an empty dict, so there is nothing to store")
    for key, value in item.items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of an item are strings, and {key!r} is not")
        yield from _walk(value, (*path, str.__str__(key)))


def _present_paths(path: Path) -> Iterator[Path]:
    """The paths whose `next_` partner this would be: `obs` for `next_obs` or `next/obs`."""
    for at, key in enumerate(path):
        if key == "next" or key.startswith("next_"):
            present = () if key == "next" else (key.removeprefix("next_"),)
            yield path[:at] + present + path[at + 1 :]


def _pair(leaves: list[Leaf]) -> list[list[Leaf]]:
    """Puts each `next_x`, or `next/x`, after its `x`."""
    groups = {leaf: [leaf] for leaf in leaves}
    for leaf in leaves:
        for present in (leaf._replace(path=path) for path in _present_paths(leaf.path)):
            if len(groups.get(present, ())) == len(groups.get(leaf, ())) == 1:
                groups[present] += groups.pop(leaf)
    return list(groups.values())


def _tree(columns: list[tuple[Path, int]]) -> Any:
    """Nested dicts like an item's, with the number of a column in place of each value."""
    if len(columns) == 1 and not columns[0][0]:
        return columns[0][1]
    branches: dict[str, list[tuple[Path, int]]] = {}
    for (key, *rest), column in columns:
        branches.setdefault(key, []).append((tuple(rest), column))
    return {key: _tree(branch) for key, branch in branches.items()}


def _fill(tree: Any, values: Sequence[Any]) -> Any:
    if type(tree) is int:
        return values[tree]
    item = {}
    for key, branch in tree.items():  # Before Python 3.12, a comprehension would cost a call.
        item[key] = values[branch] if type(branch) is int else _fill(branch, values)
    return item


def _collect(tree: Any, item: Any, values: list[Any]) -> bool:
    """Puts each leaf of `item` at its column in `values`. False if the keys are not the tree's."""
    if type(tree) is int:
        values[tree] = item
        return not isinstance(item, Mapping)
    if type(item) is not dict:
        item = dict(item.items()) if isinstance(item, Mapping) else {}
    try:
        for key, branch in tree.items():
            if type(branch) is int:
                values[branch] = item[key]
            elif not _collect(branch, item[key], values):
                return False
    except KeyError:
        return False
    return len(item) == len(tree)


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
