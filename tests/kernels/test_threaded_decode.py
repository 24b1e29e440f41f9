"""Large batches are decoded on several threads."""

import os
import signal
import warnings

import numpy as np
import pytest
import torch

from oracle import assert_same_bits
from torchxb import TensorBuffer
from torchxb_kernels.native import _native
from toys import noise, sprite_stacks

INDEX = np.random.default_rng(0).integers(400, size=701)  # 20 MB


@pytest.fixture(params=[2, 5])
def threads(request):
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def stacks():
    tiles = np.tile(noise(100, 4, 7, 7), (1, 1, 12, 12))  # auto keeps these as lz4
    return np.concatenate([sprite_stacks(150), tiles, noise(20, 4, 84, 84), sprite_stacks(130)])


def filled(stacks, codec="auto"):
    buffer = TensorBuffer(len(stacks), codec=codec)
    buffer.extend({"obs": stacks[:-1], "next_obs": stacks[1:]})
    buffer.add({"obs": stacks[-1], "next_obs": stacks[0]})
    return buffer


@pytest.mark.parametrize("codec", ["auto", "rle", "zstd/1"])
def test_threads_give_the_same_bytes(stacks, threads, codec, monkeypatch):
    buffer, asked, decode = filled(stacks, codec), [], _native.read
    monkeypatch.setattr(_native, "read", lambda *args: asked.append(args[2][0][4]) or decode(*args))
    batch = buffer[INDEX]
    assert asked == [threads]
    assert_same_bits(batch["obs"].numpy(), stacks[INDEX])
    assert_same_bits(batch["next_obs"].numpy(), stacks[(INDEX + 1) % len(stacks)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_decodes_on_threads_of_its_own(stacks, threads):
    buffer = filled(stacks)
    buffer[INDEX]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        status = 2
        try:
            signal.alarm(60)
            status = int(not np.array_equal(buffer[INDEX]["obs"].numpy(), stacks[INDEX]))
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("codec", "expected"), [("rle", 1), ("lz4", 2), ("zstd", 5)])
@pytest.mark.parametrize("threads", [5], indirect=True)
def test_a_slower_codec_gets_threads_for_a_smaller_batch(threads, codec, expected, monkeypatch):
    stacks = sprite_stacks(60)
    buffer, asked, decode = filled(stacks, codec), [], _native.read
    monkeypatch.setattr(_native, "read", lambda *args: asked.append(args[2][0][4]) or decode(*args))
    assert_same_bits(buffer[np.arange(12)]["obs"].numpy(), stacks[:12])  # 0.7 MB with next_obs
    assert [max(count, 1) for count in asked] == [expected]
