"""Whatever is added, in whatever order, our buffers hold and draw what SB3's do."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from streams import CODECS, KERNELS, Pipeline, Streams, pipelines, running
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from twins import Twins, replay_step, rollout_step

SETUPS = {
    "n_envs": st.integers(1, 3),
    "codec": st.sampled_from(["rle", *CODECS]),
    "kernels": st.sampled_from(KERNELS),
    "seed": st.integers(0, 1 << 16),
}


def ends(n_envs):
    """Flags that have nothing to do with where the frames break."""
    return np.random.rand(2, n_envs) < 0.3


@given(
    pipeline=pipelines(),
    size=st.integers(1, 20),
    script=st.lists(st.integers(1, 12) | st.sampled_from(["reload", "reset", "turn"]), max_size=6),
    **SETUPS,
)
def test_replay(pipeline, size, script, n_envs, codec, kernels, seed):
    np.random.seed(seed)
    streams = Streams(pipeline, n_envs, seed)
    with running(kernels) as backend:
        options = {"codec": codec, "backend": backend}
        twins = Twins(ReplayBuffer, size, pipeline.space, n_envs=n_envs, options=options)
        for move in [3, *script, 5]:
            if move == "turn":  # the same values from now on lie differently in memory
                streams.pipeline = replace(pipeline, order=streams.pipeline.order[::-1])
            elif isinstance(move, str):
                getattr(twins, move)()
            else:
                for _ in range(move):
                    twins.add(*replay_step(*streams.step(), *ends(n_envs)))
            twins.check()


@given(
    pipeline=pipelines(),
    size=st.integers(1, 9),
    batch_size=st.none() | st.integers(1, 30),
    reload_at=st.integers(0, 20),
    **SETUPS,
)
def test_rollouts(pipeline, size, batch_size, reload_at, n_envs, codec, kernels, seed):
    np.random.seed(seed)
    streams = Streams(pipeline, n_envs, seed)
    with running(kernels) as backend:
        options = {"codec": codec, "backend": backend}
        twins = Twins(RolloutBuffer, size, pipeline.space, n_envs=n_envs, options=options)
        for step in range(3 * size):
            twins.add(*rollout_step(streams.step()[0]))
            if twins.theirs.full:
                twins.finish_rollout()
                twins.check(batch_size)
            if step == reload_at:
                twins.reload()
                twins.check(batch_size)
            if twins.theirs.full:
                twins.reset()
        twins.check()


@settings(max_examples=settings().max_examples // 3)
@given(
    fields=st.dictionaries(st.sampled_from(["z", "a", "a/b", "actions"]), pipelines(), min_size=1),
    our_class=st.sampled_from([ReplayBuffer, DictReplayBuffer, RolloutBuffer, DictRolloutBuffer]),
    size=st.integers(1, 9),
    **SETUPS,
)
def test_dicts(fields, our_class, size, n_envs, codec, kernels, seed):
    np.random.seed(seed)
    space = spaces.Dict([(key, pipeline.space) for key, pipeline in fields.items()])
    streams = {key: Streams(pipeline, n_envs, seed) for key, pipeline in fields.items()}
    with running(kernels) as backend:
        options = {"codec": {next(iter(fields)): codec}, "backend": backend}
        twins = Twins(our_class, size, space, n_envs=n_envs, options=options)
        for _ in range(size if twins.is_rollout else 12):
            pairs = {key: stream.step() for key, stream in streams.items()}
            obs, next_obs = ({key: pairs[key][side] for key in pairs} for side in (0, 1))
            twins.add(*(rollout_step(obs) if twins.is_rollout else replay_step(obs, next_obs)))
        twins.check()
        twins.reload()
        twins.check()


SMALL_SPACES = st.sampled_from(
    [
        spaces.Discrete(5),
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiDiscrete([9] * 40),
        spaces.MultiBinary(3),
        spaces.MultiBinary(300),
        spaces.Box(-1, 1, (1,)),
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(-9, 9, (2,), np.int16),
    ]
)


@given(
    space=SMALL_SPACES,
    actions=SMALL_SPACES,
    our_class=st.sampled_from([ReplayBuffer, RolloutBuffer]),
    n_envs=st.integers(1, 4),
    backend=st.sampled_from(["native", "numpy"]),
)
def test_every_kind_of_space(space, actions, our_class, n_envs, backend):
    def batch_of(space):
        return np.array([space.sample() for _ in range(n_envs)])

    space.seed(0)
    actions.seed(0)
    twins = Twins(our_class, 6, space, actions, {"backend": backend}, n_envs=n_envs)
    for _ in range(6):
        obs = batch_of(space)
        if twins.is_rollout:
            twins.add(obs, batch_of(actions), *rollout_step(obs)[2:])
        else:
            twins.add(obs, batch_of(space), batch_of(actions), *replay_step(obs, obs)[3:])
    twins.check()


@pytest.mark.parametrize(("codec", "rows"), [("none", 1), ("auto", 50)])
def test_while_pages_come_and_go(backend, codec, rows):
    # Some MB pass through. One environment freezes and thaws, long after its pages were written.
    pipeline = Pipeline((1, 70, 130), order=(0, 2, 3, 1))
    streams = Streams(pipeline, 3, seed=rows)
    options = {"codec": codec, "backend": backend}
    twins = Twins(ReplayBuffer, 3 * rows, pipeline.space, n_envs=3, options=options)
    for step in range(240):
        frozen = streams.stacks[0]
        obs, next_obs = streams.step()
        if 10 < step < 200:
            streams.stacks[0], next_obs[0] = frozen, obs[0]
        twins.add(*replay_step(obs, next_obs))
        if step == 130:
            twins.reload()
        if step % 40 == 39:
            twins.check()


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 5)
@given(pipeline=pipelines(), size=st.integers(1, 600), **SETUPS)
def test_long_runs_through_changing_scenes(pipeline, size, n_envs, codec, kernels, seed):
    np.random.seed(seed)
    streams = Streams(pipeline, n_envs, seed)
    with running(kernels) as backend:
        options = {"codec": "auto" if seed % 3 else codec, "backend": backend}
        twins = Twins(ReplayBuffer, size, pipeline.space, n_envs=n_envs, options=options)
        for steps in np.random.randint(20, 200, size=8):
            streams.shows_textures = np.random.rand() < 0.5
            for _ in range(steps):
                twins.add(*replay_step(*streams.step()))
            twins.check()
            if np.random.rand() < 0.2:
                twins.reload()


def test_more_keys_than_one_native_call_takes():
    space = spaces.Dict(
        {f"key{n}": spaces.Discrete(9) for n in range(40)} | {"big": Pipeline((80,)).space}
    )
    twins = Twins(ReplayBuffer, 2, space)
    for _ in range(3):
        obs, next_obs = ({k: np.array([v]) for k, v in space.sample().items()} for _ in range(2))
        twins.add(*replay_step(obs, next_obs))
    twins.check()


def test_a_batch_too_large_for_the_cache():
    pipeline = Pipeline((1, 83, 85))  # so that frames start at every alignment
    streams = Streams(pipeline, 1, seed=0)
    twins = Twins(ReplayBuffer, 30, pipeline.space)
    for _ in range(30):
        twins.add(*replay_step(*streams.step()))
    for kernels in KERNELS:
        with running(kernels):
            twins.check(batch_size=300)
