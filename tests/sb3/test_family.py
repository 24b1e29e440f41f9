"""What every public SB3 class of torchxb promises, whatever its kind."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable import buffers as maskable
from sb3_contrib.common.recurrent import buffers as recurrent
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import buffers as stock

from goals import goal_env
from oracle import assert_same_bits, assert_same_draws, contents
from torchxb import FormatError, compat, sb3
from torchxb.sb3 import contrib
from toys import image_space, transitions

MODULES = {
    getattr(module, name): module
    for module in (sb3, contrib, compat)
    for name in module.__all__
    if name.endswith("Buffer")
}
REPLAY = [cls for cls in MODULES if issubclass(cls, stock.ReplayBuffer)]
ROWS, N_ENVS = 8, 2

each_class = pytest.mark.parametrize("cls", MODULES)


def make(cls, space, rows=ROWS, **options):
    """With other values than the defaults, so that losing one shows."""
    name = cls.__name__
    if "Her" in name:
        options = {"env": None, "n_sampled_goal": 1, "goal_selection_strategy": "episode"} | options
    elif "Compressed" in name:
        options = {"normalize_images": True} | options
    elif "Replay" in name:
        options = {"n_steps": np.int64(2), "gamma": 0.5} | options
    elif "Recurrent" in name:
        options = {"hidden_state_shape": (rows, 3, N_ENVS, 4)} | options
    size = rows * N_ENVS if cls in REPLAY else rows
    return cls(size, space, spaces.Discrete(3), device="cpu", n_envs=N_ENVS, **options)


def play(buffer, steps):
    for obs, next_obs, action, reward, done, infos in transitions(goal_env("pictures"), steps):
        if isinstance(buffer, stock.ReplayBuffer):
            buffer.add(obs, next_obs, action, reward, done, infos)
            continue
        more = {}
        if isinstance(buffer, contrib.MaskableRolloutBuffer):
            more["action_masks"] = np.random.rand(N_ENVS, 3) < 0.5
        if isinstance(buffer, contrib.RecurrentRolloutBuffer):
            more["lstm_states"] = RNNStates(*torch.randn(2, 2, 3, N_ENVS, 4))
        buffer.add(obs, action, reward, done, *torch.randn(2, N_ENVS), **more)
    return buffer


def played(cls, **options):
    buffer = make(cls, goal_env("pictures").observation_space, **options)
    return play(buffer, 11 if cls in REPLAY else ROWS)


def draw(buffer):
    if isinstance(buffer, sb3.HerReplayBuffer) and buffer.env is None:
        buffer.set_env(goal_env("pictures"))
    return buffer.sample(16) if type(buffer) in REPLAY else list(buffer.get(5))


@each_class
def test_it_is_a_subclass_of_the_class_of_its_name(cls):
    name = cls.__name__.removeprefix("Compressed").removeprefix("Prioritized")
    home = next(m for m in (stock, stable_baselines3, maskable, recurrent) if hasattr(m, name))
    assert issubclass(cls, getattr(home, name))
    assert cls.__module__ == MODULES[cls].__name__


@each_class
def test_the_common_options_change_no_sample(cls):
    options = {"backend": "numpy", "storage": "host", "pin_memory": False, "max_bytes": 1 << 30}
    buffers = []
    for chosen in options | {"codec": {"observation": "gzip/1"}}, {}:
        np.random.seed(0)
        torch.manual_seed(0)
        buffers.append(played(cls, **chosen))
    assert_same_draws(*buffers, draw)
    field = buffers[0].stats().fields["observation"]
    assert (field.codec, field.backend) == ("gzip/1", "numpy")
    with pytest.raises(MemoryError):
        played(cls, max_bytes=100)
    with pytest.raises(TypeError, match="unexpected keyword argument 'codex'"):
        played(cls, codex="rle")


@each_class
def test_no_parent_allocates_observations(cls):
    keys = "observation", "achieved_goal", "desired_goal"
    space = spaces.Dict(dict.fromkeys(keys, image_space(4, 84, 84)))
    tracemalloc.start()
    try:
        buffer = make(cls, space, rows=10_000)
        buffer.reset()
        assert tracemalloc.get_traced_memory()[1] < buffer.observations["observation"].nbytes / 20
    finally:
        tracemalloc.stop()


@each_class
@pytest.mark.parametrize("was_read", [False, True])
def test_pickles_and_copies_give_the_same_samples_and_name_nothing_private(cls, was_read):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    names, buffer = set(), played(cls)
    if was_read:
        draw(buffer)
    for twin in copy.deepcopy(buffer), Recorder(io.BytesIO(pickle.dumps(buffer))).load():
        assert_same_draws(twin, buffer, draw)
    assert {name for name in names if "torchxb" in name} == {f"{cls.__module__}.{cls.__name__}"}
    assert not [name for name in buffer.__getstate__()["attributes"] if name.startswith("_")]


@pytest.mark.parametrize("cls", REPLAY)
def test_a_file_loads_and_goes_on(cls, tmp_path):
    buffer = played(cls)
    buffer.save(tmp_path / "buffer")
    loaded = cls.load(tmp_path / "buffer")
    assert type(loaded) is cls
    for steps in [], list(transitions(goal_env("pictures"), 14))[11:]:
        for step in steps:
            loaded.add(*step)
            buffer.add(*step)
        assert_same_bits(contents(loaded), contents(buffer))
        assert_same_draws(loaded, buffer, draw)


def test_compat_and_plain_buffers_load_each_others_files(tmp_path):
    classes = sb3.ReplayBuffer, compat.CompressedReplayBuffer
    for saver, loader in classes, classes[::-1]:
        buffer = played(saver)
        buffer.save(tmp_path / "buffer")
        assert_same_bits(contents(loader.load(tmp_path / "buffer")), contents(buffer))


def test_her_refuses_to_leave_infos_out_of_a_file(tmp_path):
    with pytest.raises(ValueError, match=r"copy_info_dict.*save_replay_buffer"):
        played(sb3.HerReplayBuffer, copy_info_dict=True).save(tmp_path / "buffer")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value"),
    [("ep_start", -1), ("ep_length", ROWS), ("_current_ep_start", ROWS)],
)
def test_impossible_episodes_are_refused_at_load(name, value, tmp_path):
    buffer = played(sb3.HerReplayBuffer)
    getattr(buffer, name)[:] = value
    buffer.save(tmp_path / "buffer")
    with pytest.raises(FormatError, match="lies outside"):
        sb3.HerReplayBuffer.load(tmp_path / "buffer")
    with pytest.raises(FormatError, match="lies outside"):
        pickle.loads(pickle.dumps(buffer))
