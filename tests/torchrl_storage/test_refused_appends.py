"""An `extend` or `add` that is refused can be tried again, and leaves no unwritten step behind."""

import pickle

import pytest
import torch
import torchrl.data as rl
from tensordict import TensorDict

from torchxb.torchrl import CompressedStorage
from trajectories import Pair


def steps(first, count, *envs):
    step = torch.arange(first, first + count).view(-1, *[1] * len(envs)).expand(count, *envs)
    pixels = torch.randint(256, (count, *envs, 32, 32), dtype=torch.uint8)
    return TensorDict(step=step.clone(), pixels=pixels, batch_size=[count, *envs])


@pytest.mark.filterwarnings("ignore:Using `add")
@pytest.mark.parametrize("cls", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize("envs", [(), (2,)], ids=["ndim=1", "ndim=2"])
@pytest.mark.parametrize("before", [0, 100, 150, 230, 400])
def test_a_retry_gives_what_a_first_try_would(cls, envs, before):
    pair = Pair(250 * (1 + len(envs)), 1 + len(envs), lambda: {"dim_extend": 0}, cls)
    if before:
        pair.extend(steps(1, before, *envs))
    pair.ours = pickle.loads(pickle.dumps(pair.ours))
    new = steps(before + 1, 100, *envs)
    pair.ours.storage.max_bytes = 1
    for _ in range(2):
        with pytest.raises(MemoryError):
            pair.ours.extend(new.clone())
        with pytest.raises(TypeError):
            pair.ours.add(new[0].set_non_tensor("task", object()))
    pair.ours.storage.max_bytes = None
    pair.extend(new)
    pair.check()
    assert pair.ours.write_count == pair.theirs.write_count


def test_a_retry_after_emptying():
    buffer = rl.ReplayBuffer(storage=CompressedStorage(50))
    buffer.extend(steps(1, 10))
    buffer.empty()
    with pytest.raises(ValueError, match="has shape"):
        buffer.extend(steps(1, 5).set("pixels", torch.ones(5, 3).byte()))
    buffer.extend(steps(1, 5))
    assert buffer[:]["step"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("rows", [range(6, 10), range(10, 14)])
def test_a_refused_write_that_is_not_the_writers_leaves_its_cursor(rows):
    buffer = rl.ReplayBuffer(storage=CompressedStorage(50))
    buffer.extend(steps(1, 10))
    with pytest.raises(ValueError, match="an index of shape"):
        buffer.storage.set(torch.tensor(rows), steps(1, 3))
    buffer.extend(steps(11, 2))
    assert (buffer[:]["step"].tolist(), buffer.write_count) == ([*range(1, 13)], 12)


def test_a_writer_that_cannot_be_rewound_leaves_no_gap():
    writer = rl.TensorDictMaxValueWriter(rank_key="step")
    buffer = rl.TensorDictReplayBuffer(storage=CompressedStorage(50), writer=writer)
    buffer.extend(steps(1, 10))
    with pytest.raises(ValueError, match="has shape"):
        buffer.extend(steps(11, 5).set("pixels", torch.ones(5, 3).byte()))
    with pytest.raises(RuntimeError, match="leave row 10 unwritten"):
        buffer.extend(steps(11, 5))
    assert buffer[:]["step"].tolist() == [*range(1, 11)]


@pytest.mark.parametrize("count", [2, 9], ids=["short", "wrapping"])
def test_a_writer_that_ran_ahead_is_refused_once_and_then_goes_on(count):
    buffer = rl.ReplayBuffer(storage=CompressedStorage(12))
    buffer.extend(steps(1, 2))
    buffer.writer._cursor = 5  # as after a Ctrl-C just before the writer calls the storage
    with pytest.raises(RuntimeError, match="leave row 2 unwritten"):
        buffer.extend(steps(3, count))
    buffer.extend(steps(3, count))
    assert buffer[:]["step"].tolist() == [*range(1, 3 + count)]
