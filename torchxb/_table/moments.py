"""A field's mean and standard deviation, and normalising by them."""

import math
from typing import Any

import numpy as np
import torch

from torchxb._core.array import Column
from torchxb._core.chunks import in_chunks
from torchxb._core.values import as_array
from torchxb._table.leaf import Leaf
from torchxb_kernels.interface import Array


def mean_std(leaf: Leaf, column: Column, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Averages the first `count` rows. Chan's formula merges the chunks without cancellation."""
    _require_real(leaf)
    mean, squares = torch.zeros((2, *leaf.shape), dtype=torch.float64, device="cpu")
    # Measuring from the first row keeps the small differences between large integers.
    first = torch.from_numpy(np.array(column[0])).view(leaf.dtype).double().nan_to_num(0, 0, 0)
    for rows in in_chunks(count, 8 * math.prod(leaf.shape), "Averaging"):
        stored = torch.from_numpy(np.array(column[rows]))
        values = _difference(stored.view(leaf.dtype), first)
        chunk_mean, share = values.mean(0), len(values) / rows.stop
        squares += values.sub_(chunk_mean).square_().sum(0)
        squares += (chunk_mean - mean).square() * (rows.start * share)
        mean += (chunk_mean - mean) * share
    dtype = _exact_dtype(leaf.dtype)
    return (mean + first).to(dtype), (squares / count).sqrt().to(dtype)


class Scale:
    """Normalises a field's tensors on whatever device they are."""

    def __init__(self, leaf: Leaf, mean: Any, std: Any) -> None:
        _require_real(leaf)
        self.mean, self.std = _checked(leaf, "mean", mean), _checked(leaf, "std", std)
        if not (self.std > 0).all():
            raise ValueError(
                f"the std of {leaf.name!r} must be above zero: add a little, such as 1e-3, for "
                "elements that never change"
            )
        self._placed: dict[Any, list[torch.Tensor]] = {}

    def apply(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the normalised values, and may overwrite `tensor` with them."""
        device, dtype = tensor.device, _exact_dtype(tensor.dtype)
        result_dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        if dtype == torch.float64 and device.type == "mps":  # It has no float64.
            return self.apply(tensor.cpu()).to(device)
        if (device, dtype) not in self._placed:
            both = (torch.from_numpy(array).to(dtype) for array in (self.mean, self.std))
            self._placed[device, dtype] = [each.to(device) for each in both]
        mean, std = self._placed[device, dtype]
        return _difference(tensor, mean).div_(std).to(result_dtype)


def _difference(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`tensor - other` in `other`'s dtype. It may overwrite `tensor`."""
    if tensor.dtype != torch.int64:
        return tensor.to(other.dtype).sub_(other)
    low = tensor & 0xFFFFFFFF  # float64 holds each half exactly, but not the whole.
    return (tensor - low).double().sub_(other).add_(low)


def _exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """The float type to compute in. float32 would round integers above 2**24."""
    is_wide = dtype.itemsize > (4 if dtype.is_floating_point else 2)
    return torch.float64 if is_wide else torch.float32


def _require_real(leaf: Leaf) -> None:
    if leaf.dtype.is_complex or leaf.is_text:
        kind = "text" if leaf.is_text else "complex"
        raise TypeError(f"{leaf.name!r} is {kind}, and only real fields can be normalised")


def _checked(leaf: Leaf, role: str, value: Any) -> Array:
    array = np.array(as_array(value), np.float64)
    axes = zip(reversed(array.shape), reversed(leaf.shape), strict=False)
    if array.ndim > len(leaf.shape) or any(given not in (1, wanted) for given, wanted in axes):
        raise ValueError(
            f"the {role} has shape {array.shape}, which does not broadcast to that of "
            f"{leaf.name!r}, {leaf.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"the {role} of {leaf.name!r} is not finite")
    return array
