"""A read-only array whose items are decoded when they are asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any, NoReturn, SupportsIndex, TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from torchxb._core.field import Field
from torchxb._core.field_reader import FieldReader
from torchxb_kernels.interface import Array, Refs

_CHUNK_BYTES = 1 << 22


class CompressedArray(NDArrayOperatorsMixin):
    """A read-only view of compressed items, such as an SB3 buffer's `observations`.

    Buffers make these; the constructor is private. Indexing takes any NumPy index, decodes only the
    items that it names, and returns a read-only ndarray. Every other ndarray method and operator
    works on a decoded copy of the whole array. Writing to it raises `TypeError`.

    >>> import numpy as np
    >>> from gymnasium.spaces import Box, Discrete
    >>> from torchxb.sb3 import ReplayBuffer
    >>> buffer = ReplayBuffer(1000, Box(0, 255, (84, 84), np.uint8), Discrete(4), device="cpu")
    >>> buffer.observations
    CompressedArray(shape=(1000, 1, 84, 84), dtype=uint8)
    >>> buffer.observations[:8, 0].shape
    (8, 84, 84)
    """

    __module__ = "torchxb"

    def __init__(self, field: FieldReader, refs: Refs, /) -> None:
        # The rest of the package reads these through the functions below the class.
        self._field = field
        self._refs = refs

    @property
    def shape(self) -> tuple[int, ...]:
        """The buffer's axes, such as steps and environments, then those of one item."""
        return self._refs.shape + self._field.spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the decoded values."""
        return self._field.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes in one decoded element."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size in bytes when decoded. The buffer's `stats` has what it holds."""
        return self.size * self.itemsize

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in np.asarray(self)

    def __repr__(self) -> str:
        return f"CompressedArray(shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        with self._field.guard.lock:
            split = _split_index(parts, self._refs.ndim, self.ndim)
            if split is None:
                result = self._pick_elements(parts)
            else:
                result = self._pick_parts(np.asarray(self._refs[split[0]]), split[1])
        if isinstance(result, np.ndarray):
            result.flags.writeable = False  # A write to this copy would be silently lost.
        return result

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        self._refuse_write()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("compressed data cannot become an array without a copy")
        with self._field.guard.lock:
            array = np.asarray(self._decode(self._refs), dtype)
        array.flags.writeable = copy is True
        return array

    def __dlpack__(self, **options: Any) -> Any:
        """Gives `torch.as_tensor` a decoded copy. Without this it reads one element at a time."""
        return np.array(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # This is DLPack's name for the CPU.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        targets = inputs[:1] if method == "at" else kwargs.get("out", ())
        if any(isinstance(target, CompressedArray) for target in targets):
            self._refuse_write()
        arrays = [np.asarray(x) if isinstance(x, CompressedArray) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in ("fill", "partition", "put", "resize", "setfield", "sort"):
            return self._refuse_write
        if name in ("device", "flags"):  # These need no decoding.
            return getattr(self[:0], name)
        if callable(getattr(np.ndarray, name)):
            return lambda *args, **kwargs: getattr(np.asarray(self), name)(*args, **kwargs)
        return getattr(np.asarray(self), name)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Copied or pickled on its own, without its buffer, this becomes a plain ndarray."""
        return np.array, (np.asarray(self),)

    def _refuse_write(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self._field.spec.name!r} is compressed and cannot be changed in place: "
            "store new values with the buffer's add()"
        )

    def _decode(self, refs: Refs) -> Array:
        for hook in self._field.guard.before_read:
            hook([CompressedArray(self._field, refs)], None)
        out = np.empty(refs.shape + self._field.spec.shape, self.dtype)
        self._field.decode([np.ascontiguousarray(refs)], [out])
        return out

    def _pick_parts(self, refs: Refs, within: tuple[Any, ...]) -> Any:
        """Applies the index `within` to each item, decoding a few megabytes at a time."""
        step = max(1, _CHUNK_BYTES // self._field.spec.item_bytes)
        if not within or refs.size <= step:
            return self._decode(refs)[(slice(None),) * refs.ndim + within]
        chunks = np.split(refs.ravel(), range(step, refs.size, step))
        parts = np.concatenate([self._pick_parts(chunk, within).copy() for chunk in chunks])
        return parts.reshape(refs.shape + parts.shape[1:])

    def _pick_elements(self, key: tuple[Any, ...]) -> Any:
        """Handles any index, by having NumPy apply it to each element's reference and offset."""
        item_shape = self._field.spec.shape
        items = self._refs.reshape(self._refs.shape + (1,) * len(item_shape))
        places = np.arange(math.prod(item_shape)).reshape(item_shape)
        items, places = (np.broadcast_to(axes, self.shape)[key] for axes in (items, places))
        refs, which = np.unique(items, return_inverse=True)
        decoded = self._decode(refs).reshape(len(refs), math.prod(item_shape))
        return decoded[which.reshape(items.shape), places]


Column: TypeAlias = Array | CompressedArray


# Every sample calls these two, and an `attrgetter` takes half the time of a Python function.
reader_of: Callable[[CompressedArray], FieldReader] = attrgetter("_field")
refs_of: Callable[[CompressedArray], Refs] = attrgetter("_refs")


def stored_array(column: Column) -> Array:
    """A plain column itself, or a compressed column's references."""
    return column._refs if isinstance(column, CompressedArray) else column


def stored_arrays(columns: Sequence[Any]) -> list[Any]:
    """`stored_array` of each column, with less overhead."""
    return [c._refs if type(c) is CompressedArray else c for c in columns]


def with_refs(column: CompressedArray, refs: Refs) -> CompressedArray:
    """Other items of the same field, such as a selection or a reordering of the column's own."""
    return CompressedArray(column._field, refs)


def field_name(column: Column) -> str | None:
    """The name of the field that stores a compressed column, or None for a plain column."""
    return column._field.spec.name if isinstance(column, CompressedArray) else None


def by_field(columns: Sequence[Column]) -> dict[FieldReader, list[int]]:
    """The positions of the compressed columns, grouped by the field that stores their frames."""
    groups: dict[FieldReader, list[int]] = {}
    for position, column in enumerate(columns):
        if type(column) is CompressedArray:
            groups.setdefault(column._field, []).append(position)
    return groups


def stored_field(column: CompressedArray) -> Field:
    """The field of one of a store's own columns. Those of an unpacked batch can only be read."""
    return cast(Field, column._field)


def by_stored_field(columns: Sequence[Column]) -> dict[Field, list[int]]:
    """`by_field`, for a store's own columns."""
    return cast("dict[Field, list[int]]", by_field(columns))


def _split_index(
    key: tuple[Any, ...], item_axis: int, ndim: int
) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """Splits `key` into an index of items and one within them, or gives None if it cannot be."""
    skipped = ndim - sum(map(_axes_indexed, key))
    ellipses = [at for at, part in enumerate(key) if part is Ellipsis]
    if skipped < 0 or len(ellipses) > 1 or (ellipses and not skipped):
        return None
    for at in ellipses:
        key = key[:at] + (slice(None),) * skipped + key[at + 1 :]
    reached = list(accumulate(map(_axes_indexed, key), initial=0))
    cut = reached.index(item_axis) if item_axis in reached else len(key)
    items, within = key[:cut], key[cut:]
    # NumPy moves an index array's axes to the front if a slice separates it from an integer.
    is_basic = [_is_slice(part) or type(part) is int for part in key]
    is_separable = all(map(_is_slice, within)) or (
        all(is_basic[cut:]) and (all(is_basic) or not any(map(_is_slice, items)))
    )
    return (items, within) if is_separable and reached[cut] <= item_axis else None


def _is_slice(part: Any) -> bool:
    return part is None or isinstance(part, slice)


def _axes_indexed(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    if isinstance(part, slice):
        return 1
    array = np.asarray(part)
    return array.ndim if array.dtype == np.bool_ else 1
