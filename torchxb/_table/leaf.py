"""One field of an item: its shape and dtype, and which values it takes."""

import math
import reprlib
from collections import deque
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.masked import is_masked_tensor
from typing_extensions import Self

from torchxb._core.values import as_array, cast, refuse_masked
from torchxb._table.containers import is_non_tensor
from torchxb._table.paths import Path, name_of
from torchxb_kernels.float_errors import call_with
from torchxb_kernels.interface import Array

_MOST_AXES = 64  # NumPy's limit. It ends the search in a list that holds itself.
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
    # Python's 0 does not say that later values will be whole too, as an integer array does. So
    # such a field becomes float64, as if it had begun with 0.0, when it first gets a fraction.
    # A compressed field never does, since it could not be encoded again within one write.
    may_widen: bool = False
    is_text: bool = False  # Its values are strings or None, and its column has codes for them.

    @classmethod
    def infer(cls, path: Path, value: Any, batch_axes: int) -> Self:
        """The field that holds `value`, without its first `batch_axes`."""
        if _begins_with_text(value):
            return cls(path, _texts(path, value).shape[batch_axes:], torch.int64, is_text=True)
        shape, dtype = _describe(path, value)
        leaf = cls(path, shape[batch_axes:], dtype)
        may_widen = leaf.is_small and dtype == torch.int64 and _is_python_int(value)
        return leaf._replace(may_widen=may_widen)

    def to_json(self) -> dict[str, Any]:
        dtype = "text" if self.is_text else str(self.dtype).removeprefix("torch.")
        described = {"path": list(self.path), "shape": list(self.shape), "dtype": dtype}
        return described | ({"may_widen": True} if self.may_widen else {})

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> Self:
        path, shape = described["path"], described["shape"]
        is_text, may_widen = described["dtype"] == "text", bool(described.get("may_widen"))
        dtype = torch.int64 if is_text else vars(torch).get(described["dtype"])
        if not (
            isinstance(dtype, torch.dtype)
            and _is_storable(dtype)
            and all(type(key) is str for key in path)
            and all(type(extent) is int and extent >= 0 for extent in shape)
            and (not may_widen or described["dtype"] == "int64")
        ):
            raise ValueError(f"the description of the field {path!r} is impossible")
        return cls(tuple(path), tuple(shape), dtype, may_widen, is_text)

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def is_small(self) -> bool:
        """Whether the store keeps it in a plain array, whatever the codec."""
        return math.prod(self.shape) * self.dtype.itemsize < 256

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
        """`value` as the column holds it, or as float64 if the field has to widen for it.

        A float field rounds what it is given. Any other change to a value is refused. Text gives an
        array of objects, which the table turns into codes.
        """
        if type(value) is float and self.dtype is torch.float32 and abs(value) < 1e38:
            return np.array(value, np.float32)  # A usual reward skips the slower check of range.
        if self.is_text:
            return _texts(self.path, value)
        if isinstance(value, torch.Tensor) and value.dtype is self.dtype:
            if type(value) is torch.Tensor and self.dtype in _NUMPY_DTYPES:
                return value.numpy(force=True)
            if not is_masked_tensor(value):
                return value.detach().view(_TORCH_DTYPES[self.stored_dtype]).numpy(force=True)
        array, stored = _numbers(self.path, value), _NUMPY_DTYPES.get(self.dtype)
        if array.dtype is stored:
            return array
        if array.dtype.kind == "c" and not self.dtype.is_complex:
            raise ValueError(f"{self.name!r} is {self.dtype}, and cannot hold complex numbers")
        if stored is None:
            return self._rounded_by_torch(array)
        if stored.kind in "fc":
            try:
                return cast(array, stored)
            except ValueError as error:
                raise ValueError(f"cannot store {self.name!r}: {error}") from None
        converted = call_with({"invalid": "ignore"}, lambda: array.astype(stored))
        if np.array_equal(converted, array):
            return converted
        if self.may_widen and array.dtype.kind == "f":
            return array.astype(np.float64)
        raise ValueError(
            f"the first item made {self.name!r} {self.dtype}, which cannot hold "
            f"{array[converted != array].flat[0]}: give that item the dtype that you want"
        )

    def _rounded_by_torch(self, array: Array) -> Array:
        """Converts to a dtype that NumPy lacks. Some of these overflow to NaN or to their limit."""
        limits, finite = torch.finfo(self.dtype), np.abs(array[np.isfinite(array)], dtype=float)
        if finite.max(initial=0) > limits.max * (1 + limits.eps / 8):
            raise ValueError(
                f"cannot store {self.name!r}: {finite.max()} is beyond the range of {self.dtype}"
            )
        return self.convert(torch.from_numpy(array.copy()).to(self.dtype))


def _is_storable(dtype: torch.dtype) -> bool:
    return dtype in _NUMPY_DTYPES or dtype.is_floating_point or dtype.is_complex


def _numbers(path: Path, value: Any) -> Array:
    try:
        array = as_array(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot store {name_of(path)!r}: {error}") from None
    if array.dtype not in _TORCH_DTYPES and array.dtype.newbyteorder() not in _TORCH_DTYPES:
        if isinstance(value, dict):
            raise ValueError(f"{name_of(path)!r} is a dict here, and was not in the first item")
        fault = f"torch has no dtype for {array.dtype}"
        if array.dtype.kind in "OU" and array.size:
            given = np.asarray(value, object).ravel()
            odd = next((x for x in given if not isinstance(x, Number)), given[0])
            fault = f"it is a field of numbers, and was given {reprlib.repr(odd)}"
            fault += ". Put dicts in a tuple, not a list" if isinstance(odd, dict) else ""
        raise TypeError(f"cannot store {name_of(path)!r}: {fault}")
    return array


def _begins_with_text(value: Any) -> bool:
    for _ in range(_MOST_AXES):
        if value is None or isinstance(value, str) or is_non_tensor(value):
            return True
        if isinstance(value, (list, tuple, deque)) and value:
            value = value[0]
        elif getattr(getattr(value, "dtype", None), "kind", "f") in "OTU":  # NumPy's or pandas'
            value = next(np.asarray(value, object).flat, None)
        else:
            break
    return False


def _texts(path: Path, value: Any) -> Array:
    refuse_masked(value)
    array = np.asarray(value.tolist() if is_non_tensor(value) else value, object)
    for one in array.flat:
        if not (one is None or isinstance(one, str)):
            raise TypeError(
                f"cannot store {name_of(path)!r}: it began with text or None, so it is a field of "
                f"text, and was given {reprlib.repr(one)}"
            )
    return array


def _describe(path: Path, value: Any) -> tuple[tuple[int, ...], torch.dtype]:
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], torch.Tensor):
        shape, dtype = _describe(path, value[0])
        return (len(value), *shape), dtype
    if not isinstance(value, torch.Tensor):
        array = _numbers(path, value)
        if array.dtype == np.int32 and _is_python_int(value):  # NumPy 1 on Windows makes these.
            return array.shape, torch.int64
        return array.shape, _TORCH_DTYPES[array.dtype.newbyteorder("=")]
    if not _is_storable(value.dtype) or value.layout != torch.strided or value.is_nested:
        raise TypeError(f"cannot store {name_of(path)!r}: it is not a dense tensor of numbers")
    return tuple(value.shape), value.dtype


def _is_python_int(value: Any) -> bool:
    """Whether this is one of Python's integers, or a nested sequence that starts with one."""
    if isinstance(value, (list, tuple, range)):
        return bool(value) and _is_python_int(value[0])
    return isinstance(value, int)
