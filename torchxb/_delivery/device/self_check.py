"""Decodes a known batch with a back end, before training may see anything that it made."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch

from torchxb._core.array import Column, CompressedArray
from torchxb._core.backends import host_kernels
from torchxb._core.codecs import Codec
from torchxb._core.field import Field, FieldSpec
from torchxb._core.lock import Guard
from torchxb._core.pages import Geometry
from torchxb._delivery.device.link import Link, Pinner
from torchxb._delivery.device.route import Decoder, Route
from torchxb_kernels.format import TILE_BYTES, Kind
from torchxb_kernels.interface import Array

_CODECS = {Kind.KEY: "rle", Kind.LZ4: "lz4", Kind.ZSTD: "zstd"}


def check(decoders: Mapping[Kind, Decoder], device: torch.device) -> None:
    """Raises unless frames of every sort come out right, from staging and from a mirror."""
    link = Link(device, Pinner(device, is_wanted=False))
    for kind in decoders.keys() & _CODECS.keys():
        # With other values for each, memory that an earlier check freed cannot hold the answer.
        rng = np.random.default_rng(zlib.crc32(f"{decoders[kind].name} {kind}".encode()))
        for is_resident, axis, width in (False, 1, TILE_BYTES + 37), (True, 2, 301):
            frames = _frames(rng, width)
            stacks = np.stack([frames[:-1], frames[1:]], axis)
            small = rng.random(len(stacks), np.float32)
            route = Route(link, decoders, is_resident, in_epochs=False)
            tensors = route.tensors([_stored(stacks, Codec(_CODECS[kind])), small])
            for tensor, expected in zip(tensors, [stacks, small], strict=True):
                if not tensor.is_meta and not np.array_equal(tensor.cpu().numpy(), expected):
                    raise RuntimeError(f"it decoded a known {_CODECS[kind]} batch to wrong bytes")


def _frames(rng: np.random.Generator, width: int) -> Array:
    """Runs, the same with a few changes, zeros, noise, and the same with a few changes."""
    frames = np.zeros((5, width), np.uint8)
    frames[:2] = rng.integers(0, 256, width, np.uint8).repeat(rng.integers(1, 20, width))[:width]
    frames[3:] = rng.integers(0, 256, width, np.uint8)
    frames[1::3, [0, *rng.integers(0, width, 10), -1]] ^= 0x5A
    return frames


def _stored(stacks: Array, codec: Codec) -> Column:
    spec = FieldSpec("known", stacks.shape[1:], stacks.dtype, len(stacks), streams=1)
    geometry, allocate = Geometry.choose(spec.item_bytes, 1), Pinner(None, False).allocate
    field = Field(spec, geometry, codec, host_kernels("numpy"), Guard(), allocate)
    block = field.encode([stacks], np.zeros(len(stacks), np.int64))
    field.commit(block)
    return CompressedArray(field, np.array(block.refs[0], np.int64))
