"""A tensor that stands for part of a compressed column, and decodes it only when it is read.

TorchRL treats `storage[:]` as free, because in its own storages that is a view: samplers take it to
read episode ids, and `ReplayBuffer.set_` to write. So here, too, a view of a `DeferredTensor` costs
nothing and an in-place operation reaches the storage. Any other operation gives a plain tensor.

A deferred tensor has the offset and the strides that it would have if the whole column lay decoded
in memory. Those say which rows an operation touches, and only these are decoded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from typing_extensions import Self

from torchxb_kernels.interface import Refs

aten = torch.ops.aten
_NO_MEMORY = "this view of a CompressedStorage has no memory of its own: clone() it first"


class ViewError(RuntimeError, TypeError):
    """A view cannot do what was asked. torch raises either of these classes in such cases."""


class Source(NamedTuple):
    """A column, whose rows are read and written as tensors of the shape `(*rows.shape, ...)`."""

    row_bytes: int
    read: Callable[[Refs], torch.Tensor]
    write: Callable[[Refs, torch.Tensor], None]


class DeferredTensor(torch.Tensor):
    """The part of a source that `meta` describes, with its shape, strides, offset and dtype."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Source
    _meta: torch.Tensor
    _device: torch.device

    def __new__(cls, source: Source, meta: torch.Tensor, device: torch.device) -> Self:
        if source.row_bytes % meta.itemsize or meta.is_conj() or meta.is_neg():
            raise ViewError(_NO_MEMORY)
        # Underneath it is a meta tensor, so torch refuses `tensor.data = self`, which would crash.
        layout = meta.shape, meta.stride(), meta.storage_offset()
        with torch.inference_mode(False):  # A view of a normal tensor must be one too.
            self = torch.Tensor._make_wrapper_subclass(
                cls, *layout, dtype=meta.dtype, device=meta.device, dispatch_device=True
            )
        torch._C._set_throw_on_mutable_data_ptr(self)  # C++ code would get a null pointer.
        self._source, self._meta, self._device = source, meta, device
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0]._device
        kwargs = kwargs or {}
        # In inference mode, operations such as `reshape` arrive whole and not as their parts.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise ViewError(_NO_MEMORY)
        if func.is_view and isinstance(first := args[0], cls):
            source, device = first._source, first._device
            metas = func(first._meta, *args[1:], **kwargs)
            if isinstance(metas, torch.Tensor):
                return cls(source, metas, device)
            return [cls(source, meta, device) for meta in metas]
        return _run_decoded(func, list(args), kwargs)

    def decode(self) -> torch.Tensor:
        """The values as they are now, in a plain tensor."""
        return _Decoded(self, {}).tensor

    # These methods read a tensor's memory without going through an operation.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().numpy(force=force).view(_DecodedArray)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decode().tolist()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ViewError(_NO_MEMORY)

    # These hand out, move or replace a tensor's memory, so they would crash or lose a write.
    data_ptr = const_data_ptr = untyped_storage = share_memory_ = apply_ = __dlpack__ = _refuse
    data = property(torch.Tensor.detach, _refuse)

    def is_shared(self) -> bool:
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


class _DecodedArray(np.ndarray[Any, Any]):
    """What `numpy()` gives. It is read-only, since a write to it could not reach the storage."""

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.flags.writeable:
            raise ViewError(_NO_MEMORY)
        super().__setitem__(index, value)


class _Decoded:
    """The rows that a deferred tensor touches, and a plain `tensor` like it that is a view of them.

    `indices` has an index tensor for each of some axes. Of these axes, only the places that they
    name together are decoded, and `self.indices` has what names those places in `tensor`.
    """

    def __init__(self, deferred: DeferredTensor, indices: Mapping[int, torch.Tensor]) -> None:
        meta, self.source = deferred._meta, deferred._source
        row_size = max(self.source.row_bytes // meta.itemsize, 1)
        shape, strides = list(meta.shape), list(meta.stride())
        first_row, offset = divmod(int(meta.storage_offset()), row_size)
        # These axes step through whole rows. The others stay within `span` consecutive rows.
        row_axes = [axis for axis, step in enumerate(strides) if step and not step % row_size]
        others = (axis for axis in range(meta.ndim) if axis not in row_axes)
        last = offset + sum((shape[axis] - 1) * strides[axis] for axis in others)
        span = last // row_size + 1 if meta.numel() else 0

        self.indices = dict(indices)
        steps: dict[int, Refs] = {}  # for each row axis, how many rows on each of its places is
        if picked := [axis for axis in row_axes if axis in indices]:
            named = sum(_places(indices[a], shape[a]) * (strides[a] // row_size) for a in picked)
            distinct, which = np.unique(named, return_inverse=True)
            for axis in picked:  # The first stands for them all.
                steps[axis] = distinct if axis == picked[0] else np.zeros(1, np.int64)
                places = which.reshape(np.shape(named)) * (axis == picked[0])
                self.indices[axis] = torch.from_numpy(np.asarray(places)).to(indices[axis].device)
        rows = np.asarray(first_row, np.int64)
        for axis in row_axes:
            if axis not in steps:
                steps[axis] = np.arange(shape[axis], dtype=np.int64) * (strides[axis] // row_size)
            rows = rows[..., None] + steps[axis]
        self.rows = rows[..., None] + np.arange(span, dtype=np.int64)

        self.block = self.source.read(self.rows).contiguous()
        step = span * row_size
        for axis in reversed(row_axes):
            shape[axis], strides[axis] = len(steps[axis]), step
            step *= shape[axis]
        flat = self.block.reshape(-1).view(meta.dtype)
        self.tensor = flat.as_strided(shape, strides, int(flat.storage_offset()) + offset)


def _places(index: torch.Tensor, length: int) -> Refs:
    places: Refs = index.numpy(force=True).astype(np.int64, casting="same_kind")
    if (is_outside := (places < -length) | (places >= length)).any():
        raise IndexError(
            f"index {places[is_outside].flat[0]} is out of bounds for an axis of size {length}"
        )
    return places % max(length, 1)


def _by_axis(indices: Sequence[Any], shape: torch.Size) -> list[torch.Tensor | None]:
    """The indices of `aten.index`, with one of integers for each axis that a mask covers."""
    found: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            found.append(index)
        elif index.shape == shape[len(found) :][: index.ndim]:
            found += index.nonzero().unbind(1)
        else:
            raise IndexError(f"a mask of shape {tuple(index.shape)} does not fit {tuple(shape)}")
    return found


def _run_decoded(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operation on plain tensors, and stores those that it has changed."""
    decoded: dict[int, _Decoded] = {}  # by the id of each deferred argument
    originals: dict[int, DeferredTensor] = {}  # by the id of the tensor that takes its place

    def plain(deferred: DeferredTensor) -> torch.Tensor:
        if id(deferred) not in decoded:
            decoded[id(deferred)] = _Decoded(deferred, {})
        originals[id(decoded[id(deferred)].tensor)] = deferred
        return decoded[id(deferred)].tensor

    if args and isinstance(first := args[0], DeferredTensor):
        if func in (aten.index.Tensor, aten.index_put_.default):
            args[1:] = tree_map_only(DeferredTensor, DeferredTensor.decode, args[1:])
            indices = _by_axis(args[1], first.shape)
            named = {axis: index for axis, index in enumerate(indices) if index is not None}
            part = decoded[id(first)] = _Decoded(first, named)
            args[1] = [part.indices.get(axis) for axis in range(len(indices))]
        elif func in (aten.index_select.default, aten.gather.default) and first.ndim:
            axis = range(first.ndim)[args[1]]
            if func is aten.gather.default:  # On its other axes it reads as far as the index goes.
                reach = (slice(None if at == axis else n) for at, n in enumerate(args[2].shape))
                meta = first._meta[(*reach,)]
                first = args[0] = DeferredTensor(first._source, meta, first._device)
            part = decoded[id(first)] = _Decoded(first, {axis: args[2].clone()})
            args[2] = part.indices[axis]

    plain_args, plain_kwargs = tree_map_only(DeferredTensor, plain, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if not func._schema.is_mutable:
        return result
    changed = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    _store([decoded[key] for key in dict.fromkeys(map(id, tree_leaves(changed))) if key in decoded])
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _store(changed: list[_Decoded]) -> None:
    """Writes whole rows back, so it refuses two changed copies of one row."""
    for source in {part.source for part in changed}:
        rows = np.concatenate([part.rows.ravel() for part in changed if part.source == source])
        if len(np.unique(rows)) < len(rows):
            raise ViewError(
                "one operation cannot change two views of the same steps of a CompressedStorage: "
                "change one at a time, or clone() them and assign the steps back"
            )
    for part in changed:
        part.source.write(part.rows, part.block)
