"""The storage takes text, None and the containers that a TensorBuffer does."""

import pickle
from collections import namedtuple

import pytest
import torch
import torchrl.data as rl
from tensordict import NonTensorStack, TensorDict, tensorclass

from torchxb._io import archive
from torchxb._table.texts import Texts
from torchxb.torchrl import CompressedStorage
from trajectories import Pair, assert_same, rollout


def steps(ndim):
    data = rollout(steps=8).select("pixels", "action", ("next", "done"))
    tasks = [[f"task {env + step // 4}" if step else None for step in range(8)] for env in range(3)]
    data["task"], data["robot"] = NonTensorStack.from_list(tasks), "arm"
    return data if ndim == 2 else data.reshape(-1)


def assert_same_text(pair, read):
    ours, theirs = (read(buffer) for buffer in (pair.ours, pair.theirs))
    for key in "task", "robot":
        assert ours.get(key).tolist() == theirs.get(key).tolist()
    assert torch.equal(ours["pixels"], theirs["pixels"])


@pytest.fixture(params=[1, 2], ids=["ndim=1", "ndim=2"])
def pair(request):
    pair = Pair(36, request.param, lambda: {"sampler": rl.SliceSampler(slice_len=2)})
    for _ in range(2):
        pair.extend(steps(request.param))
    return pair


def test_text_is_read_as_from_torchrls_storage(pair, tmp_path):
    pair.ours.dumps(tmp_path)
    pair.ours.loads(tmp_path)
    pair.ours = pickle.loads(pickle.dumps(pair.ours))
    for read in (
        lambda buffer: torch.manual_seed(0) and buffer.sample(8),
        lambda buffer: buffer[:],
        lambda buffer: buffer.storage[3],
        lambda buffer: buffer.storage[[5, 1]],
        lambda buffer: buffer.storage[2:9][::2].clone(),
        lambda buffer: buffer.storage[:][torch.tensor([7, 2])],
        lambda buffer: torch.stack([buffer.storage[1], buffer.storage[6]]),
        lambda buffer: torch.cat([buffer.storage[:2], buffer.storage[5:7]]),
        lambda buffer: pickle.loads(pickle.dumps(buffer.storage[:3])),
    ):
        assert_same_text(pair, read)


def test_text_is_written_through_views(pair):
    new = pair.theirs.storage[:].clone()
    for buffer in pair.ours, pair.theirs:
        storage = buffer.storage
        storage[0] = new[5]
        storage[1].set_("task", new[6].get("task"))
        storage[2:4].update_(new[6:8])
        buffer.set_at_("task", new[:2].get("task"), [8, 10])
    assert_same_text(pair, lambda buffer: buffer[:])


def test_a_gather_from_a_view_is_a_copy(pair):
    gathered, before = pair.ours.storage[:][[0, 1]], pair.theirs.storage[:2].clone()
    pair.ours.storage[:2] = pair.theirs.storage[5:7]
    assert gathered.get("task").tolist() == before.get("task").tolist()


def test_a_sample_reads_only_its_own_text(pair, monkeypatch):
    sizes, real = [], Texts.decode
    monkeypatch.setattr(Texts, "decode", lambda self, c: sizes.append(c.size) or real(self, c))
    pair.ours.sample(4)
    assert set(sizes) == {4}


Step = namedtuple("Step", "pixels agents")


def test_a_namedtuple_with_numbered_agents_and_text():
    def step(at, task):
        return Step(rollout(1)[0]["pixels"][at], {0: torch.arange(9)[at], 1: task})

    buffer = rl.ReplayBuffer(storage=CompressedStorage(9))
    buffer.add(step(0, "lift"))
    buffer.extend([step(1, "push"), step(2, None)])
    for index, tasks in (1, "push"), ([0, 2], ["lift", None]), (slice(1, 3), ["push", None]):
        batch, expected = buffer[index], step(index, tasks)
        assert (type(batch), batch.agents.pop(1)) == (Step, expected.agents.pop(1))
        assert_same(batch, expected)


@tensorclass
class Labelled:
    x: torch.Tensor
    label: str
    absent: torch.Tensor = None


def test_a_tensorclass_that_is_not_at_hand_comes_back_as_a_tensordict(tmp_path):
    storage = CompressedStorage(9)
    storage.set(range(2), Labelled(torch.ones(2), "a", batch_size=[2]))
    assert (type(storage[[0]]), storage[1].label, storage[1].absent) == (Labelled, "a", None)
    storage.dumps(tmp_path)
    state = archive.read(tmp_path / "storage.zip")
    state["outline"]["type"] = "not_imported:Labelled"
    archive.write(tmp_path / "storage.zip", state)
    storage.loads(tmp_path)
    assert (type(storage[[0]]), storage[1]["label"]) == (TensorDict, "a")
