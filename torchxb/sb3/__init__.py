"""Stable-Baselines3 on compressed buffers: `compressed(Algorithm)`, and the drop-in classes."""

from torchxb.sb3._algorithm import compressed
from torchxb.sb3._callback import BufferStatsCallback
from torchxb.sb3._her import HerReplayBuffer
from torchxb.sb3._prioritized import PrioritizedReplayBuffer
from torchxb.sb3._replay import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from torchxb.sb3._rollout import DictRolloutBuffer, RolloutBuffer

__all__ = [
    "BufferStatsCallback",
    "DictReplayBuffer",
    "DictRolloutBuffer",
    "HerReplayBuffer",
    "NStepReplayBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "RolloutBuffer",
    "compressed",
]
