"""n-step returns: where their settings come from, and their sums."""

import inspect
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium import Env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from torchxb_kernels.interface import Array


def n_step_settings(n_steps: Any, gamma: Any, default: tuple[int, float | None]) -> tuple[int, Any]:
    """A new buffer's `n_steps` and `gamma`: as given, or else its model's, or else the `default`.

    SB3 passes neither to a custom class. A buffer that did without them would quietly change the
    algorithm that it was swapped into.
    """
    model = _building_model()
    if n_steps is None:
        n_steps = model.n_steps if getattr(model, "n_steps", 1) > 1 else default[0]
    if isinstance(n_steps, bool) or not isinstance(n_steps, Integral) or int(n_steps) < 1:
        raise ValueError(f"n_steps is a whole number from 1 up, not {n_steps!r}")
    if gamma is None and (n_steps != 1 or default[1] is not None):
        gamma = getattr(model, "gamma", default[1])
    if gamma is None and n_steps != 1:
        raise ValueError(f"n_steps={n_steps} needs gamma, the algorithm's discount factor")
    if gamma is not None and not (isinstance(gamma, Real) and 0 <= float(gamma) <= 1):
        raise ValueError(f"gamma is a number from 0 to 1, not {gamma!r}")
    return int(n_steps), gamma


def _building_model() -> Any:
    """The algorithm that is calling a buffer's constructor, or None.

    A buffer that a callback or an environment builds is not the model's. Nor is one that is being
    loaded or copied, which `_files.py` builds.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "torchxb.sb3._files":
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        caller = frame.f_locals.get("self") if is_method else None
        if isinstance(caller, (OffPolicyAlgorithm, BaseCallback, Env)):
            return caller if isinstance(caller, OffPolicyAlgorithm) else None
        frame = frame.f_back
    return None


def n_step_returns(rewards: Array, stops: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Sums each row of `rewards` up to and including its first stop. Overwrites `stops`.

    Returns the position of each row's last step that counts, the sums and the discounts.
    The operations and their dtypes are SB3's, so that the bits are too.
    """
    steps = np.arange(rewards.shape[1])
    stops[:, -1] = True
    last = stops.argmax(axis=1)[:, None]
    discounted = rewards * gamma ** steps.astype(np.float32) * (steps <= last)
    discounts = gamma ** (last + 1).astype(np.float32)
    return last[:, 0], discounted.sum(axis=1, keepdims=True), discounts
