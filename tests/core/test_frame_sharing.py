"""Each frame of a stack is stored once, however the stack is laid out, with nothing declared.

The codec is `none`, so that only sharing can make the buffers small.
"""

import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_env, sprite_stacks, transitions
from twins import ACTIONS, Twins, add_each, filled, replay_step, rollout_step

GREY, RGB = image_space(24, 32, 1), image_space(24, 32, 3)
STEPS = 100


def stack_then_transpose(space, stack=4):
    return VecTransposeImage(VecFrameStack(sprite_env(space, longest=80), stack))


def transpose_then_stack(space):
    return VecFrameStack(VecTransposeImage(sprite_env(space, longest=80)), 4)


def only_stack(space):
    return VecFrameStack(sprite_env(space, longest=80), 4)


def stack_in_gymnasium(space):
    def wrap(env):
        is_old = gymnasium.__version__.startswith("0.")
        return getattr(gymnasium.wrappers, "FrameStack" if is_old else "FrameStackObservation")(
            env, 4
        )

    return sprite_env(space, wrap=wrap, longest=80)


FLOAT_CHW = spaces.Box(0, 1, (1, 24, 32))
MIXED = spaces.Dict(image=GREY, depth=FLOAT_CHW, lidar=spaces.Box(-1, 1, (200,)))

# The wrappers, the space of one frame, and the shape and strides that `add` then sees.
LAYOUTS = {
    "standard Atari": (stack_then_transpose, GREY, (4, 24, 32), (1, 128, 4)),
    "RGB": (stack_then_transpose, RGB, (12, 24, 32), (1, 384, 12)),
    "three RGB": (lambda space: stack_then_transpose(space, 3), RGB, (9, 24, 32), (1, 288, 9)),
    "grey, transposed first": (transpose_then_stack, GREY, (4, 24, 32), (768, 32, 1)),
    "RGB, transposed first": (transpose_then_stack, RGB, (12, 24, 32), (768, 32, 1)),
    "grey, never transposed": (only_stack, GREY, (24, 32, 4), (128, 4, 1)),
    "RGB, never transposed": (only_stack, RGB, (24, 32, 12), (384, 12, 1)),
    "2-D": (only_stack, image_space(24, 32), (24, 128), (128, 1)),
    "float CHW": (only_stack, FLOAT_CHW, (1, 24, 128), (12288, 512, 4)),
    "vector": (only_stack, spaces.Box(-1, 1, (200,)), (800,), (4,)),
    "gymnasium": (stack_in_gymnasium, image_space(24, 32), (4, 24, 32), (768, 32, 1)),
    "gymnasium RGB": (stack_in_gymnasium, RGB, (4, 24, 32, 3), (2304, 96, 3, 1)),
    "not stacked": (lambda space: sprite_env(space, longest=80), RGB, (24, 32, 3), (96, 3, 1)),
}


def size_of(space):
    members = space.values() if isinstance(space, spaces.Dict) else [space]
    return sum(member.sample().nbytes for member in members)


def assert_shares_frames(our_class, env, frame_space, backend):
    rows = STEPS if our_class is RolloutBuffer else STEPS * env.num_envs
    options = {"codec": "none", "backend": backend}
    twins = Twins(our_class, rows, env.observation_space, n_envs=env.num_envs, options=options)
    for step in transitions(env, STEPS):
        twins.add(*(rollout_step(step[0]) if twins.is_rollout else step))
    twins.check()
    stats = twins.ours.stats()
    assert 0.9 < stats.held_bytes / stats.items / size_of(frame_space) < 1.25
    return step[0]


@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_costs_one_frame_a_step(our_class, layout, backend):
    wrap, frame_space, shape, strides = LAYOUTS[layout]
    obs = assert_shares_frames(our_class, wrap(frame_space), frame_space, backend)
    assert (obs.shape[1:], obs.strides[1:]) == (shape, strides)


@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
def test_each_key_of_a_dict_has_its_own_layout(our_class):
    assert_shares_frames(our_class, stack_then_transpose(MIXED), MIXED, "auto")


def frames_a_step(buffer, add, observations):
    """What `add(buffer, observations)` costs, in quarters of an observation."""
    before = buffer.stats().held_bytes
    add(buffer, observations)
    return (buffer.stats().held_bytes - before) / len(observations) / (observations[0].nbytes / 4)


def roll_out(buffer, observations):
    for observation in observations:
        buffer.add(*rollout_step(observation[None]))


def moving_bar(count):
    """Not stacked, but each image is the last one moved left by a column."""
    strip = noise(4, 24, 32 + count)
    return np.array([strip[..., at : at + 32] for at in range(count)])


OPENINGS = {
    "blank": np.zeros((50, 4, 24, 32), np.uint8),
    "still": np.tile(noise(24, 32), (50, 4, 1, 1)),
    "fading": np.arange(50, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros((4, 24, 32), np.uint8),
    "scrolling": moving_bar(50),
    "unrelated": noise(50, 4, 24, 32),
}


@pytest.mark.parametrize("opening", OPENINGS)
@pytest.mark.parametrize(
    ("our_class", "add"), [(ReplayBuffer, add_each), (RolloutBuffer, roll_out)]
)
def test_a_misleading_start_is_outgrown(our_class, add, opening):
    buffer = our_class(300, image_space(4, 24, 32), ACTIONS, codec="none")
    stacks = sprite_stacks(200, (24, 32))
    add(buffer, OPENINGS[opening])
    add(buffer, stacks[:100])
    assert frames_a_step(buffer, add, stacks[100:]) < 1.2


def test_frames_are_shared_again_after_the_memory_order_changes():
    stacks = sprite_stacks(200, (24, 32))
    buffer = filled(stacks[:50], rows=300, codec="none")
    channel_last = np.ascontiguousarray(stacks.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert frames_a_step(buffer, add_each, channel_last[50:]) < 1.2


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_environment_does_not_hide_the_layout(frozen):
    buffer = ReplayBuffer(400, image_space(4, 24, 32), ACTIONS, n_envs=2, codec="none")
    stacks = np.repeat(sprite_stacks(201, (24, 32))[:, None], 2, axis=1)
    stacks[:, frozen] = stacks[0, frozen]
    for obs, next_obs in itertools.pairwise(stacks):
        buffer.add(*replay_step(obs, next_obs))
    assert buffer.stats().held_bytes / 200 / (24 * 32) < 1.25


def test_done_flags_have_no_say():
    def held_bytes(done):
        buffer = ReplayBuffer(50, image_space(4, 24, 32), ACTIONS, codec="none")
        stacks = sprite_stacks(51, (24, 32))[:, None]
        for obs, next_obs in itertools.pairwise(stacks):
            buffer.add(*replay_step(obs, next_obs, done))
        return buffer.stats().held_bytes

    assert held_bytes(done=True) == held_bytes(done=False)


def test_sprites_are_a_hundred_times_smaller_by_default(backend):
    assert filled(sprite_stacks(300), backend=backend).stats().ratio > 100
