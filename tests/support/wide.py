"""Items of 2-, 4- and 8-byte numbers, for which `auto` chooses each of the filters."""

import numpy as np

import pictures

MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def film(count, shape=(3, 40, 48)):
    """8-bit frames, channels first, of a camera that pans over one picture."""
    scene = pictures.filmed(np.random.default_rng(0), (*shape[:2], shape[2] + 5 * count))
    return np.stack([scene[..., left : left + shape[2]] for left in range(0, 5 * count, 5)])


def scaled(frames, dtype=np.float32):
    return frames.astype(dtype) / dtype(255)


def normalised(frames, dtype=np.float32):
    return ((scaled(frames) - MEAN[:, None, None]) / STD[:, None, None]).astype(dtype)


def depth(count, dtype=np.float32, side=48):
    """A tilting, rippled surface, in thousandths."""
    step, y, x = np.ogrid[:count, :side, :side]
    surface = 2000 + (20 + 9 * np.sin(step)) * y + (13 + step % 7) * x + 3 * np.sin(x / 9 + step)
    return surface.astype(dtype)


def tokens(count):
    rng = np.random.default_rng(0)
    words = rng.integers(1, 50_000, (count, 512))
    return np.where(np.arange(512) < rng.integers(100, 400, (count, 1)), words, 0)


def odd_bits(dtype):
    """Both zeros, NaNs of several payloads, and the extremes, for any dtype of this width."""
    size = np.dtype(dtype).itemsize
    sign, ones = 1 << 8 * size - 1, (1 << 8 * size) - 1
    infinity = int(np.array(np.inf, f"f{size}").view(f"u{size}"))
    bits = [0, sign, 1, ones, ones - sign, infinity, infinity + 1, sign + infinity + 5]
    return np.array(bits, f"u{size}").view(dtype)


def with_noise(items, rows):
    """A copy in which these items are random bits, which no table holds."""
    items, rng = items.copy(), np.random.default_rng(1)
    for row in rows:
        items[row] = np.frombuffer(rng.bytes(items[row].nbytes), items.dtype).reshape(
            items[0].shape
        )
    return items


# By the name of the filter: a function of the number of items.
SCENES = {"table": lambda count: normalised(film(count)), "gradient": depth, "planes": tokens}
