"""The pixel codec is exact on any array, and small on each kind of picture in each layout."""

import numpy as np
import pytest

import pictures
from oracle import assert_same_bits
from stored import chains, filled, page_bytes
from torchxb_kernels import native
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.image import Image, find_image

SHAPE = 3, 45, 70


def film(kind, count=24, shape=SHAPE):
    """Three shots, in each of which patches move over a background."""
    rng = np.random.default_rng(0)
    shots = [kind(rng, shape) for _ in range(3)]
    backgrounds = (shots[3 * step // count] for step in range(count))
    return np.stack([pictures.with_patch(rng, shot, kind(rng, shape)) for shot in backgrounds])


def stacked(frames, axis):
    return np.concatenate([frames[:-2], frames[1:-1], frames[2:]], axis)


LAYOUTS = {
    "first": lambda frames: frames,
    "last": lambda frames: frames.transpose(0, 2, 3, 1).copy(),
    "stacked first": lambda frames: stacked(frames, 1),
    "stacked last": lambda frames: stacked(frames.transpose(0, 2, 3, 1), 3),
    "two cameras": lambda frames: np.stack([frames, frames[::-1]], 1),
    "floats": lambda frames: frames / np.float32(255),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [pictures.drawn, pictures.textured, pictures.filmed])
def test_pictures_shrink_to_the_same_bytes_in_c_and_numpy(kind, layout):
    items = LAYOUTS[layout](film(kind))
    buffers = [filled(items, codec="pixel", backend=name) for name in ("native", "numpy")]
    assert page_bytes(buffers[0]) == page_bytes(buffers[1])
    assert {KINDS[chain[0].kind].codec for chain in chains(buffers[0])} == {"pixel"}
    assert buffers[0].stats().held_bytes < 0.4 * items.nbytes


@pytest.mark.parametrize("name", native.instruction_sets())
def test_every_instruction_set_writes_and_reads_the_same(name):
    items = np.concatenate([film(pictures.drawn), film(pictures.filmed)])
    expected = page_bytes(filled(items, backend="numpy"))
    native.use_instruction_set(name)
    try:
        assert page_bytes(filled(items)) == expected
    finally:
        native.use_instruction_set(native.instruction_sets()[0])


@pytest.mark.parametrize(
    "shape",
    [(300,), (2, 150), (150, 2), (11, 11, 3), (5, 9, 9), (9, 9, 5), (1, 70_000, 2), (2, 3, 4, 20)],
)
@pytest.mark.parametrize("dtype", ["u1", "i2", "f8", "?"])
def test_any_array_comes_back_and_no_record_is_larger_than_its_frame(shape, dtype):
    rng = np.random.default_rng(0)
    items = np.concatenate([rng.integers(top, size=(2, *shape)) for top in (2, 256, 1, 3)])
    buffer = filled(items.astype(dtype), codec="pixel")
    largest = max(len(chain[0].payload) for chain in chains(buffer))
    assert largest <= items[0].astype(dtype).nbytes


def test_a_sprite_on_noise_is_an_rle_delta_of_a_raw_frame():
    rng = np.random.default_rng(0)
    items = pictures.noise(rng, SHAPE)[None].repeat(5, axis=0)
    items[np.arange(5), :, 3, np.arange(5)] ^= 1
    kinds = [chain[0].kind for chain in chains(filled(items, codec="pixel"))]
    assert kinds == [Kind.RAW, *[Kind.DELTA] * 4]


@pytest.mark.parametrize(
    ("shape", "itemsize", "image"),
    [
        ((3, 84, 96), 1, Image(3, 0, 84, 96)),
        ((84, 96, 4), 1, Image(4, 1, 84, 96)),
        ((1, 84, 96), 1, Image(1, 0, 84, 96)),
        ((84, 96, 1), 1, Image(1, 0, 84, 96)),
        ((6, 84, 96), 1, Image(3, 0, 84, 96)),
        ((100, 84, 96), 1, Image(1, 0, 84, 96)),
        ((84, 96, 6), 1, Image(3, 1, 84, 192)),
        ((2, 84, 96, 3), 1, Image(3, 1, 84, 96)),
        ((84, 96), 2, Image(2, 1, 84, 96)),
        ((3, 84, 96), 8, Image(4, 1, 84, 192)),
        ((1, 8064), 1, None),
        ((2, 70_000), 1, None),
    ],
)
def test_the_image_is_found_from_the_shape(shape, itemsize, image):
    assert find_image(shape, itemsize) == image


@pytest.mark.parametrize("size", [1, 2, 5, 300])
def test_a_batch_is_exact_whether_it_is_decoded_in_place_or_streamed(size):
    """Decoding the last tile of a row touches the bytes after it, and 300 items are streamed."""
    items = stacked(film(pictures.drawn, 40), 1)
    buffer, index = filled(items), np.random.default_rng(0).integers(len(items), size=size)
    assert_same_bits(buffer[index]["obs"].numpy(), items[index])
