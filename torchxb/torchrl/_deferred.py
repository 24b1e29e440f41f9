"""A tensor that stands for rows of a compressed column, and decodes them only when it is read.

TorchRL treats `storage[:]` as free, because in its own storages that is a view: samplers take it to
read episode ids, and `ReplayBuffer.set_` to write. So here, too, a view of a `DeferredTensor` costs
nothing and an in-place operation reaches the storage. Any other operation gives a plain tensor.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
View = Callable[[torch.Tensor], torch.Tensor]
# Makes C++ code such as `to_dlpack` raise, where it would be given a null pointer.
_forbid_pointer = getattr(torch._C, "_set_throw_on_mutable_data_ptr", lambda tensor: None)


@dataclass(eq=False)
class Source:
    """Some rows of one column. With no `write` it is a copy of them, which `freeze` makes real."""

    read: Callable[[torch.Tensor], torch.Tensor]
    write: Callable[[torch.Tensor, torch.Tensor], None] | None
    rows: torch.Tensor
    frozen: torch.Tensor | None = None

    def freeze(self) -> None:
        if self.frozen is None:
            self.frozen = self.read(self.rows)

    def decode(self) -> torch.Tensor:
        if self.write is None:
            self.freeze()
        return self.read(self.rows) if self.frozen is None else self.frozen


class DeferredTensor(torch.Tensor):
    """The result of applying `views` to a source. `meta` has its shape, strides and dtype."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _source: Source
    _views: tuple[View, ...]
    _meta: torch.Tensor

    def __new__(
        cls, source: Source, meta: torch.Tensor, device: torch.device, views: tuple[View, ...] = ()
    ) -> Self:
        with torch.inference_mode(False):  # A view of a normal tensor must be one too.
            self = torch.Tensor._make_wrapper_subclass(
                cls, meta.shape, meta.stride(), dtype=meta.dtype, device=device
            )
        _forbid_pointer(self)
        self._source, self._views, self._meta = source, views, meta
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operations such as `reshape` arrive whole and not as their parts.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in func.tags:
            raise TypeError(f"{func} cannot change a view of a CompressedStorage: clone() it first")
        if args and isinstance(first := args[0], cls):
            if func.is_view and func is not aten.as_strided.default:
                return first._view(func, args[1:], kwargs)
            if func is aten.index.Tensor and (rows := first._indexed(args[1])) is not None:
                return rows.decode()
            is_assignment = func is aten.index_put_.default and not any(args[3:])
            if is_assignment and (rows := first._indexed(args[1])) is not None:
                rows.copy_(args[2])
                return first
        return _run_decoded(func, args, kwargs)

    def decode(self) -> torch.Tensor:
        """The values as they are now, in a plain tensor."""
        return self._viewed(self._source.decode())

    def _viewed(self, tensor: torch.Tensor) -> torch.Tensor:
        for view in self._views:
            tensor = view(tensor)
        return tensor

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in (aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default):
            return self._pieces(func, args, func(self._meta, *args, **kwargs))

        def view(tensor: torch.Tensor) -> Any:
            return func(tensor, *args, **kwargs)

        meta, source = view(self._meta), self._source
        if self._views or source.write is None:
            rows = None
        else:
            rows = _rows_of_view(func, args, source.rows, self.shape, meta.shape)
        if rows is None:
            return DeferredTensor(source, meta, self.device, (*self._views, view))
        return DeferredTensor(replace(source, rows=rows), meta, self.device)

    def _pieces(self, func: Any, args: Any, metas: list[torch.Tensor]) -> list[torch.Tensor]:
        if func is aten.unbind.int:
            return [self.select(args[0] if args else 0, at) for at in range(len(metas))]
        axis = args[1] if len(args) > 1 else 0
        sizes = [meta.shape[axis] for meta in metas]
        ends = zip(accumulate(sizes), sizes, strict=True)
        return [self.narrow(axis, end - size, size) for end, size in ends]

    def _indexed(self, indices: list[Any]) -> "DeferredTensor | None":
        """`self[indices]` as a view, if they pick whole rows of the storage."""
        source = self._source
        axes = sum(1 if at is None or at.dtype != torch.bool else at.ndim for at in indices)
        if self._views or source.write is None or axes > source.rows.ndim:
            return None
        rows = aten.index.Tensor(source.rows, [at if at is None else at.cpu() for at in indices])
        meta = self._meta.new_empty((*rows.shape, *self.shape[source.rows.ndim :]))
        return DeferredTensor(replace(source, rows=rows), meta, self.device)

    # These methods read a tensor's memory without going through an operation.
    def numpy(self, *, force: bool = False) -> Any:
        return self.decode().numpy(force=force)

    def tolist(self) -> Any:
        return self.decode().tolist()

    def contiguous(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.decode().contiguous(*args, **kwargs)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.decode().__dlpack__(*args, **kwargs)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a compressed tensor of a CompressedStorage has no memory: clone() it first"
        )

    # These hand out, move or change a tensor's memory, so here they would crash.
    data_ptr = const_data_ptr = untyped_storage = share_memory_ = apply_ = _refuse

    def is_shared(self) -> bool:
        return False

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decode().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return deepcopy(self.decode())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"DeferredTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def _rows_of_view(
    func: Any, args: Any, rows: torch.Tensor, before: torch.Size, after: torch.Size
) -> torch.Tensor | None:
    """The rows that a view shows, or None if it does more than pick and arrange whole rows."""
    item = before[rows.ndim :]
    if func in (aten.alias.default, aten.detach.default):
        return rows
    if func is aten.view.default and len(after) >= len(item):
        lead = after[: len(after) - len(item)]
        return rows.reshape(lead) if lead + item == after else None
    if func is aten.transpose.int:
        first, second = (axis % max(len(before), 1) for axis in args)
        return rows.transpose(first, second) if max(first, second) < rows.ndim else None
    if func in (aten.slice.Tensor, aten.select.int):
        axis = args[0] % len(before) if args else 0
        return func(rows, axis, *args[1:]) if axis < rows.ndim else None
    return None


def _run_decoded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operation on plain tensors, and stores those that it has changed."""
    bases: dict[int, torch.Tensor] = {}  # by the id of each deferred argument
    originals: dict[int, DeferredTensor] = {}  # by the id of the tensor that takes its place

    def decoded(deferred: DeferredTensor) -> torch.Tensor:
        if id(deferred) not in bases:
            bases[id(deferred)] = deferred._source.decode()
        tensor = deferred._viewed(bases[id(deferred)])
        originals[id(tensor)] = deferred
        return tensor

    def store(deferred: DeferredTensor) -> None:
        if deferred._source.write is not None:
            deferred._source.write(deferred._source.rows, bases[id(deferred)])

    plain_args, plain_kwargs = tree_map_only(DeferredTensor, decoded, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    if not func._schema.is_mutable:
        return result
    for at, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[at] if at < len(args) else kwargs.get(argument.name)
            tree_map_only(DeferredTensor, store, given)
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
