"""Made-up films of each kind of picture, so that a check needs no emulator."""

from collections.abc import Callable
from functools import cache

import numpy as np

from torchxb_kernels.interface import Array

FRAMES = 400  # a film then starts again


def _arcade(rng: np.random.Generator) -> Array:
    """Grey sprites that wander through a still maze."""
    maze = (rng.random((21, 14)) < 0.4).repeat(4, 0).repeat(6, 1) * 90 + 30
    frames = np.tile(maze.astype(np.uint8), (FRAMES, 1, 1, 1))
    for sprite in rng.integers(120, 256, (6, 5, 5), np.uint8):
        path = (rng.integers(80, size=2) + rng.integers(-2, 3, (FRAMES, 2)).cumsum(0)) % 80
        for frame, (top, left) in zip(frames, path, strict=True):
            frame[0, top : top + 5, left : left + 5] = sprite
    return frames


def _platformer(rng: np.random.Generator) -> Array:
    """Blocks in a few colours, which scroll."""
    blocks = rng.integers(12, size=(11, FRAMES // 8 + 9)).repeat(6, 0).repeat(8, 1)
    world = rng.integers(256, size=(3, 12), dtype=np.uint8)[:, blocks[:64]]
    return np.stack([world[:, :, left : left + 64] for left in range(FRAMES)])


def _camera(rng: np.random.Generator) -> Array:
    """Smooth light that drifts, with a sensor's noise."""
    time, channel, row, column = np.ogrid[:FRAMES, :3, :84, :84]
    light = 128 + 60 * np.sin(row / 17 + channel) + 50 * np.cos((column + time) / 23)
    return np.asarray(light + rng.integers(3, size=light.shape)).astype(np.uint8)


def _floats(rng: np.random.Generator) -> Array:
    """8-bit pictures as a vision model takes them: float32, with each channel normalised."""
    mean, deviation = np.array([[0.49, 0.46, 0.41], [0.23, 0.22, 0.24]], np.float32)[
        ..., None, None
    ]
    return np.asarray((_platformer(rng) / np.float32(255) - mean) / deviation)


def _depth(rng: np.random.Generator) -> Array:
    """Metres to a rippled floor, from a camera that sways. A few pixels have no reading."""
    time, _, row, column = np.ogrid[:FRAMES, :1, :64, :64]
    metres = 2 + row * (0.02 + 0.01 * np.sin(time / 9)) + 0.05 * np.sin((column + time) / 11)
    return np.where(rng.random(metres.shape) < 0.001, np.nan, metres).astype(np.float32)


# Each scene's frames with their channels first, how many make a stack, and where the channels go.
SCENES: dict[str, tuple[Callable[[np.random.Generator], Array], int, int]] = {
    "grey": (_arcade, 4, 1),
    "grey, channels last": (_arcade, 4, 3),
    "drawn colour": (_platformer, 1, 3),
    "filmed colour": (_camera, 3, 1),
    "floats": (_floats, 2, 3),
    "depth": (_depth, 1, 1),
}


@cache
def observations(scene: str) -> Array:
    """The scene's stacks. Each is the one before moved on by a frame, in a loop."""
    make, stack, channel_axis = SCENES[scene]
    frames = make(np.random.default_rng(0))
    stacks = np.concatenate([np.roll(frames, -step, 0) for step in range(stack)], axis=1)
    return np.ascontiguousarray(np.moveaxis(stacks, 1, channel_axis))
