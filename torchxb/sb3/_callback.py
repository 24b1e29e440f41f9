"""Logs a buffer's size during training."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from torchxb.sb3._base import CompressedBuffer


class BufferStatsCallback(BaseCallback):
    """Adds the size of the model's torchxb buffer to each table that SB3 logs.

    The keys are `buffer/items`, `held_mb`, `raw_mb`, `projected_mb` and `ratio`. It takes the
    arguments of SB3's `BaseCallback`. `learn` raises `TypeError` if the buffer is not torchxb's.

    >>> from stable_baselines3 import DQN
    >>> from torchxb.sb3 import BufferStatsCallback, ReplayBuffer
    >>> model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, device="cpu")
    >>> model = model.learn(100, callback=BufferStatsCallback(), log_interval=None)
    >>> "buffer/held_mb" in model.logger.name_to_value
    True
    """

    __module__ = "torchxb.sb3"

    def _on_training_start(self) -> None:
        self._buffer()  # This refuses the wrong kind of buffer before any time is spent.

    def _on_step(self) -> bool:
        # Off-policy algorithms write their log as an episode ends, and the others after a rollout.
        if not isinstance(self.model, OnPolicyAlgorithm) and self.locals["dones"].any():
            self._record()
        return True

    def _on_rollout_end(self) -> None:
        if isinstance(self.model, OnPolicyAlgorithm):
            self._record()

    def _buffer(self) -> CompressedBuffer:
        name = "rollout_buffer" if isinstance(self.model, OnPolicyAlgorithm) else "replay_buffer"
        buffer = getattr(self.model, name, None)
        if not isinstance(buffer, CompressedBuffer):
            raise TypeError(
                f"BufferStatsCallback needs a torchxb buffer, but the model's {name} is "
                f"{type(buffer).__module__}.{type(buffer).__name__}: pass one of torchxb.sb3's "
                f"classes as {name}_class"
            )
        return buffer

    def _record(self) -> None:
        stats = self._buffer().stats()
        self.logger.record("buffer/items", stats.items)
        self.logger.record("buffer/held_mb", stats.held_bytes / 1e6)
        self.logger.record("buffer/raw_mb", stats.raw_bytes / 1e6)
        self.logger.record("buffer/projected_mb", stats.projected_bytes / 1e6)
        self.logger.record("buffer/ratio", stats.ratio)
