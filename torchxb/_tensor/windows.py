"""A Dataset of the windows around a buffer's items, which decodes a DataLoader's batch in one call.

Note [Batches that are already collated]
A DataLoader asks its dataset for a list of samples, and its default collation stacks them. Cutting
a decoded batch up and stacking it again would take several times as long as decoding. So the list
is cut only when something other than the default collation reads it. That collation looks up the
type of the first sample in a table that torch lets libraries extend, and our entry hands over the
whole batch.
"""

import operator
from collections import UserList
from collections.abc import Iterator, Sequence, Set
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from torchxb._core.values import as_array
from torchxb._sampling.ids import as_ids
from torchxb._table.containers import collect
from torchxb._table.fields import Fields, Selection
from torchxb._tensor.buffer import TensorBuffer
from torchxb_kernels.interface import Refs


class Windows(Dataset[tuple[Any, Any]]):
    """A Dataset with a sample for each item: `(item, is_pad)`, as `get_around` gives for its id.

    It covers the items that are stored when it is made, episode by episode.

    >>> import torch
    >>> from torch.utils.data import DataLoader
    >>> from torchxb import TensorBuffer, Windows
    >>> buffer = TensorBuffer.from_episodes({"action": torch.arange(n)} for n in (3, 2, 4))
    >>> windows = Windows(buffer, {"action": range(3)}, episodes=[0, 1])
    >>> len(windows), windows[1]
    (5, ({'action': tensor([1, 2, 2])}, {'action': tensor([False, False,  True])}))
    >>> batch, is_pad = next(iter(DataLoader(windows, batch_size=4, shuffle=True)))
    >>> batch["action"].shape
    torch.Size([4, 3])

    :param buffers: A `TensorBuffer`, or a list of them in which the named fields are alike
    :param offsets: For each field to return, steps along the item's stream, as for `sample_around`
    :param episodes: The numbers of the only episodes to cover, counted through the `episodes()` of
        one buffer after another
    :param boundary: What ends an episode, as for `sample_sequences`
    :raises TypeError: If a buffer is not a `TensorBuffer`, or a number is not a whole one
    :raises IndexError: If there is no episode of some number
    :raises ValueError: If a buffer lacks a field or has it in another form, or `boundary` does not
        show where episodes end
    """

    __module__ = "torchxb"

    def __init__(
        self,
        buffers: TensorBuffer | Sequence[TensorBuffer],
        offsets: Any,
        episodes: Any = None,
        *,
        boundary: Fields = "auto",
    ) -> None:
        self._buffers = list(buffers) if isinstance(buffers, Sequence) else [buffers]
        if not self._buffers or not all(isinstance(b, TensorBuffer) for b in self._buffers):
            raise TypeError(f"Windows takes a TensorBuffer or a list of them, not {buffers!r:.80}")
        self._offsets, self._boundary = offsets, boundary
        listed = [
            (number, ids.numpy())
            for number, buffer in enumerate(self._buffers)
            for ids in buffer.episodes(boundary)
        ]
        if episodes is not None:
            listed = [listed[number] for number in _episode_numbers(episodes, len(listed))]
        self._ids: Refs = np.concatenate([as_ids([]), *(ids for _, ids in listed)])
        numbers = np.array([number for number, _ in listed], np.min_scalar_type(len(self._buffers)))
        self._numbers = numbers.repeat([len(ids) for _, ids in listed])  # each sample's buffer
        used = sorted({number for number, _ in listed})
        if used:
            self._chosen, _ = self._buffers[used[0]]._fields_at(offsets)
            self._require_alike(used)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"Windows({len(self):,} items of {len(self._buffers)} buffer(s))"

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        at = operator.index(index)
        return self._read(self._numbers[at], self._ids[at])

    def __getitems__(self, indices: Sequence[int]) -> Sequence[tuple[Any, Any]]:
        """Reads a DataLoader's batch, in one call for each buffer.

        :param indices: The numbers of the samples
        :return: The samples, in a sequence that the default collation takes whole
        """
        at = np.asarray(indices)
        if not len(at):
            return []
        numbers, ids = self._numbers[at], self._ids[at]
        if len(self._buffers) == 1 or (numbers == numbers[0]).all():
            return _Samples.of_batch(self._chosen, *self._read(numbers[0], ids))
        parts = [self._read(number, ids[numbers == number]) for number in np.unique(numbers)]
        order = numbers.argsort(kind="stable").argsort()
        batch, is_pad = (self._joined(trees, order) for trees in zip(*parts, strict=True))
        return _Samples.of_batch(self._chosen, batch, is_pad)

    def _read(self, number: Any, ids: Refs) -> tuple[Any, Any]:
        return self._buffers[int(number)].get_around(ids, self._offsets, self._boundary)

    def _joined(self, batches: Sequence[Any], order: Refs) -> Any:
        """One batch, with the items of these laid end to end and then picked in `order`."""
        joined: list[Any] = []
        for parts in zip(*(_values(self._chosen, batch) for batch in batches), strict=True):
            if isinstance(parts[0], torch.Tensor):
                whole = torch.cat(parts)
                joined.append(whole.index_select(0, torch.from_numpy(order).to(whole.device)))
            else:
                texts = [text for part in parts for text in part]
                joined.append([texts[at] for at in order])
        return self._chosen.nest(joined)

    def _require_alike(self, numbers: list[int]) -> None:
        first, *others = (self._buffers[number]._fields_at(self._offsets)[1] for number in numbers)
        for number, forms in zip(numbers[1:], others, strict=True):
            for name in first | forms:
                if forms.get(name) != first.get(name):
                    raise ValueError(
                        f"{name!r} is {first.get(name, 'missing')} in buffer {numbers[0]} and "
                        f"{forms.get(name, 'missing')} in buffer {number}"
                    )


class _Samples(UserList[Any]):
    """A list of samples, which `of_batch` fills only when it is read."""

    whole: list[Any]
    _chosen: Selection

    @classmethod
    def of_batch(cls, chosen: Selection, batch: Any, is_pad: Any) -> "_Samples":
        """See Note [Batches that are already collated]."""
        samples = cls.__new__(cls)
        samples.whole, samples._chosen = [batch, is_pad], chosen
        return samples

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        columns = (_values(self._chosen, tree) for tree in self.whole)
        items, masks = (map(self._chosen.nest, zip(*values, strict=True)) for values in columns)
        return list(zip(items, masks, strict=True))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __getitem__(self, index: Any) -> Any:
        return _FirstSample(self) if index == 0 and "data" not in vars(self) else self.data[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)


class _FirstSample(Sequence[Any]):
    """The pair whose type selects `_collate`. Looking at its type cuts nothing."""

    def __init__(self, samples: _Samples) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: Any) -> Any:
        return self._samples.data[0][index]


def _collate(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if type(samples) is _Samples and "data" not in vars(samples):
        return samples.whole
    return collate([tuple(sample) for sample in samples], collate_fn_map=collate_fn_map)


default_collate_fn_map[_FirstSample] = _collate


def _values(chosen: Selection, batch: Any) -> list[Any]:
    """Undoes `chosen.nest`."""
    values: list[Any] = [None] * len(chosen.columns)
    collect(chosen.tree, batch, values, True)
    return values


def _episode_numbers(episodes: Any, count: int) -> list[int]:
    numbers = sorted(episodes) if isinstance(episodes, Set) else episodes
    if any(np.ndim(one) or as_array(one).dtype.kind not in "iu" for one in numbers):
        raise TypeError("episodes are given by their numbers, as in range(9), not by ids or a mask")
    numbers = [int(number) for number in numbers]
    for number in numbers:
        if not -count <= number < count:
            raise IndexError(f"there is no episode {number}: the buffers have {count:,}")
    return numbers
