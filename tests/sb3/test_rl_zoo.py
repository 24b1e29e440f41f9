"""RL Zoo trains from the configs in examples/rl_zoo, and ends in the weights of its own."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from oracle import assert_same_bits
from torchxb.sb3 import ReplayBuffer, RolloutBuffer

CONFIGS = Path(__file__).resolve().parents[2] / "examples" / "rl_zoo"
GAME = "PongNoFrameskip-v4"
SMALL_NETWORK = "policy_kwargs:dict(features_extractor_kwargs=dict(features_dim=16))"

pytestmark = pytest.mark.slow


def zoo(command, algorithm, folder, *arguments):
    """In another process, because importing RL Zoo patches gymnasium."""
    common = ["--algo", algorithm, "--env", GAME, "-f", folder, "--device", "cpu", "--seed", "1"]
    result = subprocess.run(
        [sys.executable, "-m", f"rl_zoo3.{command}", *common, "--num-threads", "1", *arguments],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def train(algorithm, folder, settings, *arguments):
    short = ["-n", "128", "--eval-freq", "-1", "--hyperparams", SMALL_NETWORK, *settings]
    zoo("train", algorithm, folder, *arguments, *short)
    run = folder / algorithm / f"{GAME}_1"
    data, parameters, _ = load_from_zip_file(run / f"{GAME}.zip", device="cpu")
    assert data["_n_updates"] > 0
    return run, data, parameters["policy"]


def test_dqn_from_yaml(tmp_path):
    settings = ["learning_starts:64"]
    config = ["--conf-file", CONFIGS / "dqn.yml", "--save-replay-buffer"]
    run, data, ours = train("dqn", tmp_path / "ours", settings, *config)
    assert data["replay_buffer_class"] is ReplayBuffer
    stats = pickle.loads((run / "replay_buffer.pkl").read_bytes()).stats()
    assert (stats.items, stats.capacity) == (128, 1_000_000)
    assert_same_bits(ours, train("dqn", tmp_path / "theirs", [*settings, "buffer_size:200"])[2])
    zoo("enjoy", "dqn", tmp_path / "ours", "--no-render", "-n", "5")


def test_ppo_from_python(tmp_path):
    settings = ["n_envs:2", "n_steps:32", "batch_size:32"]
    _, data, ours = train("ppo", tmp_path / "ours", settings, "--conf-file", CONFIGS / "ppo.py")
    assert data["rollout_buffer_class"] is RolloutBuffer
    assert_same_bits(ours, train("ppo", tmp_path / "theirs", settings)[2])
    zoo("enjoy", "ppo", tmp_path / "ours", "--no-render", "-n", "5")
