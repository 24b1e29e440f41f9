"""Verify a saved buffer, and list its fields and their sizes."""

import argparse

import numpy as np

from torchxb._cli import pictures
from torchxb._cli.summary import SavedFile, inspect_file
from torchxb._cli.terminal import CommandError, printable, table
from torchxb._core.errors import FormatError
from torchxb._core.stats import format_bytes
from torchxb_kernels.interface import Refs


def run(args: argparse.Namespace) -> None:
    if args.sheet:
        pictures.check(args.sheet)
    try:
        saved = inspect_file(args.file)
    except (FormatError, MemoryError) as error:
        raise CommandError(error) from error
    except OSError as error:
        raise CommandError(f"cannot read {args.file!r}: {error.strerror or error}") from error

    stats = saved.stats
    print(
        f"{printable(args.file)}: a sound {saved.kind}, format {saved.format}, "
        f"{format_bytes(saved.file_bytes)}\n{stats.items:,} of {stats.capacity:,} items: "
        f"{format_bytes(stats.held_bytes)} in memory, {format_bytes(stats.raw_bytes)} raw, "
        f"{stats.ratio:.1f}x smaller\n"
    )
    rows = [["field", "shape", "dtype", "codec", "raw", "held"]]
    for name, field in saved.fields.items():
        sizes = map(format_bytes, (field.raw_bytes, field.held_bytes))
        rows.append([printable(name), str(field.shape), field.dtype, field.codec, *sizes])
    print(table(rows, text_columns=4))
    if args.sheet:
        name = _field_to_draw(saved, args.field)
        indices = _evenly_spaced(stats.items, args.frames or 32)
        items = dict(zip(indices.tolist(), saved.items(name, indices), strict=True))
        pictures.draw_sheet(items, printable(name), args.sheet)


def _evenly_spaced(count: int, most: int) -> Refs:
    return np.linspace(0, count - 1, min(most, count)).round().astype(np.int64)


def _field_to_draw(saved: SavedFile, wanted: str | None) -> str:
    images = [name for name, field in saved.fields.items() if pictures.is_picture(field.shape)]
    if not saved.stats.items or not images:
        raise CommandError("the buffer holds no images to draw")
    if wanted is not None and wanted not in images:
        raise CommandError(f"no images in a field {wanted!r}: use {' or '.join(map(repr, images))}")
    return wanted or images[0]
