"""Real collectors fill the storage, and training ends in the same weights."""

import warnings

import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler
from torchrl.envs import CatFrames, GymWrapper, SerialEnv, TransformedEnv

from torchxb.torchrl import CompressedStorage
from toys import SpriteEnv, image_space
from trajectories import Pair

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # TorchRL warns of its own classes.
    from torchrl.collectors import Collector, MultiAsyncCollector


def stacked_sprites():
    env = SerialEnv(3, lambda: GymWrapper(SpriteEnv(image_space(1, 32, 32), longest=60)))
    env = TransformedEnv(env, CatFrames(4, dim=-3, in_keys=env.observation_keys))
    env.set_seed(0)
    return env


@pytest.mark.parametrize("fills_by_itself", [False, True])
@pytest.mark.parametrize("ndim", [1, 2])
def test_a_collector(ndim, fills_by_itself):
    def collect(buffer):
        given = {"replay_buffer": buffer} if fills_by_itself else {}
        collector = Collector(stacked_sprites(), frames_per_batch=6, total_frames=240, **given)
        for batch in collector:
            if not fills_by_itself:
                buffer.extend(batch if ndim == 2 else batch.reshape(-1))
        collector.shutdown()

    def sampler():
        has_trajectories_as_items = ndim == 1 and fills_by_itself
        return {} if has_trajectories_as_items else {"sampler": SliceSampler(slice_len=2)}

    pair = Pair(180, ndim, sampler, codec="none")
    pair.both(collect)
    pair.check()
    (field,) = {c._field for c in pair.ours.storage._contents.table.columns if c.ndim == 4}
    assert (field.bytes_encoded - field.pages.page_bytes) / 240 < 1.25 * 32 * 32


@pytest.mark.slow
def test_the_example_ends_in_the_same_weights():
    import torchrl_dqn

    storage = CompressedStorage(200)
    ours, theirs = (torchrl_dqn.train(256, s, 192) for s in (storage, LazyTensorStorage(200)))
    untrained = torchrl_dqn.train(16, LazyTensorStorage(200))
    for name, weights in ours.named_parameters():
        assert torch.equal(weights, theirs.get_parameter(name))
        assert not torch.equal(weights, untrained.get_parameter(name))
    assert storage.stats().ratio > 30


def one_sprite_env():
    env = GymWrapper(SpriteEnv(image_space(1, 32, 32), longest=60))
    return TransformedEnv(env, CatFrames(4, dim=-3, in_keys=env.observation_keys))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_multi_process_collector_fills_the_storage():
    buffer = ReplayBuffer(storage=CompressedStorage(1000, codec="none"))
    collector = MultiAsyncCollector(
        [one_sprite_env] * 2, frames_per_batch=20, total_frames=200, replay_buffer=buffer
    )
    for _ in collector:
        buffer.sample(4)
    collector.shutdown()
    assert len(buffer) == buffer.write_count >= 200
    steps, (key,) = buffer[:].clone(), one_sprite_env().observation_keys
    assert steps[key].flatten(1).any(1).all()
    assert torch.equal(steps[key][:, 1:], steps["next", key][:, :-1])
    (field,) = {c._field for c in buffer.storage._contents.table.columns if c.ndim == 4}
    assert (field.bytes_encoded - field.pages.page_bytes) / len(buffer) < 1.6 * 32 * 32
