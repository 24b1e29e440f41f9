"""The command's pictures. They need matplotlib, which is an extra."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torchxb._cli.terminal import CommandError, times
from torchxb_kernels.interface import Array

if TYPE_CHECKING:
    from torchxb._cli.comparison import Result

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
_SHEET_COLUMNS = 8


def check(path: Path) -> None:
    """Raises unless a picture can be drawn there."""
    if path.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"cannot draw {str(path)!r}: end its name in {', '.join(_SUFFIXES)}")
    _figure(1, 1)


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CommandError("drawing needs matplotlib: pip install 'torchxb[plot]'") from error
    return Figure((width, height), dpi=130, layout="constrained")


def draw_results(results: Sequence["Result"], title: str, path: Path) -> None:
    """For memory and for each call, how many times better than SB3 each of the others is."""
    calls = ["add", *(f"sample({size})" for size in results[0].sample_seconds)]
    panels = {"times smaller": [result.bytes_per_transition for result in results]}
    for c, call in enumerate(calls):
        panels[f"{call}, times as fast"] = [result.seconds[c] for result in results]
    labels = [f"{result.codec}, by {result.backend}" for result in results[1:]]
    figure = _figure(1.5 + 2.3 * len(panels), 1.1 + 0.3 * len(labels))
    figure.suptitle(f"{title}, beside SB3's buffer", fontsize=10)
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (name, (sb3, *ours)) in zip(all_axes, panels.items(), strict=True):
        gains = sb3 / np.array(ours)
        colors = ["#1f6fd0" if gain >= 1 else "#e08a1e" for gain in gains]
        bars = axes.barh(range(len(gains)), np.log(gains), color=colors)
        axes.bar_label(bars, list(map(times, gains)), padding=3, fontsize=8)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_title(name, fontsize=10)
        low, high = np.log([min(1, *gains), max(2, *gains)])
        margin = 0.35 * (high - low)
        axes.set(xticks=[], xlim=(low - margin * (low < 0), high + margin), frame_on=False)
        axes.tick_params(length=0)
    all_axes[0].set_yticks(range(len(labels)), labels)
    all_axes[0].invert_yaxis()
    figure.savefig(path)


def is_picture(shape: tuple[int, ...]) -> bool:
    return 2 <= len(shape) <= 4 and sum(length >= 8 for length in shape) >= 2 and 0 not in shape


def newest_frame(item: Array) -> Array:
    """(H, W) or (H, W, 3) of an image or a stack, with its channels first or last."""
    if item.ndim == 4:
        item = item[-1]
    if item.ndim == 3:
        if item.shape[0] < item.shape[2]:
            item = np.moveaxis(item, 0, -1)
        item = item[..., -3:] if item.shape[2] % 3 == 0 else item[..., -1]
    if item.dtype == np.uint8:
        return item
    values = np.nan_to_num(item.real.astype(np.float64), posinf=0, neginf=0)
    scaled: Array = (values - values.min()) / (np.ptp(values) or 1)
    return (scaled * 255).astype(np.uint8)


def draw_sheet(items: Mapping[int, Array], title: str, path: Path) -> None:
    """The newest frame of each item, under its index."""
    columns = min(len(items), _SHEET_COLUMNS)
    rows = math.ceil(len(items) / columns)
    figure = _figure(max(1.3 * columns, 4), 0.4 + 1.45 * rows)
    figure.suptitle(title, fontsize=10, parse_math=False)
    for place, (index, item) in enumerate(items.items(), 1):
        _draw_frame(figure.add_subplot(rows, columns, place), item, f"{index:,}")
    figure.savefig(path)


def draw_episode(cameras: Mapping[str, Array], steps: list[int], title: str, path: Path) -> None:
    """A strip for each camera, with its frames at these steps from left to right."""
    figure = _figure(max(1.3 * len(steps), 4), 0.4 + 1.7 * len(cameras))
    figure.suptitle(title, fontsize=10)
    strips = figure.subfigures(len(cameras), squeeze=False)[:, 0]
    for strip, (name, items) in zip(strips, cameras.items(), strict=True):
        strip.suptitle(name, fontsize=9, x=0.005, ha="left", parse_math=False)
        for place, (step, item) in enumerate(zip(steps, items, strict=True), 1):
            _draw_frame(strip.add_subplot(1, len(steps), place), item, f"step {step:,}")
    figure.savefig(path)


def _draw_frame(axes: Any, item: Array, title: str) -> None:
    axes.imshow(newest_frame(item), cmap="gray", vmin=0, vmax=255, interpolation="nearest")
    axes.set_title(title, fontsize=8)
    axes.set_axis_off()
