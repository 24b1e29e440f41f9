"""Keys are deltas against a few roots, which streams and episodes share and no old page holds."""

import pickle

import numpy as np
import pytest

import pictures
from oracle import assert_same_bits
from stored import chains, filled, page_bytes
from torchxb import TensorBuffer
from torchxb_kernels.format import Kind

CODECS = {"rle": Kind.ROOT, "pixel": Kind.PIXEL_ROOT}


def rooms(count, backgrounds=1, shape=(3, 40, 40), seed=0):
    """Ten frames at a time of one background and a piece of furniture, with a dot that moves."""
    rng = np.random.default_rng(seed)
    walls = [pictures.textured(rng, shape).repeat(3, axis=2) for _ in range(backgrounds)]
    frames = np.empty((count, *walls[0].shape), np.uint8)
    for start in range(0, count, 10):
        frames[start : start + 10] = walls[rng.integers(backgrounds)]
        top, left = rng.integers(30, size=2)
        frames[start : start + 10, :, top : top + 10, left : left + 10] = pictures.noise(
            rng, (3, 10, 10)
        )
    frames[np.arange(count), :, 0, np.arange(count) % 40] ^= 0x80
    return frames


def digests(buffer):
    return {chain[-1].digest for chain in chains(buffer)}


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize(("backgrounds", "streams"), [(1, 1), (1, 4), (5, 1)])
def test_each_background_has_one_root(codec, backgrounds, streams):
    buffer = filled(rooms(400, backgrounds), codec=codec, streams=streams)
    assert {chain[-1].kind for chain in chains(buffer)} == {CODECS[codec]}
    assert len(digests(buffer)) == backgrounds
    assert max(map(len, chains(buffer))) == 3


@pytest.mark.parametrize("codec", CODECS)
def test_a_root_outlives_its_pages(codec):
    frames, buffer, held = rooms(1000), TensorBuffer(500, codec=codec), []
    for _ in range(30):
        buffer.extend({"obs": frames})
        held.append(buffer.stats().held_bytes)
    assert_same_bits(buffer[:]["obs"].numpy(), frames[-500:])
    assert digests(buffer) == digests(filled(frames[500:], codec=codec))
    assert max(held) < 1 << 20 < 30 * filled(frames, codec=codec).stats().held_bytes / 2


@pytest.mark.parametrize("codec", CODECS)
def test_c_and_numpy_write_the_same_roots_again_and_replace_the_same(codec):
    frames = np.concatenate([rooms(300, 12), rooms(200, 2, seed=1), rooms(300, 12)])
    native, numpy = (filled(frames, codec=codec, backend=name) for name in ("native", "numpy"))
    assert page_bytes(native) == page_bytes(numpy)
    assert len(digests(native)) > 14


@pytest.mark.parametrize("codec", CODECS)
def test_a_loaded_buffer_takes_more_items(codec):
    frames = rooms(200, 3)
    buffer = pickle.loads(pickle.dumps(filled(frames[:100], 150, codec=codec)))
    buffer.extend({"obs": frames[100:]})
    assert_same_bits(buffer[:]["obs"].numpy(), frames[50:])
