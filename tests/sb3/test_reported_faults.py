"""Faults that users of other buffers have reported. "SB3 n" is issue n of stable-baselines3.

Those about memory are in test_memory.py, and those about threads in test_interruptions.py.
"""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from oracle import assert_same_bits, assert_same_contents, assert_same_draws, contents, tensors_in
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_frames, toy_env, transitions
from training import assert_trains_identically
from twins import ACTIONS, Twins, add_each, filled, replay_step, rollout_step

IMAGE = image_space(4, 8, 9)


def image(value):
    return np.full((1, *IMAGE.shape), value, np.uint8)


def first_pixels(observations):
    return np.asarray(observations).reshape(len(observations), -1)[:, 0].tolist()


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("timeout", [True, False], ids=["SB3 934", "SB3 46"])
def test_a_successor_survives_a_timeout_or_a_break_with_no_flag(timeout, optimize):
    buffer = ReplayBuffer(5, IMAGE, ACTIONS, "cpu", optimize_memory_usage=optimize)
    buffer.add(*replay_step(image(1), image(2), done=timeout, timeout=timeout))
    buffer.add(*replay_step(image(100), image(101)))
    batch = buffer._get_samples(np.array([0, 1]))
    assert first_pixels(batch.observations.numpy()) == [1, 100]
    assert first_pixels(batch.next_observations.numpy()) == [2, 101]
    assert not batch.dones.any()


def episodes(lengths, seed):
    """Steps of zero-padded stacks of four."""
    for length in lengths:
        frames = np.pad(sprite_frames(length + 1, (8, 9), seed + length), [(3, 0), (0, 0), (0, 0)])
        for at in range(length):
            yield frames[at : at + 4], frames[at + 1 : at + 5], at == length - 1


def test_short_episodes_out_of_step_in_a_small_ring(backend):  # cpprb 97, 110
    twins = Twins(ReplayBuffer, 10, IMAGE, n_envs=2, options={"backend": backend})
    for steps in zip(episodes([1, 2, 12], 0), episodes([12, 1, 2], 100), strict=True):
        twins.add(*replay_step(*map(np.array, zip(*steps, strict=True))))
        twins.check()


def test_three_rgb_frames_are_shared_like_grey_ones():  # SB3 1936
    frames = noise(52, 3, 84, 84)
    buffer = filled(np.array([frames[at : at + 3].reshape(9, 84, 84) for at in range(50)]))
    assert buffer.stats().held_bytes < 1.05 * frames.nbytes


@pytest.mark.parametrize(("count", "kept"), [(1, [1]), (3, [1, 2, 3]), (4, [2, 3, 4])])
def test_the_true_successor_at_every_fill(count, kept):  # lerobot 918
    batch = filled(np.concatenate([image(n + 1) for n in range(count + 1)]), rows=3).sample(64)
    assert sorted(set(first_pixels(batch.observations.numpy()))) == kept
    assert torch.equal(batch.next_observations, batch.observations + 1)


@pytest.mark.parametrize("space", [IMAGE, image_space(3)], ids=["compressed", "small"])
def test_arrays_and_batches_changed_in_place(space, backend):  # SB3 1435
    twins = Twins(ReplayBuffer, 6, space, options={"backend": backend})
    obs = noise(1, *space.shape)
    step = replay_step(obs, obs)
    for _ in range(6):
        twins.add(*step)
        for array in step[1:4]:
            array += 1
    for tensor in tensors_in(twins.ours.sample(600)):
        tensor.zero_()
    twins.check(batch_size=600)


def test_channels_on_the_wrong_side():  # SB3 819
    buffer = filled(noise(3, 3, 16, 16), rows=4)
    before = contents(buffer)
    with pytest.raises(
        ValueError, match=r"(?s)16, ?16, ?3\).*3, ?16, ?16\).*order of the wrappers"
    ):
        add_each(buffer, noise(2, 16, 16, 3))
    assert_same_bits(contents(buffer), before)
    with pytest.raises(ValueError, match=r"(?s)8, ?8, ?3\).*3, ?8, ?8\).*order of the wrappers"):
        add_each(filled(noise(2, 3, 8, 8)), noise(2, 8, 8, 3))


def test_vec_normalize_uses_its_statistics_of_the_moment():  # SB3 743
    env = toy_env("normalized dict")
    twins = Twins(ReplayBuffer, 20, env.observation_space, n_envs=2)
    for step in transitions(env.venv, 10):
        twins.add(*step)
    means = []
    for mean in (0, 5):
        env.obs_rms["joints"].mean[:], env.ret_rms.var = mean, mean + 1.0
        assert_same_draws(*twins, lambda buffer: buffer.sample(8, env))
        batch = twins.ours.sample(8, env).observations
        assert batch["camera"].dtype == torch.uint8
        means.append(round(batch["joints"].mean().item()))
    assert means == [0, -5]


SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0, 6e-8]
AWKWARD_VALUES = [
    np.array([0, 255, 256, 65535], np.uint16),
    np.array([0, -1, 2**63 - 1, -(2**63)], np.int64),
    np.array([True, False, False]),
    *(np.array(SPECIAL, dtype) for dtype in (np.float16, np.float32, np.float64)),
    np.array([0x7FC00001, 0x7F800001], np.uint32).view(np.float32),  # NaNs with payloads
]


@pytest.mark.parametrize("values", AWKWARD_VALUES, ids=lambda values: values.dtype.name)
@pytest.mark.parametrize("length", [3, 300])
def test_awkward_values_keep_their_bits(values, length, backend):  # SB3 747
    # Items of one value each follow each other: 0.0 equals -0.0, and a NaN does not equal itself.
    mixed = values[np.random.randint(len(values), size=(4, length))]
    observations = np.concatenate([np.tile(values[:, None], length), mixed])
    buffer = filled(observations, backend=backend)
    batch = buffer._get_samples(np.arange(len(observations) - 1))
    assert_same_bits(batch.observations.numpy(), observations[:-1])
    assert_same_bits(batch.next_observations.numpy(), observations[1:])


def test_discrete_observations_and_float64_matrix_actions():  # SB3 295, 1392, 1145
    actions = spaces.Box(-1, 1, (2, 3), np.float64)
    twins = Twins(ReplayBuffer, 8, spaces.Discrete(9), actions, n_envs=4)
    obs, next_obs, _, *rest = replay_step(np.arange(4), np.arange(4) + 1)
    twins.add(obs, next_obs, np.random.rand(4, 2, 3), *rest)
    twins.check()
    batch = twins.ours.sample(5)
    assert (batch.observations.shape, batch.observations.dtype) == ((5, 1), torch.int64)
    assert (batch.actions.shape, batch.actions.dtype) == ((5, 6), torch.float32)


def test_writing_to_observations():  # SB3 278
    small, compressed = filled(noise(2, 5)), filled(noise(2, *IMAGE.shape))
    small.observations[0] = 9
    assert (small.sample(1).observations == 9).all()
    with pytest.raises(TypeError, match=r"add\(\)"):
        compressed.observations[0] = 9


class Curiosity(BaseCallback):
    """Adds a reward for change, as intrinsic-reward libraries do."""

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        buffer = self.model.rollout_buffer
        change = buffer.observations[1:, :, -1] != buffer.observations[:-1, :, -1]
        buffer.rewards[1:] += change.mean(axis=(2, 3))
        buffer.compute_returns_and_advantage(self.locals["values"], self.locals["dones"])


def test_a_callback_slices_observations_and_adds_to_rewards():  # RLeXplore 3
    assert_trains_identically(
        PPO, lambda: toy_env("grey"), RolloutBuffer, run=lambda model: model.learn(32, Curiosity())
    )


@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
@pytest.mark.parametrize("shape", [(3, 2), (9, 8)], ids=["small", "compressed"])
def test_tensors_that_are_strided_or_require_gradients(our_class, shape):  # pytorch/rl 2187
    def awkward(value):
        if not isinstance(value, (np.ndarray, torch.Tensor)):
            return value
        return torch.stack([torch.as_tensor(value).float()] * 2, -1).requires_grad_()[..., 0]

    twins = Twins(our_class, 2, spaces.Box(0, 1, shape), n_envs=2)
    obs = np.random.rand(2, *shape).astype(np.float32)
    step = rollout_step(obs) if twins.is_rollout else replay_step(obs, 1 - obs)
    twins.theirs.add(*step)
    twins.ours.add(*map(awkward, step))
    assert_same_contents(*twins)


def test_saved_for_a_gpu_and_loaded_with_none():  # SB3 1561
    buffer = filled(noise(4, *IMAGE.shape))
    saved = pickle.loads(pickle.dumps(buffer))
    saved.device = torch.device("cuda:7")
    loaded = pickle.loads(pickle.dumps(saved))
    loaded.device = torch.device("cpu")
    assert_same_draws(loaded, buffer)


def test_loaded_into_a_run_with_more_environments():  # tianshou 690
    buffer = pickle.loads(pickle.dumps(filled(noise(4, *IMAGE.shape))))
    with pytest.raises(ValueError, match=r"Pass 1 item"):
        buffer.add(*replay_step(*noise(2, 4, *IMAGE.shape)))
