"""A small buffer of each kind, the same on every machine. The numbered folders hold them, saved.

    python tests/formats/samples.py    # writes the folder of the current format version

Run it again while that version is unreleased. After its release a folder never changes, and so
neither do the contents of these buffers.
"""

import pickle
import shutil
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

import torchxb
from torchxb import compat, sb3
from torchxb._io.archive import FORMAT_VERSION

HERE = Path(__file__).resolve().parent
STACK = spaces.Box(0, 255, (4, 12, 12), np.uint8)
PICTURE = spaces.Box(0, 255, (1, 16, 16), np.uint8)
CODECS = "auto", "none", "rle", "lz4", "zstd", "gzip"


def film(count, size, start=0):
    """A dot that moves over stripes. Frame 3 is zeros, and frame 5 has no runs."""
    time, place = np.ogrid[start : start + count, :size]
    frames = np.where(place == time * 7 % size, 255, place // 50 + 1)
    return np.where(time == 5, place * place // 3, frames * (time != 3)).astype(np.uint8)


def stacks(step, n_envs=2):
    return np.stack([film(4, 144, step + 20 * e).reshape(STACK.shape) for e in range(n_envs)])


def goals(step):
    keys = "observation", "achieved_goal", "desired_goal"
    return {key: film(2, 256, step + k).reshape(2, *PICTURE.shape) for k, key in enumerate(keys)}


def replay(cls, space=STACK, observe=stacks, *arguments, **options):
    buffer = cls(12, space, spaces.Discrete(9), *arguments, device="cpu", n_envs=2, **options)
    for step in range(8):
        numbers, infos = np.array([step, 8 - step]), [{}, {"TimeLimit.truncated": step == 5}]
        buffer.add(observe(step), observe(step + 1), numbers, numbers / 4, numbers % 3 == 0, infos)
    return buffer


class WithCosts(sb3.ReplayBuffer):
    """A subclass with attributes of its own, which files hold from version 2."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.costs = np.zeros((self.buffer_size, self.n_envs), np.float32)
        self.summary = None

    def add(self, obs, next_obs, action, reward, done, infos):
        self.costs[self.pos] = 1 - reward
        self.summary = {"last": (self.pos, [np.int8(done[0]), float("inf")]), 2: torch.arange(2)}
        super().add(obs, next_obs, action, reward, done, infos)


def rollout():
    buffer = sb3.RolloutBuffer(5, STACK, spaces.Discrete(9), "cpu", n_envs=2)
    for step in range(5):
        numbers = np.array([step, 8 - step])
        values = torch.from_numpy(numbers / 8)
        buffer.add(stacks(step), numbers, numbers / 4, numbers == 2, values, -values)
    return buffer


def items(count=8):
    frames = film(count + 3, 300)
    last_axis = np.stack([frames[at : at + count + 1] for at in range(3)], axis=-1)
    return {
        "obs": last_axis[:-1],
        "next_obs": last_axis[1:],
        "tiles": film(count, 9000),
        "codecs": dict.fromkeys(CODECS, frames[:count]),
        "value": torch.arange(count).bfloat16(),
    }


def tensor_buffer():
    buffer = torchxb.TensorBuffer(6, seed=0, codec={f"codecs/{name}": name for name in CODECS})
    buffer.extend(items())
    buffer.normalize("value", 1.0, 2.0)
    return buffer


def named_streams():
    """Has what version 2 added to a TensorBuffer: named streams, a pair, and a `clear`."""
    buffer, stacks = torchxb.TensorBuffer(6, streams=3, seed=0), items()
    batch = {"obs": stacks["obs"], "new_obs": stacks["next_obs"], "step": np.arange(8)}
    buffer.extend(batch)
    buffer.clear()
    buffer.extend(batch, stream=[0, 0, 2, 0, 2, 2, 1, 0])
    return buffer


def pictures():
    """Frames that make every kind of record and form of tile that version 2 added."""
    time, channel, row, column = np.ogrid[:14, :3, :130, :40]
    dot = (row == 3 * time) & (column == 33)
    patch = (time >= 9) & (row % 40 < 8)
    ground = (row // 2 + column // 2) % 11 * (channel + 5)
    drawn = np.where(dot | patch, 200 + channel + row * column % 7, ground)
    shaded = (row * (time + 1) + column * (7 + time) + channel * 30 + row * column % 3)[:, :, :17]
    frames = {"drawn": drawn, "grey": drawn[:, 0, :40], "shaded": shaded.transpose(0, 2, 3, 1)}
    return {name: np.ascontiguousarray(array).astype(np.uint8) for name, array in frames.items()}


def picture_buffer():
    buffer = torchxb.TensorBuffer(14, codec={"drawn": "pixel", "grey": "rle"})
    buffer.extend(pictures())
    return buffer


def wide_numbers():
    """A field for each filter that version 3 added, and an item that its table cannot hold."""
    time, channel, row, column = np.ogrid[:12, :3, :24, :24]
    levels = (row * 5 + column // 3 * 7 + channel * 40 + (row == time) * 9) % 200
    colour = (levels / 255 * (channel + 1)).astype(np.float32)
    colour[-1] += np.arange(24 * 24).reshape(24, 24) / 1024
    depth = 1000 + 301 * row + (17 + time) * column + row * column
    tokens = np.where(np.arange(300) < 200, (np.arange(12 * 300).reshape(12, -1) * 7919) % 50021, 0)
    return {"colour": colour, "depth": depth[:, 0].astype(np.int32), "tokens": tokens}


def filtered():
    buffer, numbers = torchxb.TensorBuffer(12), wide_numbers()
    for part in slice(-1), slice(-1, None):
        buffer.extend({name: values[part] for name, values in numbers.items()})
    return buffer


class Pose(NamedTuple):
    place: np.ndarray
    speed: float


def containers():
    """Has what version 3 added to a schema: containers, text, and a field that may widen."""
    buffer = torchxb.TensorBuffer(4)
    for step, task in enumerate(["drop", "lift", None, "lift", "sm\u00f8r"]):
        agents = {0: (np.full(2, step / 2), step), 7: Pose(np.full(3, step / 4), 1.5)}
        buffer.add({"agents": agents, "task": task, "reward": step, "info": {}})
    return buffer


def episodes():
    """Has no capacity, two recorded ends, and updates of a break and of the newest partner."""
    buffer, obs = torchxb.TensorBuffer(None, seed=0), np.array([0.0, 1, 2, 3, 4, 9, 10, 11])
    for part in slice(3), slice(3, None):
        buffer.extend({"obs": obs[part], "next_obs": obs[part] + 1})
        buffer.end_episodes()
    buffer.add({"obs": np.float64(12), "next_obs": np.float64(13)})
    buffer.update([4, 8], {"next_obs": np.array([9.0, 99])})
    buffer.metadata = {"env": "Counting-v0", "seeds": [1, 2]}
    return buffer


class WithHistory(torchxb.TensorBuffer):
    """A subclass with each type of attribute that version 3 added."""


def with_history():
    buffer = WithHistory(2)
    buffer.add(1.0)
    buffer.recent = deque([0.5, np.float32(2)], maxlen=3)
    buffer.seen = [{b"a"}, frozenset([1j])]
    buffer.seen += [OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[])]
    buffer.long = [*range(2000), np.arange(3, dtype=np.int16)]
    return buffer


def sampler():
    sampler = torchxb.PrioritizedSampler(tensor_buffer(), alpha=1)
    sampler.update([2, 3, 7], [0.0, 4.0, 0.5])
    return sampler


def prioritized():
    buffer = replay(sb3.PrioritizedReplayBuffer, alpha=1, beta=0.5, n_steps=2, gamma=0.5)
    buffer.update_priorities([4, 9, 15], [0.0, 4.0, 0.5])
    return buffer


def storage():
    from tensordict import TensorDict

    from torchxb.torchrl import CompressedStorage

    obs = torch.from_numpy(np.stack([stacks(step) for step in range(6)]))
    fields = {"obs": obs[:-1], "next": {"obs": obs[1:]}, "value": torch.arange(10).view(5, 2)}
    storage = CompressedStorage(12, ndim=2)
    storage.set(range(5), TensorDict(fields, [5, 2], names=[None, "env"]))
    return storage


MAKERS = {
    "tensor": tensor_buffer,
    "priorities": sampler,
    "replay": lambda: replay(sb3.ReplayBuffer),
    "n-step": lambda: replay(sb3.NStepReplayBuffer, gamma=0.5),
    "her": lambda: replay(
        sb3.HerReplayBuffer, spaces.Dict(dict.fromkeys(goals(0), PICTURE)), goals, None
    ),
    "prioritized": prioritized,
    "compat": lambda: replay(compat.CompressedReplayBuffer, output_dtype="float"),
    "rollout": rollout,  # has no `save`
    "pictures": picture_buffer,
    "filtered": filtered,
    "containers": containers,
    "episodes": episodes,
}
FIRST_VERSIONS = {"prioritized": 2, "pictures": 2, "filtered": 3, "containers": 3, "episodes": 3}


def write_folder(folder):
    sys.path.append(str(HERE.parents[1] / "examples"))
    from local_ray import local_ray

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, make in MAKERS.items():
        buffer = make()
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(buffer))
        if hasattr(buffer, "save"):
            buffer.save(folder / f"{name}.zip")
    replay(WithCosts).save(folder / "subclass.zip")
    named_streams().save(folder / "streams.zip")
    with_history().save(folder / "history.zip")
    with local_ray():
        from torchxb.ray import ShardedBuffer

        sharded = ShardedBuffer(8, shards=2)
        sharded.extend(items())
        sharded.save(folder / "sharded")
    storage().dumps(folder / "torchrl")  # last, since importing TorchRL imports Ray


if __name__ == "__main__":
    import samples  # Files name the modules of classes, and tests know this one by that name.

    samples.write_folder(HERE / str(FORMAT_VERSION))
