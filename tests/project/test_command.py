"""The `torchxb` command, as a user runs it."""

import json
import os
import re
import subprocess
import sys
import zipfile
from itertools import pairwise

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from matplotlib.image import imread

import torchxb
from saved import members_of, rebuild
from torchxb._cli import comparison, main, pictures, recording, timing
from torchxb._io import archive
from torchxb.sb3 import ReplayBuffer
from toys import SpriteEnv, image_space, sprite_frames, sprite_stacks, toy_env, transitions

SPACES = {
    "Sprites-v0": image_space(40, 40, 1),
    "SpritesAndPlace-v0": spaces.Dict(camera=image_space(20, 20, 3), room=spaces.Discrete(4)),
}
needs_atari = pytest.mark.skipif(
    gymnasium.__version__.startswith("0."),
    reason="ale-py registers its games from Gymnasium 1.0 on",
)
QUICK = "--transitions 200 --batch-size 8 --backend native"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs a command line in a temporary folder. Gives what it printed, or its one-line error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "_SECONDS_A_FIGURE", 0.002)
    monkeypatch.setattr(comparison, "keep_freed_memory", lambda: None)  # it would outlast the test
    for name, space in SPACES.items():
        spec = gymnasium.envs.registration.EnvSpec(
            name, SpriteEnv, kwargs={"observation_space": space}, disable_env_checker=True
        )
        monkeypatch.setitem(gymnasium.registry, name, spec)

    def run(line, fails=False):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (bool(status), len(err.splitlines())) == (fails, int(fails)), err
        return err if fails else out

    return run


def benchmarked(command, tmp_path, line):
    out = command(f"bench {line} --json out.json")
    return json.loads((tmp_path / "out.json").read_text()), out


def test_bench_compares_each_codec_and_back_end(command, tmp_path):
    line = "Sprites-v0 --transitions 200 --stack 4 --batch-size 2 --plot out.png"
    report, out = benchmarked(command, tmp_path, line)
    rows = {(row["codec"], row["backend"]): row for row in report["results"]}
    assert list(rows)[:8] == [("", "")] + [
        (codec, "native") for codec in ("auto", "none", "rle", "pixel", "lz4", "zstd", "gzip")
    ]
    assert {("auto", "numpy"), ("auto", "torch")} <= set(rows)
    sizes = {codec: row["bytes_per_transition"] for (codec, _), row in rows.items()}
    assert sizes[""] == 2 * 4 * 40 * 40 + 8 + 3 * 4
    assert sizes["rle"] < 40 * 40 < sizes["none"] < sizes[""] / 4
    assert all(0 < row["add_seconds"] < 1 for row in rows.values())
    assert all(list(row["sample_seconds"]) == ["2"] for row in rows.values())
    assert report["transitions"] == 200
    assert report["machine"]["torch"] == torch.__version__
    assert re.search(r"SB3 +12,820 B +12\.8 GB", out)
    assert imread(tmp_path / "out.png").std() > 0.1


@needs_atari
@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_bench_gives_atari_the_standard_wrappers(command, tmp_path, env_id):
    report, _ = benchmarked(command, tmp_path, f"{env_id} {QUICK} --envs 1 --codec auto")
    assert report["observation_space"] == "Box(0, 255, (4, 84, 84), uint8)"
    sb3, ours = (row["bytes_per_transition"] for row in report["results"])
    assert ours < sb3 / 50


@pytest.mark.parametrize(
    ("env_id", "codecs"),
    [
        ("SpritesAndPlace-v0", ["", "lz4", "zstd/5"]),
        ("Pendulum-v1", ["", "plain"]),
        ("FrozenLake-v1", ["", "plain"]),
    ],
)
def test_bench_takes_other_spaces_and_shows_no_row_twice(command, tmp_path, env_id, codecs):
    report, _ = benchmarked(command, tmp_path, f"{env_id} {QUICK} --codec lz4 zstd/5")
    assert [row["codec"] for row in report["results"]] == codecs


@pytest.mark.usefixtures("command")
def test_a_recording_has_the_true_end_of_each_episode():
    steps = recording.record("Sprites-v0", 2, 2, 100).steps
    assert sum(step[4].sum() for step in steps) > 3
    for (obs, next_obs, _, _, done, _), following in pairwise(steps):
        np.testing.assert_array_equal(next_obs[:, 0], obs[:, 1])
        is_continued = (next_obs == following[0]).all(axis=(1, 2, 3))
        np.testing.assert_array_equal(is_continued, ~done)


def test_bench_cuts_a_slow_recording_short_unless_told_its_length(command, monkeypatch):
    monkeypatch.setattr(recording, "_SECONDS", -1)
    assert ": 4 transitions" in command("bench CartPole-v1 --codec auto --backend native")
    assert ": 200 transitions" in command(f"bench CartPole-v1 --codec auto {QUICK}")


def test_bench_reports_no_figures_for_a_wrong_buffer(command, monkeypatch):
    add = ReplayBuffer.add
    monkeypatch.setattr(ReplayBuffer, "add", lambda self, obs, _, *rest: add(self, obs, obs, *rest))
    assert "other values than SB3's" in command(f"bench Sprites-v0 {QUICK}", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: subcommand"),
        ("bench CartPol-v1", "unknown environment 'CartPol-v1'.*Did you mean: `CartPole`"),
        ("bench ALE/Pang-v5", "unknown environment"),
        ("bench no_such_module:Env-v0", "No module named 'no_such_module'"),
        ("bench ???", "cannot play '\\?\\?\\?'"),
        ("bench Blackjack-v1", "SB3's buffers cannot hold .*Tuple"),
        ("bench FrozenLake-v1 --stack 2", "cannot play .*only works with"),
        ("bench CartPole-v1 --codec zip", "unknown codec 'zip': use one of"),
        ("bench CartPole-v1 --backend fast", "unknown back end 'fast': use any of native"),
        ("bench CartPole-v1 --backend metal", "metal back end cannot run on cpu"),
        ("bench CartPole-v1 --device cuda:99", "no device 'cuda:99' here: use cpu"),
        ("bench CartPole-v1 --transitions 0", "'0' is not a whole number above 0"),
        ("bench Sprites-v0 --transitions 10000000000000", "is free: ask for fewer"),
        ("bench CartPole-v1 --json nowhere/out.json", "there is no folder 'nowhere'"),
        ("bench CartPole-v1 --json .", "is a folder"),
        ("bench CartPole-v1 --plot out.txt", "end its name in .png"),
        ("inspect missing.txb", "cannot read 'missing.txb': No such file"),
        ("inspect .", "cannot read '.'"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(command, line, message):
    assert re.search(message, command(line, fails=True))


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("ale_py", "bench ALE/NotLoadedYet-v5", "atari"),
        pytest.param("cv2", "bench PongNoFrameskip-v4", "atari", marks=needs_atari),
        ("matplotlib.figure", "bench CartPole-v1 --plot out.png", "plot"),
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'torchxb[{extra}]'" in command(line, fails=True)


def test_info_runs_as_a_module_and_gives_each_back_ends_state():
    out = subprocess.check_output([sys.executable, "-m", "torchxb", "info"], text=True)
    assert re.search(rf"^torchxb +{torchxb.__version__}$", out, re.MULTILINE)
    on_cpu = out.split("Back ends on ")[1]
    for name in ("native", "numpy", "torch"):
        assert re.search(f"{name} +self-check passed", on_cpu)
    assert re.search("metal +unavailable: .*mps", on_cpu)


def test_info_reports_a_back_end_that_is_missing_or_wrong(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchxb_kernels.native", None)
    monkeypatch.setattr(torchxb.TensorBuffer, "__getitem__", lambda *_: torch.zeros(12, 40, 40))
    out = command("info")
    assert re.search("native +unavailable: .*C extension is missing.*install a C compiler", out)
    assert re.search("numpy +unavailable: its self-check gave wrong values", out)


def save_frames(path):
    buffer = torchxb.TensorBuffer(50)
    buffer.extend({"reward": np.ones(70, np.float32), "obs": sprite_stacks(70, (40, 40))})
    buffer.save(path)
    return buffer


def test_inspect_lists_the_fields_and_draws_from_oldest_to_newest(command, tmp_path, monkeypatch):
    save_frames(tmp_path / "saved")
    shown, newest_frame = [], pictures.newest_frame
    monkeypatch.setattr(pictures, "newest_frame", lambda x: shown.append(x) or newest_frame(x))
    out = command("inspect saved --sheet sheet.png --frames 3")
    assert "a sound TensorBuffer" in out
    assert "50 of 50 items" in out
    assert re.search(r"obs +\(4, 40, 40\) +uint8 +\S+ +320\.0 kB", out)
    assert re.search(r"reward +\(\) +float32 +plain +200 B +200 B", out)
    np.testing.assert_array_equal(shown, sprite_stacks(70, (40, 40))[[20, 44, 69]])
    assert imread(tmp_path / "sheet.png").std() > 0.1


def test_inspect_shows_each_camera_of_an_episode(command, tmp_path, monkeypatch):
    front, wrist = sprite_frames(31, (24, 32, 3)), sprite_frames(31, (20, 20))
    buffer = torchxb.TensorBuffer(25)
    buffer.metadata["robot"] = "Panda"
    for start, task in (0, "lift"), (10, "stack $x$ \x1b[2J"), (20, None):
        now, then = slice(start, start + 10), slice(start + 1, start + 11)
        obs, next_obs = ({"front": front[at], "wrist": wrist[at]} for at in (now, then))
        buffer.extend({"obs": obs, "next_obs": next_obs, "task": [task] * 10})
        buffer.end_episodes()
    buffer.save(tmp_path / "saved")
    shown, newest_frame = [], pictures.newest_frame
    monkeypatch.setattr(pictures, "newest_frame", lambda x: shown.append(x) or newest_frame(x))

    out = command("inspect saved --episode 1 --sheet sheet.png --frames 2")
    assert "Episode 1 of 3: 10 steps, from id 10 to 19" in out
    assert 'metadata: {"robot": "Panda"}' in out
    assert r"task: 'stack $x$ \x1b[2J'" in out
    np.testing.assert_array_equal(shown[:2], front[[10, 19]])
    np.testing.assert_array_equal(shown[2:], wrist[[10, 19]])
    assert imread(tmp_path / "sheet.png").std() > 0.1
    assert "--sheet PATH to draw obs/front, obs/wrist" in command("inspect saved --episode -1")
    assert "no episode 3: there are 3" in command("inspect saved --episode 3", fails=True)


def test_inspect_says_why_a_file_has_no_episodes(command, tmp_path):
    save_frames(tmp_path / "saved")
    assert "end_episodes" in command("inspect saved --episode 0", fails=True)
    ReplayBuffer(4, spaces.Discrete(2), spaces.Discrete(2)).save(tmp_path / "saved")
    assert "needs a TensorBuffer" in command("inspect saved --episode 0", fails=True)


def test_inspect_reads_a_replay_buffer(command, tmp_path):
    env = toy_env("dict")
    buffer = ReplayBuffer(40, env.observation_space, env.action_space, "cpu", env.num_envs)
    buffer.save(tmp_path / "empty")
    for transition in transitions(env, 5):
        buffer.add(*transition)
    buffer.save(tmp_path / "saved")
    assert "10 of 40 items" in command("inspect saved --sheet sheet.svg")
    assert "<image" in (tmp_path / "sheet.svg").read_text()
    assert "camera" in command("inspect saved --sheet out.png --field rewards", fails=True)
    assert "no images" in command("inspect empty --sheet out.png", fails=True)


@pytest.mark.parametrize("damage", ["cut", "changed", "pickle"])
def test_inspect_refuses_a_damaged_file(command, tmp_path, damage):
    path = tmp_path / "saved"
    save_frames(path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= damage == "changed"
    path.write_bytes({"cut": data[:-40], "changed": data, "pickle": b"\x80\x04N."}[damage])
    assert command("inspect saved", fails=True).startswith("torchxb inspect: the file")


ESCAPES = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.mark.parametrize("place", ["kind", "member", "field", "schema", "file name"])
def test_inspect_shows_control_codes_as_text(command, tmp_path, place):
    name = f"saved{ESCAPES}" if place == "file name" and os.name == "posix" else "saved"
    path = tmp_path / name
    buffer = torchxb.TensorBuffer(4)
    buffer.add({ESCAPES: 1.0})
    buffer.save(path)
    state = archive.read(path)
    if place == "member":
        rebuild(path, {ESCAPES: b"", **members_of(path)}, zipfile.ZIP_DEFLATED)
    elif place in ("kind", "schema"):
        state["options"] |= {ESCAPES: 1} if place == "schema" else {}
        archive.write(path, state | {place: ESCAPES})
    text = command(f"inspect {name}", fails=place in ("kind", "member", "schema"))
    assert r"\x1b]0;title\x07" in text
    assert text.replace("\n", "").isprintable()


def test_the_command_expands_a_tilde(command, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    save_frames("~/saved")
    assert "50 of 50 items" in command("inspect ~/saved --sheet=~/sheet.svg")
    assert sorted(os.listdir(tmp_path / "home")) == ["saved", "sheet.svg"]


def test_bench_finds_a_module_in_the_current_folder(command, tmp_path, monkeypatch):
    """As in the installed script, the current folder is not on the path."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setitem(gymnasium.registry, "Cam-v0", None)
    (tmp_path / "my_camera.py").write_text(
        "import gymnasium\ngymnasium.registry['Cam-v0'] = gymnasium.spec('Sprites-v0')\n"
    )
    assert "my_camera:Cam-v0: 200 transitions" in command(f"bench my_camera:Cam-v0 {QUICK}")


GREY, COLOUR = sprite_frames(4, (12, 16)), sprite_frames(2, (12, 16, 3))


@pytest.mark.parametrize(
    ("item", "frame"),
    [
        (GREY[0], GREY[0]),
        (GREY, GREY[-1]),
        (np.moveaxis(GREY, 0, -1), GREY[-1]),
        (COLOUR, COLOUR[-1]),
        (np.concatenate(COLOUR, axis=-1).transpose(2, 0, 1), COLOUR[-1]),
        (np.array([[-1, np.nan], [1, np.inf]]), [[0, 127], [255, 127]]),
    ],
)
def test_a_sheet_shows_the_newest_frame_of_any_layout(item, frame):
    np.testing.assert_array_equal(pictures.newest_frame(item), frame)


@pytest.mark.parametrize("line", ["--help", "--version", "bench --help", "check -h", "inspect -h"])
def test_help_answers_without_torch(line):
    command = [sys.executable, "-X", "importtime", "-m", "torchxb", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "numpy"}
    assert "torchxb" in result.stdout
