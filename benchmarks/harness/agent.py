"""Frames from a partly trained agent, which goes where a random one never gets.

It is PPO with a small network on the console's 128 bytes of RAM, because that learns several times
as much as a CNN in a few minutes of one core. Its frames are then recorded like any other's.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, NoopResetEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from harness.workload import GAME_STEPS, N_ENVS, RECORDINGS, atari_env, random_actions, record

GAME = "MsPacman"
TRAINING_STEPS = 250_000


def _bits(ram: np.ndarray) -> np.ndarray:
    return np.unpackbits(ram, axis=-1).astype(np.float32)


def _ram_env() -> gymnasium.Env:
    env = gymnasium.make(f"{GAME}NoFrameskip-v4", obs_type="ram", frameskip=4)
    env = ClipRewardEnv(EpisodicLifeEnv(NoopResetEnv(env)))
    return TransformObservation(env, _bits, gymnasium.spaces.Box(0, 1, (1024,), np.float32))


def _train() -> PPO:
    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4, "ent_coef": 0.01}
    model = PPO("MlpPolicy", DummyVecEnv([_ram_env] * 8), device="cpu", seed=0, **settings)
    return model.learn(TRAINING_STEPS)


def _scores(env: VecEnv) -> dict[str, float]:
    """Of the whole games that `env` has finished, in the game's own points."""
    games = [score for scores in env.env_method("get_episode_rewards") for score in scores]
    return {"mean_score": mean(games), "games": len(games)}


def _random_scores() -> dict[str, float]:
    env = atari_env(GAME, N_ENVS)
    policy = random_actions(env)
    env.reset()
    for _ in range(GAME_STEPS // 2):
        env.step(policy())
    return _scores(env)


def trained_recording() -> tuple[Path, dict[str, Any]]:
    """The recording, and how the agent and the random policy score. Trains if it is not there."""
    path = RECORDINGS / f"{GAME}-ppo{TRAINING_STEPS}-{N_ENVS}x{GAME_STEPS}.npz"
    notes = path.with_suffix(".json")
    if not (path.exists() and notes.exists()):
        env = atari_env(GAME, N_ENVS)
        model = _train()

        def policy() -> np.ndarray:
            ram = np.stack([each.unwrapped.ale.getRAM() for each in env.envs])
            return model.predict(_bits(ram))[0]

        record(env, policy, GAME_STEPS, path)
        scores = {"trained": _scores(env), "random": _random_scores()}
        notes.write_text(json.dumps({"training_steps": model.num_timesteps, **scores}))
    return path, json.loads(notes.read_text())
