"""Steps as TorchRL's collectors lay them out, and a replay buffer on each of the two storages."""

from functools import cache

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torch.utils._pytree import tree_flatten
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from torchxb.torchrl import CompressedStorage
from toys import sprite_stacks


@cache
def _rollout(envs, steps, side, episode):
    stacks = [sprite_stacks(steps + 1, (side, side), seed=env) for env in range(envs)]
    pixels = torch.stack([torch.from_numpy(stack) for stack in stacks])
    env, time = torch.meshgrid(torch.arange(envs), torch.arange(steps), indexing="ij")
    age = time + 3 * env  # so that the environments' episodes end at different times
    done = (age % episode == episode - 1)[..., None]
    after = {"pixels": pixels[:, 1:], "reward": (env + time / 1000)[..., None], "done": done}
    fields = {
        "pixels": pixels[:, :-1],
        "action": (env + time) % 3,
        "next": after | {"terminated": done},
        "collector": {"traj_ids": age // episode * envs + env},
    }
    return TensorDict(fields, [envs, steps], names=[None, "time"])


def rollout(envs=3, steps=40, side=16, episode=11):
    """Has the batch axes (envs, steps), and stacks of four frames."""
    return _rollout(envs, steps, side, episode).clone()


def assert_same(actual, expected):
    """The same containers, batch sizes, names, devices, dtypes and values."""
    assert type(actual) is type(expected) or isinstance(expected, torch.Tensor)
    if is_tensor_collection(expected):
        for name in "batch_size", "device", "names":
            assert getattr(actual, name) == getattr(expected, name), name
        assert sorted(actual.keys()) == sorted(expected.keys())
        for key in expected.keys():  # noqa: SIM118 (A TensorDict iterates over its first axis.)
            assert_same(actual.get(key), expected.get(key))
    elif isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(actual, expected)
    else:
        (actual, structure), (expected, wanted) = tree_flatten(actual), tree_flatten(expected)
        assert structure == wanted
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)


class Pair:
    """Two buffers, of which `ours` is compressed. `make` gives each its other arguments."""

    def __init__(self, size=90, ndim=1, make=dict, cls=TensorDictReplayBuffer, **options):
        self.ours = cls(storage=CompressedStorage(size, ndim=ndim, **options), **make())
        self.theirs = cls(storage=LazyTensorStorage(size, ndim=ndim), **make())

    def both(self, call, seed=0):
        """Asserts that `call` gives the same on each buffer, and returns our result."""
        results = []
        for buffer in self.ours, self.theirs:
            torch.manual_seed(seed)
            np.random.seed(seed)  # The prioritised samplers draw from NumPy.
            results.append(call(buffer))
        if results[1] is not None:
            assert_same(*results)
        return results[0]

    def extend(self, data):
        self.both(lambda buffer: buffer.extend(data.clone() if hasattr(data, "clone") else data))

    def check(self, batch_size=12):
        assert len(self.ours) == len(self.theirs)
        self.both(lambda buffer: buffer[:])
        self.both(lambda buffer: buffer.sample(batch_size), seed=self.theirs.write_count)
