"""Decodes a known batch with a back end, before training may see anything that it made."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from torchxb._core.array import CompressedArray
from torchxb._core.backends import host_kernels
from torchxb._core.codecs import Codec
from torchxb._core.field import Field
from torchxb._core.field_reader import FieldSpec
from torchxb._core.lock import Guard
from torchxb._core.pages import Geometry
from torchxb._delivery.device.link import Link
from torchxb._delivery.device.pinning import Pinner
from torchxb._delivery.device.route import Route
from torchxb_kernels.device import Fetch, Kernels
from torchxb_kernels.format import DIGEST, KINDS, LINK, RECORD_HEADER, STACK_HEADER, Kind
from torchxb_kernels.image import Image
from torchxb_kernels.interface import Array, Block, Layout
from torchxb_kernels.reference import pixel, rle
from torchxb_kernels.reference.digest import digest

# The kind of record for each of `_frames`. A delta's base is the one before it.
_KINDS = {
    "rle": (Kind.ROOT, Kind.DELTA, Kind.DELTA, Kind.RAW, Kind.DELTA),
    "pixel": (Kind.PIXEL_ROOT, *[Kind.PIXEL_DELTA] * 2, Kind.PIXEL_KEY, Kind.PIXEL_DELTA),
    "lz4": (Kind.LZ4,) * 3 + (Kind.RAW,) * 2,
    "zstd": (Kind.ZSTD,) * 3 + (Kind.RAW,) * 2,
}
FETCH = "fetch"  # Passed in place of a codec, this checks the reading of pinned pages.


class _Only(NamedTuple):
    """Gives a route only the back end under test, for one codec. It copies raw frames if it can."""

    codec: str
    only: Kernels

    def kernels(self, codec: str) -> Kernels | None:
        is_copier = codec == "none" and self.codec in ("rle", "pixel")
        return self.only if codec == self.codec or is_copier else None

    def fetch(self) -> Fetch | None:
        return self.only.fetch


def check(name: str, kernels: Kernels, subject: str, device: torch.device) -> None:
    """Raises unless frames of every sort come out right, from staging and from a mirror.

    `subject` is a codec, or FETCH.
    """
    codec = "rle" if subject == FETCH else subject
    pinner = Pinner(device, is_wanted=subject == FETCH)
    link, host = Link(device, pinner), host_kernels("numpy")
    # Each check has its own values, so memory that an earlier one freed cannot hold the answer.
    rng = np.random.default_rng(zlib.crc32(f"{name} {subject}".encode()))
    cases = (
        (False, 1, Image(3, 0, 72, 40)),
        (subject != FETCH, 2, Image(3, int(codec == "pixel"), 19, 21)),
    )
    for is_resident, axis, image in cases:
        frames = _frames(rng, image)
        stacks = np.stack([frames[:-1], frames[1:]], axis)
        spec = FieldSpec("known", stacks.shape[1:], stacks.dtype, len(stacks), streams=1)
        stored_as = Codec("rle" if codec == "pixel" else codec)
        field = Field(
            spec, Geometry.choose(spec.item_bytes, 1), stored_as, host, Guard(), pinner.allocate
        )
        block = encode_as(_KINDS[codec], list(frames), Layout(2, axis - 1), image, field.head)
        field.commit(block)
        small = rng.random(len(stacks) + 1, np.float32)
        route = Route(link, host, _Only(codec, kernels), is_resident, in_epochs=False)
        tensors = route.tensors(
            [CompressedArray(field, np.array(block.refs[0], np.int64)), small], None
        )
        for tensor, expected in zip(tensors, [stacks, small], strict=True):
            if not tensor.is_meta and not np.array_equal(tensor.cpu().numpy(), expected):
                raise RuntimeError(f"it decoded a known {codec} batch to wrong bytes")
        if subject == FETCH and route.ways_taken != {"fetched"}:
            raise RuntimeError("it got no pinned memory that the GPU can read in place")


def encode_as(
    kinds: Sequence[Kind], frames: list[Array], layout: Layout, image: Image, head: int
) -> Block:
    """A record of the given kind for each frame, and a stack for each run of frames.

    An encoder would choose the kinds itself, and could leave one untried.
    """
    data, places, refs = bytearray(), list[int](), list[int]()
    for number, (kind, frame) in enumerate(zip(kinds, frames, strict=True)):
        info, here = KINDS[kind], head + len(data)
        base, payload = frames[number - 1] if info.bases else None, frame.tobytes()
        if info.codec in ("rle", "pixel"):
            is_rle = info.codec == "rle"
            payload = rle.encode(frame, base) if is_rle else pixel.encode(frame, base, image)
        elif compress := Codec(info.codec).compressor():
            payload = compress(payload)
        prefix = LINK.pack(here - places[-1]) if info.bases else b""
        prefix += DIGEST.pack(digest(payload)) if info.is_root else b""
        data += RECORD_HEADER.pack(kind, len(prefix + payload)) + prefix + payload
        places.append(here)
    for first in range(len(frames) - layout.frames + 1):
        refs.append(head + len(data))
        data += STACK_HEADER.pack(*layout)
        data += b"".join(LINK.pack(refs[-1] - at) for at in places[first : first + layout.frames])
    return Block(data, [refs], 0, 0)


def _frames(rng: np.random.Generator, image: Image) -> Array:
    """Boxes in a few colours, then with dots, then with grain; grain alone, then with dots."""
    channels, is_interleaved, height, width = image
    colours = rng.integers(0, 256, (channels, 9), np.uint8)
    boxes = rng.integers(0, 9, (height // 5 + 1, width // 7 + 1)).repeat(5, 0).repeat(7, 1)
    frames = np.stack([colours[:, boxes[:height, :width]]] * 5)
    frames[3:] = rng.integers(0, 8, frames[0].shape) + np.arange(height)[:, None]
    dots = rng.random((height, width)) < 0.02
    dots[0, 0] = dots[-1, -1] = True
    frames[[1, 2, 4]] ^= dots * rng.integers(1, 256, frames[0].shape, np.uint8)
    frames[2, :, : height // 3] += rng.integers(0, 4, (channels, height // 3, width), np.uint8)
    return (frames.transpose(0, 2, 3, 1) if is_interleaved else frames).reshape(5, -1)
