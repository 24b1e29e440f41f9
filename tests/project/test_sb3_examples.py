"""The two training examples run, on the real emulator."""

import re
import runpy
import sys

import pytest

import dqn_atari

pytestmark = pytest.mark.slow


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *arguments])
        runpy.run_module(name, run_name="__main__")


def test_the_demo_shows_progress_and_then_memory_beside_sb3s(capsys):
    run_script("dqn_atari", "--seconds", "1")
    output = capsys.readouterr()
    assert "100%" in output.err
    assert re.search(r"projected +1,000,000 +[\d,.]+ MB +56,468.0 MB", output.out)


def test_the_demo_trains(capsys):
    dqn_atari.report(dqn_atari.train(seconds=3, learning_starts=0))
    assert re.search(r"^[1-9][\d,]* gradient steps", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.filterwarnings("ignore:rich is experimental")  # SB3's progress bar
def test_ppo_on_pong(capsys):
    run_script("ppo_atari", "--steps", "1")
    assert "1,024 of 1,024 items" in capsys.readouterr().out
