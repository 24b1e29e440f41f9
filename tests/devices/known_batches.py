"""Batches that between them have every layout, dtype, codec and sort of frame."""

from functools import cache
from typing import NamedTuple

import numpy as np

import pictures
from torchxb._core.array import CompressedArray
from torchxb._core.codecs import Codec
from torchxb._core.field_reader import FieldSpec
from torchxb._core.pages import Geometry
from torchxb._delivery.device.self_check import encode_as
from torchxb_kernels.format import (
    TILE_BYTES,
    Kind,
)
from torchxb_kernels.image import Image
from torchxb_kernels.interface import EncoderConfig, Layout


class Case(NamedTuple):
    frame: tuple[int, ...]
    stack: int = 2
    axis: int = 0
    dtype: str = "uint8"
    film: str = "rddndz"  # a letter a frame: see `_film`
    codecs: tuple[str, ...] = ("rle",)  # the items take turns at these
    is_sometimes_unstacked: bool = False
    # For a case whose records are written one by one: their kinds. Each is the next one's base.
    kinds: tuple[Kind, ...] = ()
    image: Image | None = None  # the film is then of pictures: see `_pictures`


_EVERY_CODEC = ("rle", "lz4", "zstd", "gzip", "none", "auto")
_DTYPES = ["bool", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
_DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]

_RLE_CHAINS = (Kind.ROOT, Kind.DELTA, Kind.DELTA, Kind.RAW, Kind.DELTA, Kind.DELTA)
_RLE_CHAINS += (Kind.ROOT, Kind.DELTA, Kind.KEY, Kind.DELTA, Kind.DELTA)
_PIXEL_CHAINS = (Kind.PIXEL_ROOT, Kind.PIXEL_DELTA, Kind.PIXEL_DELTA, Kind.PIXEL_KEY)
_PIXEL_CHAINS += (Kind.PIXEL_DELTA, Kind.PIXEL_DELTA, Kind.PIXEL_ROOT, Kind.PIXEL_KEY)


def _pixel_case(channels, interleaved, height, width, images=1, stack=2, axis=0, film="dFTfgDat"):
    frame = (
        (images * height, width, channels) if interleaved else (images * channels, height, width)
    )
    image = Image(channels, interleaved, height, width)
    return Case(frame, stack, axis, film=film, kinds=_PIXEL_CHAINS[: len(film)], image=image)


CASES = {
    "roots": Case((1, 84, 84), stack=4, film="rddnddadrdd", kinds=_RLE_CHAINS),
    "roots, several tiles": Case(
        (TILE_BYTES + 301, 1), axis=1, film="rdlnddadrdl", kinds=_RLE_CHAINS
    ),
    "pixels": _pixel_case(3, 0, 40, 37),
    "pixels, channels last": _pixel_case(3, 1, 21, 33, axis=2),
    "pixels, channels last, in words": _pixel_case(3, 1, 20, 44, film="fgT"),
    "pixels, four channels last, stacked": _pixel_case(4, 1, 18, 35, axis=2, film="fgT"),
    "pixels, grey": _pixel_case(1, 0, 23, 64, stack=1, film="fNgdF"),
    "pixels, two channels": _pixel_case(2, 1, 17, 20, images=2, stack=1, film="fgN"),
    "pixels, four channels, tall": _pixel_case(4, 0, 131, 32, stack=1, film="fgTtN"),
    "atari": Case((1, 84, 84), stack=4, film="zzrddd"),
    "unstacked": Case((3, 20, 21), stack=1),
    "channels last": Case((15, 11, 1), stack=4, axis=2, film="rddnd"),
    "rgb channels last": Case((9, 7, 3), stack=3, axis=2, film="rdndz"),
    "side by side": Case((13, 17), axis=1, dtype="float32"),
    "vector": Case((40,), stack=3, dtype="float32", film="nndz"),
    "one byte": Case((1,), stack=1, film="nzn"),
    **{f"{size} bytes": Case((size,), stack=1, film="rdlf") for size in (63, 65, 511, 513)},
    **{f"a tile and {extra}": Case((TILE_BYTES + extra,), 1, film="rlnd") for extra in (-1, 0, 1)},
    "several tiles": Case((2 * TILE_BYTES + 700,), stack=1, film="rdlndzf"),
    "several tiles, channels last": Case((53, 57, 3), axis=2, film="rdnd"),
    "long runs": Case((TILE_BYTES,), stack=1, film="fdfl"),
    "dense masks": Case((TILE_BYTES,), stack=1, film="snh"),
    "blank": Case((300,), film="zzz"),
    "noise": Case((1000,), film="nnn"),
    "a batch of one": Case((500,), stack=1, film="r"),
    "a batch of one, lz4": Case((500,), stack=1, film="r", codecs=("lz4",)),
    **{codec: Case((30, 31), codecs=(codec,)) for codec in _EVERY_CODEC[1:]},
    "mixed codecs": Case((700,), film="rdrdrdrndrdz", codecs=_EVERY_CODEC),
    "mixed codecs, several tiles, channels last": Case(
        (TILE_BYTES + 5, 1), axis=1, film="rdrd", codecs=("rle", "lz4", "zstd")
    ),
    "mixed layouts": Case((10, 30), stack=3, axis=1, is_sometimes_unstacked=True),
    **{dtype: Case((5, 13), axis=1, dtype=dtype, film="rdn") for dtype in _DTYPES},
}


def _film(letters, size, limit):
    """Short runs, shorter runs, flat, noise, zeros; the first frame again; or the last frame
    with a few bytes different, its last byte, or half of them."""
    rng, frames = np.random.default_rng(size), []
    for letter in letters:
        fresh = rng.integers(0, limit, size, np.uint8)
        if letter in "dlh":
            changed = {"d": [0, *rng.integers(0, size, 5)], "l": -1, "h": slice(0, None, 2)}[letter]
            fresh = frames[-1].copy()
            fresh[changed] ^= 1
        elif letter in "rs":
            fresh = fresh.repeat(rng.integers(1, 40 if letter == "r" else 4, size))[:size]
        elif letter in "fz":
            fresh[:] = letter == "f"
        frames.append(frames[0] if letter == "a" else fresh)
    return frames


def _pictures(letters, size, image):
    """Drawn, textured, filmed, noise, the first again, or the last with grain. A capital is a
    patch on the last."""
    makers = {
        "d": pictures.drawn,
        "t": pictures.textured,
        "f": pictures.filmed,
        "n": pictures.noise,
    }
    rng, shape, frames = (
        np.random.default_rng(size),
        (image.channels, image.height, image.width),
        [],
    )
    for letter in letters:
        make = makers.get(letter.lower(), pictures.noise)
        fresh = [make(rng, shape) for _ in range(size // np.prod(shape))]
        if letter == "g":
            fresh = [last + noise % 3 - 1 for last, noise in zip(frames[-1], fresh, strict=True)]
        if letter.isupper():
            fresh = [
                pictures.with_patch(rng, *pair) for pair in zip(frames[-1], fresh, strict=True)
            ]
        frames.append(frames[0] if letter == "a" else fresh)
    order = (0, 2, 3, 1) if image.interleaved else (0, 1, 2, 3)
    return [np.transpose(frame, order).ravel() for frame in frames]


def _frames_of(case):
    size = np.prod(case.frame) * np.dtype(case.dtype).itemsize
    if case.image:
        return _pictures(case.film, size, case.image)
    return _film(case.film, size, 2 if case.dtype == "bool" else 256)


@cache
def items_of(name):
    case = CASES[name]
    frames = [frame.view(case.dtype).reshape(case.frame) for frame in _frames_of(case)]
    starts = range(len(frames) - case.stack + 1)
    return np.stack([np.concatenate(frames[at : at + case.stack], case.axis) for at in starts])


def stored(name, store):
    """`items_of(name)` in a field of `store`, with the case's layout and codecs imposed."""
    case, items = CASES[name], items_of(name)
    spec = FieldSpec(name, items.shape[1:], items.dtype, len(items), streams=1)
    geometry = Geometry.choose(spec.item_bytes, 1)
    field, refs = store.new_field(spec, geometry), []
    if case.kinds:
        layout, head = Layout(case.stack, case.axis), field.pages.head
        field.commit(block := encode_as(case.kinds, _frames_of(case), layout, case.image, head))
        return CompressedArray(field, np.array(block.refs[0]))
    runs = np.array_split(items, max(len(case.codecs), 2 * case.is_sometimes_unstacked))
    for turn, run in enumerate(runs):
        codec = Codec(case.codecs[turn % len(case.codecs)])
        is_stacked = not (case.is_sometimes_unstacked and turn)
        config = EncoderConfig(
            *(spec.shape, items.itemsize, 1, 1 << geometry.shift, geometry.reach(spec.item_bytes)),
            *(
                codec.kind,
                codec.compressor(),
                Layout(case.stack, case.axis) if is_stacked else Layout(),
            ),
            is_auto=codec.is_auto,
        )
        streams = np.zeros(len(run), np.int64)
        block = store.kernels.new_encoder(config).encode([run], streams, field.pages.head)
        field.commit(block)
        refs += block.refs[0]
    return CompressedArray(field, np.array(refs))
