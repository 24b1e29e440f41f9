"""RecurrentPPO has no argument for its buffer's class, so this subclass gives it one."""

from collections.abc import Mapping
from typing import Any

import sb3_contrib
from gymnasium import spaces
from sb3_contrib.common.recurrent import buffers

from torchxb.sb3.contrib._recurrent import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer

_ACCEPTED = (buffers.RecurrentRolloutBuffer, buffers.RecurrentDictRolloutBuffer)


class RecurrentPPO(sb3_contrib.RecurrentPPO):
    """sb3-contrib's `RecurrentPPO` on torchxb's rollout buffer, after `load()` too.

    :param args: Positional arguments of sb3-contrib's class: the policy, the environment and so on
    :param rollout_buffer_class: By default, the recurrent buffer that suits the observations
    :param rollout_buffer_kwargs: Its options, such as `{"codec": "zstd/3"}`
    :param kwargs: Keyword arguments of sb3-contrib's class, such as `n_steps`
    :raises TypeError: If `rollout_buffer_class` keeps no LSTM states

    >>> from torchxb.sb3.contrib import RecurrentPPO
    >>> model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_steps=32, batch_size=32)
    >>> model.rollout_buffer.stats().capacity
    32
    """

    __module__ = "torchxb.sb3.contrib"

    def __init__(
        self,
        *args: Any,
        rollout_buffer_class: type[Any] | None = None,
        rollout_buffer_kwargs: Mapping[str, Any] | None = None,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs, _init_setup_model=False)  # type: ignore[misc]
        self.rollout_buffer_class = rollout_buffer_class
        self.rollout_buffer_kwargs = dict(rollout_buffer_kwargs or {})
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        # The default is not recorded, so that sb3-contrib alone can load the saved model.
        is_dict = isinstance(self.observation_space, spaces.Dict)
        default = RecurrentDictRolloutBuffer if is_dict else RecurrentRolloutBuffer
        buffer_class: type[Any] = self.rollout_buffer_class or default
        if not issubclass(buffer_class, _ACCEPTED):
            raise TypeError(
                f"{buffer_class.__name__} keeps no LSTM states: leave out rollout_buffer_class, "
                f"or use torchxb.sb3.contrib.{default.__name__}"
            )
        # The parent always builds its own buffer. With no steps, that allocates nothing.
        n_steps, self.n_steps = self.n_steps, 0
        try:
            super()._setup_model()
        finally:
            self.n_steps = n_steps
        empty: Any = self.rollout_buffer
        _, layers, n_envs, hidden_size = empty.hidden_state_shape
        self.rollout_buffer = buffer_class(
            n_steps,
            self.observation_space,
            self.action_space,
            (n_steps, layers, n_envs, hidden_size),
            self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )
