"""A mistake gets an error that names its cause and the fix, and leaves the buffer as it was."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from oracle import assert_same_bits, contents
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_stacks, toy_env, transitions
from twins import ACTIONS, Twins, filled, replay_step, rollout_step

IMAGE = image_space(4, 8, 9)

both_kinds = pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])


@contextmanager
def refused(buffer, error, match):
    before = contents(buffer)
    with pytest.raises(error, match=match):
        yield
    assert_same_bits(contents(buffer), before)


@both_kinds
@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"codec": "snappy"}, ValueError, "unknown codec 'snappy'.*rle.*zstd"),
        ({"codec": ""}, ValueError, "unknown codec ''"),
        ({"codec": "zstd-3"}, ValueError, "after a slash"),
        ({"codec": "zstd/23"}, ValueError, "level of zstd.*to 22"),
        ({"codec": "zstd/"}, ValueError, "whole number"),
        ({"codec": "zstd/1.5"}, ValueError, "whole number"),
        ({"codec": "gzip/-1"}, ValueError, "from 0 to 9"),
        ({"codec": "lz4/" + "9" * 5000}, ValueError, "level of lz4"),
        ({"codec": "rle/1"}, ValueError, "has no levels, so use 'rle'"),
        ({"codec": None}, TypeError, "a string such as"),
        ({"codec": {"observations": 3}}, TypeError, "a string such as"),
        ({"codec": {"pixels": "rle"}}, ValueError, "'pixels'.*fields are 'observations'"),
        ({"backend": "fpga"}, ValueError, "unknown backend 'fpga'.*native"),
        ({"compression": "rle"}, TypeError, "unexpected keyword argument 'compression'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_options(our_class, options, error, match):
    for space in (IMAGE, image_space(3)):  # also where nothing would be compressed
        with pytest.raises(error, match=match):
            our_class(4, space, ACTIONS, **options)


@pytest.mark.parametrize("codec", ["zstd/-131072", "zstd/22", "lz4/-65537", "lz4/12", "gzip/0"])
def test_the_levels_at_the_limits_work(codec):
    stacks = sprite_stacks(3, (20, 20))
    buffer = filled(stacks, codec=codec)
    assert_same_bits(buffer.observations[:, 0], stacks[:-1])
    assert buffer.stats().fields["observations"].codec == codec


@pytest.mark.parametrize("our_class", [DictReplayBuffer, DictRolloutBuffer])
def test_a_dict_class_without_a_dict_fails_as_sb3s_does(our_class):
    with pytest.raises(AssertionError, match="must be used with Dict obs space only"):
        our_class(4, IMAGE, ACTIONS)


@both_kinds
@pytest.mark.parametrize(
    ("space", "error", "match"),
    [
        (spaces.Tuple([IMAGE]), NotImplementedError, "not supported"),
        (spaces.Dict(a=spaces.Dict(b=IMAGE)), NotImplementedError, "nested Dict"),
    ],
)
def test_unsupported_spaces(our_class, space, error, match):
    with pytest.raises(error, match=match):
        our_class(4, space, ACTIONS)


@pytest.mark.parametrize(
    ("our_class", "size", "n_envs", "match"),
    [
        (ReplayBuffer, 4, 0, "n_envs"),
        (RolloutBuffer, 4, 0, "n_envs"),
        (RolloutBuffer, 0, 1, "buffer_size"),
    ],
)
def test_no_rows(our_class, size, n_envs, match):
    with pytest.raises(ValueError, match=f"{match} must be at least 1"):
        our_class(size, IMAGE, ACTIONS, n_envs=n_envs)


def test_sampling_an_empty_buffer():
    buffer = ReplayBuffer(4, IMAGE, ACTIONS)
    with refused(buffer, ValueError, r"empty buffer \(high <= 0\): add\(\)"):
        buffer.sample(1)


def test_sampling_the_one_row_that_optimize_memory_usage_skips():
    buffer = filled(noise(2, *IMAGE.shape), optimize_memory_usage=True)
    with refused(buffer, ValueError, "make it larger"):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("batch_size", "error"),
    [(-1, ValueError), (1.5, TypeError), (1 << 62, (ValueError, MemoryError))],
)
def test_batch_sizes(batch_size, error):
    buffer = filled(noise(3, *IMAGE.shape))
    with refused(buffer, error, None):
        buffer.sample(batch_size)


@pytest.mark.parametrize("indices", [[0, 4], [-5], [1 << 62], [-(1 << 63)], [0.5]], ids=str)
@pytest.mark.parametrize("shape", [IMAGE.shape, (3,)])
def test_an_index_out_of_range(indices, shape, backend):
    buffer = filled(noise(5, *shape), backend=backend)
    with refused(buffer, IndexError, "whole numbers below 4"):
        buffer._get_samples(np.array(indices))


@both_kinds
@pytest.mark.parametrize("pos", [4, 1 << 40, -5])
def test_a_cursor_out_of_range(our_class, pos, backend):
    buffer, obs = our_class(4, IMAGE, ACTIONS, backend=backend), noise(1, *IMAGE.shape)
    buffer.pos = pos
    with refused(buffer, IndexError, "out of bounds"):
        buffer.add(*(rollout_step(obs) if our_class is RolloutBuffer else replay_step(obs, obs)))


def test_a_rollout_out_of_turn():
    buffer, step = RolloutBuffer(1, IMAGE, ACTIONS), rollout_step(noise(1, *IMAGE.shape))
    with refused(buffer, AssertionError, r"0 of its 1 steps: add\(\)"):
        next(buffer.get())
    buffer.add(*step)
    with refused(buffer, IndexError, r"out of bounds.*reset\(\)"):
        buffer.add(*step)
    with refused(buffer, ValueError, "batch_size must be at least 1"):
        next(buffer.get(0))  # SB3's yields empty batches for ever


class Game:
    """Twins partway through a toy. A replay buffer has wrapped, so a bad add would lose a row."""

    def __init__(self, our_class, toy, backend="auto"):
        env = toy_env(toy)
        self.twins = Twins(
            our_class, 8, env.observation_space, n_envs=2, options={"backend": backend}
        )
        steps = transitions(env, 8)
        self.steps = [rollout_step(step[0]) if self.twins.is_rollout else step for step in steps]
        for step in self.steps[:5]:
            self.twins.add(*step)

    def add_with(self, position, value):
        step = list(self.steps[5])
        step[position] = value
        self.twins.ours.add(*step)

    def finish(self):
        for step in self.steps[5:]:
            self.twins.add(*step)
        self.twins.check()


ARGUMENTS = {
    ReplayBuffer: ["observations", "next_observations", "actions", "rewards", "dones"],
    RolloutBuffer: ["observations", "actions", "rewards", "episode_starts", "values", "log_probs"],
}


@both_kinds
@pytest.mark.parametrize("toy", ["grey", "vector"])
@pytest.mark.parametrize("value", [np.zeros((3, 7)), np.zeros(0), "text", {"a": 1}], ids=repr)
def test_a_bad_value_in_any_argument(our_class, toy, value, backend):
    game = Game(our_class, toy, backend)
    for position, name in enumerate(ARGUMENTS[our_class]):
        with refused(game.twins.ours, (ValueError, TypeError), f"cannot store {name}"):
            game.add_with(position, value)
    game.finish()


def test_infos_for_too_many_environments():
    game = Game(ReplayBuffer, "grey")
    with refused(game.twins.ours, ValueError, r"timeouts.*Pass 2 item"):
        game.add_with(5, [{}] * 3)
    game.finish()


@both_kinds
def test_a_bad_dict(our_class, backend):
    game = Game(our_class, "normalized dict", backend)
    good = game.steps[5][0]
    with refused(game.twins.ours, TypeError, "pass a dict with the keys.*'camera'"):
        game.add_with(0, good["camera"])
    for key in good:
        with refused(game.twins.ours, KeyError, f"(?s)^'{key}'.*needs all of the keys"):
            game.add_with(0, {other: good[other] for other in good if other != key})
        with refused(game.twins.ours, ValueError, rf"observations\['{key}'\]"):
            game.add_with(0, good | {key: np.zeros((3, 3))})
    game.finish()


@pytest.mark.parametrize("toy", ["grey", "vector"])
def test_a_column_made_read_only(toy, backend):
    game = Game(ReplayBuffer, toy, backend)
    game.twins.ours.dones.flags.writeable = False
    with refused(game.twins.ours, ValueError, "read-only"):
        game.twins.ours.add(*game.steps[5])
    game.twins.ours.dones.flags.writeable = True
    game.finish()


@pytest.mark.parametrize("toy", ["grey", "vector"])
@pytest.mark.parametrize("column", [np.zeros((1, 2), np.float32), np.zeros((4, 1), np.float32)])
def test_a_column_replaced_by_a_smaller_one(toy, column, backend):
    game = Game(ReplayBuffer, toy, backend)
    game.twins.ours.rewards = column
    with refused(game.twins.ours, (IndexError, ValueError), None):
        game.twins.ours.add(*game.steps[5])
    with refused(game.twins.ours, IndexError, "out of bounds"):
        game.twins.ours.sample(64)


ARRAYS = hnp.arrays(
    hnp.scalar_dtypes(),
    st.sampled_from([(), (2,), (2, 1), (2, 5), (20,), (2, 4, 20, 20)])
    | hnp.array_shapes(min_side=0),
)
ANYTHING = ARRAYS | st.sampled_from(
    [None, b"ab", torch.zeros(2, device="meta"), 1 << 70, [None] * 2]
)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about casts
@given(toy=st.sampled_from(["grey", "vector"]), position=st.integers(0, 4), value=ANYTHING)
def test_anything_at_all_is_stored_as_sb3_would_or_refused(toy, position, value):
    game = Game(ReplayBuffer, toy)
    before = contents(game.twins.ours)
    try:
        game.add_with(position, value)
    except (ValueError, TypeError, OverflowError, NotImplementedError):
        assert_same_bits(contents(game.twins.ours), before)
    else:
        step = list(game.steps[5])
        step[position] = np.array(value)
        game.twins.theirs.add(*step)
    game.finish()


@both_kinds
def test_sizes_and_devices_as_people_type_them(our_class):
    buffer = our_class(1e3, IMAGE, ACTIONS, device="auto", n_envs=1.0)
    assert repr((buffer.buffer_size, buffer.n_envs)) == "(1000, 1)"
    buffer.device = "auto"
    assert buffer.stats().capacity == 1000


@both_kinds
@pytest.mark.parametrize("length", [3, 300], ids=["small", "compressed"])
def test_a_number_too_large_for_float16_is_refused(our_class, length):
    buffer = our_class(4, spaces.Box(0, 1, (length,), np.float16), ACTIONS)
    obs = np.full((1, length), 70_000, np.float32)
    with pytest.raises(ValueError, match="cannot store observations"):
        buffer.add(*replay_step(obs, obs) if our_class is ReplayBuffer else rollout_step(obs))
    assert buffer.size() == 0
