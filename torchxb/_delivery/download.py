"""Brings the CUDA tensors of an `add` to the host, with one wait for all of them."""

from typing import Any

import torch

# A queued copy lands in pinned memory, which torch then keeps. So a larger tensor's copy blocks.
_MOST_QUEUED_BYTES = 1 << 24


def on_host(value: Any) -> Any:
    """`value`, with a CPU copy of each CUDA tensor in its dicts, lists and tuples.

    Call it before taking a buffer's lock, so that no other thread waits for the GPU too. Whatever
    it leaves, such as a tensor on MPS or in another container, is copied when it is stored.
    """
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return value
    queued_on: set[torch.device] = set()
    copy = _queue_copies(value, queued_on)
    for device in queued_on:
        torch.cuda.current_stream(device).synchronize()
    return copy


def _queue_copies(value: Any, queued_on: set[torch.device], depth: int = 8) -> Any:
    """`depth` ends the walk through a container that holds itself."""
    kind = type(value)
    if kind is torch.Tensor and value.device.type == "cuda" and value.layout == torch.strided:
        queued_on.add(value.device)
        return value.detach().to("cpu", non_blocking=value.nbytes <= _MOST_QUEUED_BYTES)
    if depth and kind is dict:
        return {key: _queue_copies(part, queued_on, depth - 1) for key, part in value.items()}
    if depth and kind in (list, tuple) and not _are_numbers(value):
        return kind([_queue_copies(part, queued_on, depth - 1) for part in value])
    return value


def _are_numbers(values: Any) -> bool:
    """Judges a long list by its first element, since walking it would cost more than storing it."""
    return len(values) > 16 and isinstance(values[0], (int, float))
