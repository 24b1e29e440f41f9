"""Verify a saved buffer, and list its fields and their sizes."""

import argparse
import json

import numpy as np

from torchxb._cli import pictures
from torchxb._cli.summary import SavedFile, inspect_file
from torchxb._cli.terminal import CommandError, printable, table
from torchxb._core.errors import FormatError
from torchxb._core.stats import format_bytes
from torchxb._tensor.buffer import TensorBuffer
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
    grows = isinstance(saved.buffer, TensorBuffer) and saved.buffer.capacity is None
    count = f"{stats.items:,}" if grows else f"{stats.items:,} of {stats.capacity:,}"
    print(
        f"{printable(args.file)}: a sound {saved.kind}, format {saved.format}, "
        f"{format_bytes(saved.file_bytes)}\n{count} items: "
        f"{format_bytes(stats.held_bytes)} in memory, {format_bytes(stats.raw_bytes)} raw, "
        f"{stats.ratio:.1f}x smaller\n"
    )
    rows = [["field", "shape", "dtype", "codec", "raw", "held"]]
    for name, field in saved.fields.items():
        sizes = map(format_bytes, (field.raw_bytes, field.held_bytes))
        rows.append([printable(name), str(field.shape), field.dtype, field.codec, *sizes])
    print(table(rows, text_columns=4))
    if metadata := getattr(saved.buffer, "metadata", None):
        print("\nmetadata:", printable(json.dumps(metadata, ensure_ascii=False)))
    if args.episode is not None:
        _show_episode(saved, args)
    elif args.sheet:
        name = _cameras(saved, args.field)[0]
        indices = _evenly_spaced(stats.items, args.frames or 32)
        items = dict(zip(indices.tolist(), saved.items(name, indices), strict=True))
        pictures.draw_sheet(items, printable(name), args.sheet)


def _show_episode(saved: SavedFile, args: argparse.Namespace) -> None:
    if not isinstance(buffer := saved.buffer, TensorBuffer):
        raise CommandError(f"--episode needs a TensorBuffer, and this file holds a {saved.kind}")
    try:
        episodes = buffer.episodes()
    except ValueError as error:
        raise CommandError(error) from error
    if not -len(episodes) <= args.episode < len(episodes):
        raise CommandError(f"no episode {args.episode}: there are {len(episodes):,}, from 0")
    ids = np.asarray(episodes[args.episode])
    title = f"Episode {args.episode:,} of {len(episodes):,}: {len(ids):,} steps"
    print(f"\n{title}, from id {ids[0]:,} to {ids[-1]:,}")
    ages = ids - buffer.ids.start
    for name, field in saved.fields.items():
        if field.dtype == "text" and not field.shape:
            values = dict.fromkeys(saved.items(name, ages).tolist())
            print(printable(f"  {name}: {', '.join(map(repr, values))}"))
    if args.sheet:
        steps = _evenly_spaced(len(ids), args.frames or 8)
        cameras = {printable(c): saved.items(c, ages[steps]) for c in _cameras(saved, args.field)}
        pictures.draw_episode(cameras, steps.tolist(), title, args.sheet)
    elif any(pictures.is_picture(field.shape) for field in saved.fields.values()):
        print(printable(f"  Add --sheet PATH to draw {', '.join(_cameras(saved, args.field))}"))


def _evenly_spaced(count: int, most: int) -> Refs:
    return np.linspace(0, count - 1, min(most, count)).round().astype(np.int64)


def _cameras(saved: SavedFile, wanted: str | None) -> list[str]:
    """The fields to draw: the one that is wanted, or else each camera once."""
    images = [name for name, field in saved.fields.items() if pictures.is_picture(field.shape)]
    if not saved.stats.items or not images:
        raise CommandError("the buffer holds no images to draw")
    if wanted is not None and wanted not in images:
        raise CommandError(f"no images in a field {wanted!r}: use {' or '.join(map(repr, images))}")
    return [wanted] if wanted else [name for name in images if not saved.fields[name].is_partner]
