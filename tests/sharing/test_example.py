"""The example of actors in local processes runs."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_atari_actors_feed_one_prioritised_learner():
    script = Path(__file__).resolve().parents[2] / "examples" / "processes_atari.py"
    command = sys.executable, script, "--actors", "2", "--updates", "50"
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "update 50: loss" in done.stdout
    assert "of 1,000,000 items" in done.stdout
