"""Stable-Baselines3's DQN with prioritised replay and 3-step returns, on CartPole.

    python examples/sb3_prioritized_dqn.py [--steps 50000]

`train` is DQN's own, but for the three lines that are marked.
"""

import argparse

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.evaluation import evaluate_policy
from torch.nn.functional import smooth_l1_loss

from torchxb.sb3 import PrioritizedReplayBuffer, compressed


class PrioritizedDQN(DQN):
    replay_buffer: PrioritizedReplayBuffer

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        self.replay_buffer.beta = 1 - 0.6 * max(self._current_progress_remaining, 0)  # new
        for _ in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, self._vec_normalize_env)
            discounts = self.gamma if batch.discounts is None else batch.discounts
            with torch.no_grad():
                best = self.q_net_target(batch.next_observations).amax(1, keepdim=True)
                targets = batch.rewards + (1 - batch.dones) * discounts * best
            values = self.q_net(batch.observations).gather(1, batch.actions.long())
            loss = (batch.weights * smooth_l1_loss(values, targets, reduction="none")).mean()  # new
            self.replay_buffer.update_priorities(batch.ids, (values - targets).abs() + 1e-6)  # new

            self.policy.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()
        self._n_updates += gradient_steps


def train(steps: int) -> PrioritizedDQN:
    model = compressed(PrioritizedDQN)(
        "MlpPolicy",
        "CartPole-v1",
        replay_buffer_class=PrioritizedReplayBuffer,
        n_steps=3,
        learning_rate=1e-3,
        batch_size=64,
        target_update_interval=250,
        seed=0,
    )
    return model.learn(steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50_000, help="how long to train")
    model = train(parser.parse_args().steps)
    print(f"Mean return: {evaluate_policy(model, model.get_env())[0]:.0f}")
