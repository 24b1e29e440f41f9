"""A large write is encoded on several threads, to the same bytes as on one."""

import os
import time

import numpy as np
import psutil
import pytest
import torch

import pictures
import wide
from oracle import assert_same_bits
from torchxb import TensorBuffer
from torchxb_kernels.format import Kind
from torchxb_kernels.interface import EncoderConfig, Layout
from torchxb_kernels.native import Encoder

STREAMS, STEPS, SHAPE = 24, 12, (3, 72, 64)


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def cameras():
    """By step and stream: a few sets, which move, stand still, cut to each other and go black."""
    rng = np.random.default_rng(0)
    kinds = pictures.drawn, pictures.textured, pictures.filmed, pictures.noise
    sets = [np.zeros(SHAPE, np.uint8), *(kind(rng, SHAPE) for kind in kinds * 3)]
    frames = np.zeros((STEPS + 4, STREAMS, *SHAPE), np.uint8)
    for step, stream in np.ndindex(frames.shape[:2]):
        chance, frame = rng.random(), frames[step - 1, stream]
        frame = sets[rng.integers(len(sets))] if chance < 0.3 or not step else frame
        is_still = 0.25 < chance < 0.4
        frames[step, stream] = frame if is_still else pictures.with_patch(rng, frame, sets[3])
    return frames


def stacked(frames):
    return np.concatenate([frames[:-1], frames[1:]], axis=2)


def steps_of(observations, ahead=1):
    return [{"x": observations[t], "next_x": observations[t + ahead]} for t in range(STEPS)]


def with_misfits(frames):
    floats = wide.normalised(frames)
    floats[5] = wide.with_noise(floats[5], [3, 4])
    return floats


WRITES = {
    "frames": steps_of,
    "stacks": lambda frames: steps_of(stacked(frames)),
    "three steps apart": lambda frames: steps_of(stacked(frames), 3),
    "a table": lambda frames: steps_of(stacked(with_misfits(frames))),
    "unchained": lambda frames: [{"x": frames[t], "next_x": frames[-t]} for t in range(STEPS)],
    "all at once": lambda frames: [{"x": np.concatenate(frames[:STEPS])}],
}


@pytest.mark.parametrize("kind", WRITES)
def test_any_number_of_threads_stores_the_same_bytes(cameras, kind):
    writes, stored = WRITES[kind](cameras), []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        buffer = TensorBuffer(STEPS * STREAMS, streams=STREAMS)
        for batch in writes:
            buffer.extend(batch)
        stored.append(buffer.__getstate__()["fields"])
        assert_same_bits(stored[-1], stored[0])
    for name, values in buffer[:].items():
        assert_same_bits(values.numpy(), np.concatenate([batch[name] for batch in writes]))


def test_a_still_stream_does_not_take_up_another_streams_draft(cameras):
    torch.set_num_threads(2)
    half, buffer = STREAMS // 2, TensorBuffer(5 * STREAMS, streams=STREAMS)
    first, second = np.arange(half), np.arange(half, STREAMS)
    writes = [(0, first), (0, first), (0, first), (0, first), (0, second), (9, first[:2])]
    for step, streams in writes:
        buffer.extend(cameras[step, streams], stream=streams)
    assert_same_bits(buffer[:].numpy(), np.concatenate([cameras[write] for write in writes]))


@pytest.mark.parametrize("reach", [1 << 16, 1 << 18, 1 << 30])
def test_streams_that_come_in_any_order_or_fall_out_of_reach(cameras, reach):
    items = np.concatenate(stacked(cameras))
    rng = np.random.default_rng(0)
    streams = np.concatenate([rng.permutation(STREAMS) for _ in range(len(cameras) - 1)])
    items = items[np.arange(len(items)) // STREAMS * STREAMS + streams]
    config = EncoderConfig(
        items.shape[1:], 1, STREAMS, 1 << 18, reach, Kind.PIXEL_KEY, None, Layout(2)
    )
    blocks = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        arrays = [items[:-STREAMS], items[STREAMS:]]
        blocks.append(Encoder(config).encode(arrays, streams[:-STREAMS], 1 << 18))
    assert blocks[0] == blocks[1]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="other systems' libraries keep threads too")
def test_helpers_are_started_as_allowed_and_end_when_idle(cameras):
    def settled_count():
        time.sleep(2.5)
        return psutil.Process().num_threads()

    torch.set_num_threads(2)
    buffer, before = TensorBuffer(STREAMS, streams=STREAMS), settled_count()
    for _ in range(2):
        buffer.extend(cameras[0])
        assert psutil.Process().num_threads() == before + 1
        assert settled_count() == before
