"""The examples with training loops of their own run, and learn."""

import subprocess
import sys
from statistics import mean

import pytest

import offline_td3_bc
import prioritized_dqn
import pusht_chunks
import tensor_dqn

pytestmark = pytest.mark.slow

_RANDOM_CARTPOLE_SCORE = 22


def best_stretch(scores, episodes=10):
    """DQN on CartPole rises and falls, so its last score says little."""
    return max(mean(scores[at : at + episodes]) for at in range(len(scores) - episodes))


def test_plain_dqn_learns_cartpole():
    assert (
        best_stretch(tensor_dqn.train("CartPole-v1", 15_000, "cpu", 0)) > 4 * _RANDOM_CARTPOLE_SCORE
    )


def test_plain_dqn_plays_atari(monkeypatch, capsys):
    monkeypatch.setattr(tensor_dqn, "ATARI", tensor_dqn.ATARI._replace(learning_starts=180))
    tensor_dqn.train("ALE/Pong-v5", 200, "cpu", 0)
    assert "obs: rle" in capsys.readouterr().out


def test_prioritised_dqn_learns_cartpole():
    assert best_stretch(prioritized_dqn.train(8_000)) > 4 * _RANDOM_CARTPOLE_SCORE


def test_td3_bc_does_better_than_its_dataset():
    dataset_score, agent_score = offline_td3_bc.train(None, "Pendulum-v1", 3_000, "cpu", 0)
    assert agent_score > dataset_score


def test_the_script_solves_pusht_and_its_clone_learns_the_chunks():
    pytest.importorskip("gym_pusht")
    scripted, _, errors = pusht_chunks.train(3, 150, 1, "cpu")
    assert scripted > 0.9
    assert mean(errors[-10:]) < 0.7 * mean(errors[:10])


def test_atari_actors_feed_one_learner():
    script = offline_td3_bc.__file__.replace("offline_td3_bc", "ray_atari")
    arguments = "--actors", "2", "--updates", "50"
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "update 50: loss" in done.stdout
    assert "of 1,000,000 items" in done.stdout
