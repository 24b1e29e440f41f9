"""`codec="auto"` takes the smaller of rle and pixel, and changes its mind with the scene."""

import pickle

import numpy as np
import pytest

from oracle import assert_same_bits
from torchxb import TensorBuffer
from toys import noise, sprite_frames


def scrolling(count, side=48):
    """Shading that slides by: no byte stays, or repeats its neighbour, which defeats rle."""
    ground = noise(side + 8) + np.arange(side + 8, dtype=np.uint8)[:, None] // 4
    corners = [(step % 8, 3 * step % 8) for step in range(count)]
    changes = np.arange(count, dtype=np.uint8)[:, None, None] * 37
    return np.stack([ground[y : y + side, x : x + side] for y, x in corners]) + changes


def stripes(count, side=48):
    """Each row is one run, and unlike the row above, which defeats pixel."""
    return noise(count, side, 1).repeat(side, axis=2)


def filled(frames, **options):
    buffer = TensorBuffer(len(frames), **options)
    buffer.extend({"obs": frames})
    assert_same_bits(buffer[:]["obs"].numpy(), frames)
    return buffer


def held(frames, codec):
    return filled(frames, codec=codec).stats().held_bytes


@pytest.mark.parametrize(
    ("scene", "best", "worst"), [(scrolling, "pixel", "rle"), (stripes, "rle", "pixel")]
)
def test_it_is_about_as_small_as_the_better_codec(scene, best, worst):
    frames = scene(4000)
    assert held(frames, "auto") < 1.1 * held(frames, best) < held(frames, worst) / 3


def test_it_follows_a_change_of_scene_both_ways():
    scenes = [(stripes(3000), "rle"), (scrolling(3000), "pixel"), (stripes(3000), "rle")]
    frames = np.concatenate([frames for frames, _ in scenes])
    assert held(frames, "auto") < 1.5 * sum(held(*scene) for scene in scenes)
    assert filled(frames).stats().fields["obs"].codec == "rle+pixel"


def test_each_stream_chooses_for_itself():
    frames = np.stack([stripes(2000), scrolling(2000)], axis=1).reshape(4000, 48, 48)
    best = held(stripes(2000), "rle") + held(scrolling(2000), "pixel")
    assert filled(frames, streams=2).stats().held_bytes < 1.3 * best


def test_stats_name_the_codec_in_use():
    assert filled(stripes(500)).stats().fields["obs"].codec == "rle"
    buffer = TensorBuffer(100)
    for frame in scrolling(300):
        buffer.add({"obs": frame})
    assert buffer.stats().fields["obs"].codec == "pixel"


@pytest.mark.parametrize(
    ("shape", "dtype", "codec"),
    [((348,), "f8", "none"), ((513,), "f8", "rle"), ((12, 29), "f8", "rle"), ((348,), "u1", "rle")],
)
def test_vectors_of_floats_are_only_shared(shape, dtype, codec):
    assert filled(np.ones((3, *shape), dtype)).stats().fields["obs"].codec == codec


def test_native_and_numpy_make_the_same_choices():
    parts = scrolling(150), stripes(150), noise(70, 48, 48), sprite_frames(150, (48, 48))
    frames = np.concatenate([*parts, *parts])
    native, numpy = (filled(frames, backend=backend) for backend in ("native", "numpy"))
    assert native.stats().held_bytes == numpy.stats().held_bytes
    assert_same_bits(pickle.loads(pickle.dumps(numpy))[:]["obs"].numpy(), frames)


def test_a_long_extend_that_opens_on_a_still_scene_still_shares_frames():
    frames = np.concatenate([np.full((40, 32, 32), 7, np.uint8), noise(400, 32, 32)])
    stacks = np.stack([frames[at : at + 4] for at in range(len(frames) - 3)])
    assert held(stacks, "none") < 0.3 * stacks.nbytes


@pytest.mark.parametrize("text", ["LZ4", "ZSTD/3", " Pixel", "PLAIN"])
def test_a_codec_may_be_written_in_capitals(text):
    buffer = TensorBuffer(2, codec=text)
    buffer.add({"obs": np.tri(40, dtype=np.uint8)})
    assert buffer.stats().fields["obs"].codec == text.strip().lower()
