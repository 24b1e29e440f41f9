"""Made-up pictures of each kind that the pixel codec tells apart, by channel, row and column."""

import numpy as np


def drawn(rng, shape, colours=12):
    """Rectangles in a few colours."""
    channels, height, width = shape
    palette = rng.integers(256, size=(channels, colours), dtype=np.uint8)
    indices = np.zeros((height, width), int)
    for colour in range(3 * colours):
        top, left = rng.integers(height), rng.integers(width)
        indices[top : top + rng.integers(1, 20), left : left + rng.integers(1, 12)] = colour
    return palette[:, indices % colours]


def textured(rng, shape, colours=100):
    """Each pixel is any of some colours."""
    palette = rng.integers(256, size=(shape[0], colours), dtype=np.uint8)
    return palette[:, rng.integers(colours, size=shape[1:])]


def filmed(rng, shape, noise=2):
    """Smooth light, with a sensor's noise."""
    channels, height, width = shape
    slopes = rng.uniform(-1.5, 1.5, (2, channels, 1, 1))
    light = slopes[0] * np.arange(height)[:, None] + slopes[1] * np.arange(width)
    return (light + rng.normal(128, noise, shape)).astype(int).astype(np.uint8)


def noise(rng, shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def shots(kind, shape, count):
    """Shots of four frames, over two backgrounds. Each has its own patch, and each frame a dot."""
    rng = np.random.default_rng(0)
    backgrounds = [kind(rng, shape) for _ in range(2)]
    frames = np.stack([backgrounds[step // 4 % 2] for step in range(count)])
    for step in range(count):
        frames[step, :, step // 4 : step // 4 + 5, 2:8] = step // 4 * 40 % 256
        frames[step, :, -1, step] ^= 0x80
    return frames


def with_patch(rng, picture, patch):
    """The picture with a rectangle of another over it."""
    top, left = (rng.integers(extent) for extent in picture.shape[1:])
    place = np.s_[:, top : top + rng.integers(1, 40), left : left + rng.integers(1, 40)]
    changed = picture.copy()
    changed[place] = patch[place]
    return changed
