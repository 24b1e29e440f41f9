"""Other processes write to the storage of a shared replay buffer."""

import multiprocessing
import os

import pytest
import torch
import torchrl.data as rl

from torchxb._sharing import channel
from torchxb.torchrl import CompressedStorage
from trajectories import Pair, rollout

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


def in_a_fork(work):
    """Returns what `work` does, or what it raised."""

    def run():
        torch.set_num_threads(1)
        try:
            theirs.send(work())
        except Exception as error:
            theirs.send(error)

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    assert ours.poll(60)
    result = ours.recv()
    process.join()
    return result


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_worker_writes_what_the_owner_would(ndim):
    def write(buffer):
        for at, batch in enumerate(rollout(steps=40).split(4, 1)):
            batch = batch.clone() if ndim == 2 else batch.reshape(-1)
            batch.update({"value": batch["action"] + 1} if 3 <= at < 7 else {})
            buffer.extend(batch.exclude(("next", "pixels")) if at == 8 else batch)
        buffer.storage[2] = batch[0] if ndim == 1 else batch[:, 0]

    pair = Pair(90, ndim)
    pair.ours.share()
    assert in_a_fork(lambda: write(pair.ours)) is None
    write(pair.theirs)
    pair.check()


def test_a_worker_sends_each_frame_encoded_and_text_too(monkeypatch):
    def write():
        sizes, real = [], channel.dumps
        monkeypatch.setattr(channel, "dumps", lambda x: sizes.append(len(real(x))) or real(x))
        for batch in steps.split(10):
            buffer.extend(batch)
        return sizes[-1]

    steps = rollout(1, 40, side=64)[0].set_non_tensor("task", "lift")
    buffer = rl.ReplayBuffer(storage=CompressedStorage(50), shared=True)
    assert in_a_fork(write) < steps["pixels"][:10].nbytes / 10
    assert torch.equal(buffer[:]["pixels"], steps["pixels"])
    assert buffer[:]["task"] == ["lift"] * 40


def test_a_refused_write_raises_in_the_worker_and_leaves_no_gap():
    steps = rollout(1, 8)[0]
    buffer = rl.ReplayBuffer(storage=CompressedStorage(50), shared=True)
    buffer.extend(steps[:4])
    buffer.storage.max_bytes = 1
    assert isinstance(in_a_fork(lambda: buffer.extend(steps[4:])), MemoryError)
    assert isinstance(in_a_fork(buffer.storage._empty), RuntimeError)
    buffer.storage.max_bytes = None
    buffer.extend(steps[4:])
    assert torch.equal(buffer[:]["pixels"], steps["pixels"])
