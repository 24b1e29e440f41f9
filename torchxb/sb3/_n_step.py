"""n-step returns, worked out from the rewards and flags, with no observation decoded."""

from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from torchxb_kernels.interface import Array


class Returns(NamedTuple):
    last: Array  # For each window, the position of the last step that counts.
    rewards: Array
    discounts: Array


def check_n_step(n_steps: object, gamma: object) -> None:
    if isinstance(n_steps, bool) or not isinstance(n_steps, Integral) or int(n_steps) < 1:
        raise ValueError(f"n_steps is a whole number from 1 up, not {n_steps!r}")
    if gamma is None and n_steps != 1:
        raise ValueError(
            "n-step returns need gamma, which SB3 does not pass to a custom buffer: give the "
            f"algorithm's own in replay_buffer_kwargs={{'n_steps': {n_steps}, 'gamma': ...}}"
        )
    if gamma is not None:
        check_gamma(gamma)


def check_gamma(gamma: object) -> None:
    if not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
        raise ValueError(f"gamma is a number from 0 to 1, not {gamma!r}")


def n_step_returns(rewards: Array, stops: Array, gamma: float) -> Returns:
    """Sums each row of `rewards` up to and including its first stop. Overwrites `stops`.

    The operations and their dtypes are SB3's, so that the bits are too.
    """
    steps = np.arange(rewards.shape[1])
    stops[:, -1] = True
    last = stops.argmax(axis=1)[:, None]
    discounted = rewards * gamma ** steps.astype(np.float32) * (steps <= last)
    discounts = gamma ** (last + 1).astype(np.float32)
    return Returns(last[:, 0], discounted.sum(axis=1, keepdims=True), discounts)
