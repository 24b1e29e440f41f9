"""One of our buffers beside SB3's, fed the same steps."""

import pickle
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from oracle import assert_same_contents, assert_same_draws
from torchxb.sb3 import ReplayBuffer, RolloutBuffer

ACTIONS = spaces.Discrete(3)


def replay_step(obs, next_obs, done=False, timeout=False):
    """The arguments of `ReplayBuffer.add`, with random actions and rewards."""
    n_envs = len(next(iter(obs.values())) if isinstance(obs, dict) else obs)
    action, reward = np.random.randint(3, size=n_envs), np.random.randn(n_envs)
    infos = [{"TimeLimit.truncated": bool(flag)} for flag in np.broadcast_to(timeout, n_envs)]
    return obs, next_obs, action, reward, np.full(n_envs, done), infos


def rollout_step(obs):
    """The arguments of `RolloutBuffer.add`, all but the observation at random."""
    _, _, action, reward, _, _ = replay_step(obs, obs)
    value, log_prob = torch.randn(2, len(action))
    return obs, action, reward, reward > 1, value[:, None], log_prob


def filled(observations, rows=None, **options):
    """Our replay buffer for one environment, with each observation and the one after it."""
    space = spaces.Box(0, 1, observations.shape[1:], observations.dtype.type)
    buffer = ReplayBuffer(rows or len(observations) - 1, space, ACTIONS, "cpu", **options)
    add_each(buffer, observations)
    return buffer


def add_each(buffer, observations):
    for at in range(len(observations) - 1):
        buffer.add(*replay_step(observations[at : at + 1], observations[at + 1 : at + 2]))


def epoch(batch_size):
    return lambda buffer: list(buffer.get(batch_size))


class Twins:
    """Calls go to both buffers. SB3's gets copies, since it changes the dicts that it is given."""

    def __init__(self, our_class, size, space, actions=ACTIONS, options=None, **arguments):
        prefix = "Dict" if isinstance(space, spaces.Dict) else ""
        self.is_rollout = issubclass(our_class, RolloutBuffer)
        stock = getattr(buffers, prefix + ("RolloutBuffer" if self.is_rollout else "ReplayBuffer"))
        self.ours = our_class(size, space, actions, "cpu", **arguments, **(options or {}))
        self.theirs = stock(size, space, actions, "cpu", **arguments)

    def __iter__(self):
        return iter((self.ours, self.theirs))

    def add(self, *step):
        self.theirs.add(*deepcopy(step))
        self.ours.add(*step)

    def reset(self):
        for buffer in self:
            buffer.reset()

    def reload(self):
        self.ours = pickle.loads(pickle.dumps(self.ours))

    def finish_rollout(self):
        last_values, dones = (
            torch.randn(self.ours.n_envs, 1),
            np.random.rand(self.ours.n_envs) < 0.5,
        )
        for buffer in self:
            buffer.compute_returns_and_advantage(last_values, dones)

    def check(self, batch_size=7):
        """Asserts that they hold the same and, if there is enough to draw from, draw the same."""
        assert_same_contents(*self)
        seed = np.random.randint(1 << 30)
        if self.is_rollout and self.theirs.full:
            assert_same_draws(*self, epoch(batch_size), seed)
            assert_same_contents(*self)  # now flattened
        elif not self.is_rollout and self.theirs.size():
            assert_same_draws(*self, lambda buffer: buffer.sample(batch_size), seed)
