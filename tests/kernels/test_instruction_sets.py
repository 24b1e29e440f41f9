"""Every instruction set stores the very bytes that the NumPy reference does, and decodes them.

test_c_kernels.py does the same for NEON, and for lengths that no buffer asks for.
"""

import itertools
import platform
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oracle import assert_same_bits
from streams import CODECS, KERNELS, Pipeline, Streams, pipelines, running
from torchxb.sb3 import ReplayBuffer
from torchxb_kernels import native
from twins import ACTIONS, replay_step

TILE = 8192


def check(space, pairs, codec="rle"):
    n_envs = len(pairs[0][0])
    stored = {}
    for kernels in KERNELS:
        with running(kernels) as backend:
            buffer = ReplayBuffer(
                len(pairs) * n_envs, space, ACTIONS, n_envs=n_envs, codec=codec, backend=backend
            )
            for pair in pairs:
                buffer.add(*replay_step(*pair))
            assert buffer.stats().instruction_set == (None if kernels == "numpy" else kernels)
            assert_same_bits(buffer.observations, np.array([obs for obs, _ in pairs]), kernels)
            assert_same_bits(buffer.next_observations, np.array([obs for _, obs in pairs]), kernels)
        stored[kernels] = buffer.__getstate__()["fields"]
    for kernels in KERNELS:
        assert_same_bits(stored[kernels], stored["numpy"], kernels)
    return buffer


def check_length(length, stack):
    """Keys and deltas from no marks to many, with marks on the first and the last byte."""
    rng = np.random.default_rng(length)
    frames = [rng.integers(1, 256, length, np.uint8)[np.cumsum(rng.random(length) < 0.1) % length]]
    for density in (0, 0.01, 0.05, 0.4):
        frame = frames[-1] ^ (rng.random(length) < density)
        frame[[0, -1]] += 1
        frames.append(frame)
    frames = [frames[0]] * (stack - 1) + frames
    stacks = [np.concatenate(frames[at : at + stack])[None] for at in range(5)]
    buffer = check(Pipeline((length,), stack=stack).space, list(itertools.pairwise(stacks)))
    assert buffer.stats().fields["observations"].codec == "rle"


def test_every_remainder_of_a_block():
    for length in range(32, 97):
        check_length(length, stack=8)


@pytest.mark.parametrize("boundary", [512, 4096, TILE, 2 * TILE, 5 * TILE])
def test_lengths_around_each_level_of_the_mask(boundary):
    for extra in (-64, -9, -1, 0, 1, 8, 63, 65):
        check_length(boundary + extra, stack=1)


@pytest.mark.slow
def test_every_length():
    for length in [*range(256, 1600), *range(TILE - 600, TILE + 600)]:
        check_length(length, stack=1)


@given(pipelines(), st.sampled_from(["rle", *CODECS]), st.integers(1, 2), st.integers(0, 1 << 16))
def test_any_stream(pipeline, codec, n_envs, seed):
    streams = Streams(pipeline, n_envs, seed)
    check(pipeline.space, [streams.step() for _ in range(8)], codec)


def test_across_pages():
    pipeline = Pipeline((1, 90, 100), order=(0, 2, 3, 1))
    streams = Streams(pipeline, 2, seed=0)
    buffer = check(pipeline.space, [streams.step() for _ in range(60)], "none")
    assert len(buffer.__getstate__()["fields"]["observations"]["pages"]) > 1


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc/cpuinfo")
def test_every_set_that_the_processor_has_is_offered_fastest_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512bw", "avx512vl", "avx512_vbmi2", "avx512_bitalg"},
        "avx2": {"avx2", "bmi2"},
        "neon": {"asimd"},
        "scalar": set(),
    }
    assert list(native.instruction_sets()) == [name for name in needs if needs[name] <= flags]
    assert native.instruction_set() == native.instruction_sets()[0]


def test_an_unknown_set_is_refused():
    with pytest.raises(ValueError, match="does not run 'mmx'"):
        native.use_instruction_set("mmx")
