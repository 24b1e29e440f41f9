"""Text as TensorDicts hold it, and a view of a column of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import NonTensorData, NonTensorStack

from torchxb_kernels.interface import Refs


def non_tensor(texts: Any, batch_axes: int, device: torch.device) -> Any:
    """Nested lists of text, as the member of a TensorDict with that many batch axes."""
    if not batch_axes:
        return NonTensorData(texts, device=device)
    return NonTensorStack._from_list(texts, device=device, ndim=batch_axes)


class TextView(NonTensorStack):
    """Rows of a text column. Slicing it reads nothing, and changes made in place are stored.

    A real `NonTensorStack` has an object for each row, which a sampler that takes `storage[:]`
    would have to make for every batch. This makes them only when they are asked for.
    """

    stack_dim, hook_in, hook_out, _hook_in, _hook_out = 0, None, None, None, None
    is_locked = _is_locked = _is_shared = _is_memmap = False

    _device: torch.device

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return NonTensorStack(*args, **kwargs)  # TensorDict makes results with `type(self)(...)`.

    @staticmethod
    def of(
        rows: torch.Tensor,
        read: Callable[[Refs], Any],
        write: Callable[[Refs, Any], None],
        device: torch.device,
    ) -> "TextView":
        self: TextView = object.__new__(TextView)
        self._rows, self._read, self._write, self._device = rows, read, write, device
        self._batch_size, self._names = rows.shape, [None] * rows.ndim
        return self

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        if type(rows) is torch.Tensor and rows._base is None:  # torch made a copy, so this is one.
            return non_tensor(self._read(rows.numpy()), rows.ndim, self._device)
        if rows.ndim:
            return self.of(rows, self._read, self._write, self._device)
        return self._entry(self._read(row := rows.clone().numpy()), row)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._write(self._rows[index].clone().numpy(), value)

    def _update(self, value: Any = None, *_: Any, input_dict_or_td: Any = None, **__: Any) -> Any:
        self[...] = input_dict_or_td if value is None else value
        return self

    @property
    def tensordicts(self) -> list[Any]:  # type: ignore[override]
        rows = self._rows.clone()
        if rows.ndim > 1:
            return [self.of(part, self._read, self._write, self._device) for part in rows]
        at = rows.numpy()
        return [self._entry(text, at[n, ...]) for n, text in enumerate(self._read(at))]

    def _entry(self, text: Any, row: Refs) -> Any:
        entry = NonTensorData(text, device=self._device)
        vars(entry)["_update"] = partial(_update_entry, entry, partial(self._write, row))
        return entry

    # The base class would ask every entry for these.
    @property  # type: ignore[misc]
    def device(self) -> torch.device:
        return self._device

    @property  # type: ignore[misc]
    def names(self) -> list[Any]:
        return self._names

    def _has_names(self) -> bool:
        return any(self._names)

    def rename_(self, *names: Any) -> "TextView":
        self._names = list(names)
        return self

    def _clone(self, recurse: bool = True) -> Any:
        if not recurse:
            return self
        return non_tensor(self._read(self._rows.clone().numpy()), self._rows.ndim, self._device)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return NonTensorStack, tuple(self._clone().tensordicts)


def _update_entry(entry: Any, write: Callable[[Any], None], *args: Any, **kwargs: Any) -> Any:
    type(entry)._update(entry, *args, **kwargs)
    write(entry)
    return entry
