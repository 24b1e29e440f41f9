"""The native short cuts for random indices and for GAE give NumPy's bits."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

from oracle import assert_same_bits
from torchxb.sb3 import RolloutBuffer
from torchxb_kernels import native, reference


@pytest.mark.parametrize("kernels", [native, reference])
@pytest.mark.parametrize("generator", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("bound", [1, 2, 3, 4, 5, 1000, 2**16 + 1, 2**31, 2**32 - 1, 2**32, 2**40])
def test_draws_are_those_of_randint(kernels, generator, bound):
    bits, stock = generator(1), np.random.RandomState(generator(1))
    for count in (0, 1, 33, 1000):
        assert_same_bits(kernels.draw(bits, bound, count), stock.randint(0, bound, count, np.int64))
    assert np.random.RandomState(bits).rand() == stock.rand()


def both_estimates(steps, n_envs, gamma, gae_lambda, dtype=torch.float32):
    rng = np.random.default_rng(steps)
    rewards, values = (rng.normal(0, 100, (steps, n_envs)).astype(np.float32) for _ in range(2))
    starts = rng.random((steps + 1, n_envs)) < 0.1
    last_values = torch.randn(n_envs, 1, dtype=dtype)
    results = []
    for cls in (RolloutBuffer, buffers.RolloutBuffer):
        buffer = cls(
            steps, spaces.Box(0, 1, (2,)), spaces.Discrete(2), "cpu", gae_lambda, gamma, n_envs
        )
        buffer.rewards[:], buffer.values[:], buffer.episode_starts[:] = rewards, values, starts[:-1]
        buffer.compute_returns_and_advantage(last_values, starts[-1])
        results.append([buffer.advantages, buffer.returns])
    return results


@pytest.mark.parametrize("n_envs", [1, 3, 4, 8, 15])
@pytest.mark.parametrize("steps", [1, 2, 200])
@pytest.mark.parametrize(("gamma", "gae_lambda"), [(0.99, 0.95), (1, 1), (0.9999, 0), (0.7, 0.3)])
def test_gae_has_the_bits_of_sb3s(steps, n_envs, gamma, gae_lambda):
    assert_same_bits(*both_estimates(steps, n_envs, gamma, gae_lambda))


@pytest.mark.parametrize(
    "arguments",
    [
        (np.float64(0.99), 0.95),
        (0.99, np.float64(0.95)),
        (np.float32(0.99), 0.95),
        (0.99, 0.95, torch.float64),
    ],
)
def test_gae_follows_sb3_where_numpy_promotes(arguments):
    assert_same_bits(*both_estimates(200, 4, *arguments))


def test_gae_takes_the_native_path(monkeypatch):
    monkeypatch.delattr(buffers.RolloutBuffer, "compute_returns_and_advantage")
    buffer = RolloutBuffer(2, spaces.Box(0, 1, (2,)), spaces.Discrete(2), "cpu", gamma=0.5)
    buffer.compute_returns_and_advantage(torch.tensor([[8.0]]), np.array([False]))
    assert buffer.returns.tolist() == [[2.0], [4.0]]


@pytest.mark.parametrize(("value", "fits"), [(1e300, False), (-1e39, False), (np.inf, True)])
def test_the_native_write_declines_a_double_that_overflows_a_float(value, fits):
    column = np.zeros((3, 2), np.float32)
    assert native.put([column], [np.array([1.0, value])], 1, 0, ()) is fits
    assert column[1].tolist() == ([1, value] if fits else [0, 0])
