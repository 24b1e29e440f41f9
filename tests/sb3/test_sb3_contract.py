"""What SB3, its relatives and people's callbacks expect of a buffer."""

import inspect
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

import torchxb.sb3
from oracle import assert_same_bits, assert_same_contents, assert_same_draws, contents, tensors_in
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from toys import image_space, noise, sprite_stacks, toy_env, transitions
from twins import ACTIONS, Twins, epoch, filled, replay_step, rollout_step

CLASSES = [ReplayBuffer, RolloutBuffer, DictReplayBuffer, DictRolloutBuffer]
IMAGE, VECTOR = image_space(4, 8, 9), spaces.Box(-9, 9, (3,))

each_class = pytest.mark.parametrize("our_class", CLASSES)
both_kinds = pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])


def played(our_class, toy=None, steps=6, size=None, **arguments):
    """Twins after some steps of a toy with two environments. By default they are just full."""
    env = toy_env(toy or ("dict" if "Dict" in our_class.__name__ else "grey"))
    size = size or (steps if issubclass(our_class, RolloutBuffer) else 2 * steps)
    twins = Twins(our_class, size, env.observation_space, n_envs=2, **arguments)
    for step in transitions(env, steps):
        twins.add(*(rollout_step(step[0]) if twins.is_rollout else step))
    return twins


def one_batch(buffer):
    return next(buffer.get(4)) if isinstance(buffer, RolloutBuffer) else buffer.sample(4)


@each_class
def test_is_sb3s_class_under_a_public_name(our_class):
    assert issubclass(our_class, getattr(buffers, our_class.__name__))
    assert our_class.__module__ == "torchxb.sb3"
    assert our_class.__name__ in torchxb.sb3.__all__


@each_class
def test_keeps_sb3s_arguments_and_defaults(our_class):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    stock = getattr(buffers, our_class.__name__)
    for name, method in inspect.getmembers(stock, inspect.isfunction):
        if not name.startswith("__") or name == "__init__":
            assert positional(getattr(our_class, name)) == positional(method), name


@each_class
def test_has_every_attribute_of_sb3s_in_its_instance_dict(our_class):
    ours, theirs = played(our_class)
    assert set(vars(theirs)) <= set(vars(ours))
    for name, expected in vars(theirs).items():
        assert_same_bits(vars(ours)[name], expected, name)
        if isinstance(expected, np.ndarray) and "observations" not in name:
            assert type(vars(ours)[name]) is np.ndarray
            assert vars(ours)[name].flags.writeable


@pytest.mark.slow
def test_torchxb_alone_does_not_import_sb3_and_says_nothing():
    script = "import sys, torchxb; assert 'stable_baselines3' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@each_class
def test_normal_use_prints_nothing(our_class, capfd):
    played(our_class).check()
    assert capfd.readouterr() == ("", "")


@each_class
def test_only_sampling_draws_random_numbers(our_class):
    env = toy_env("dict")
    steps = [
        rollout_step(s[0]) if "Rollout" in our_class.__name__ else s for s in transitions(env, 4)
    ]
    before = np.random.get_state(), torch.get_rng_state()
    buffer = our_class(4, env.observation_space, ACTIONS, n_envs=2)
    for step in steps:
        buffer.add(*step)
    deepcopy(buffer).stats()
    assert_same_bits((np.random.get_state(), torch.get_rng_state()), before)


@each_class
def test_leaves_the_callers_dicts_and_arrays_alone(our_class):
    env = toy_env("dict")
    codec = {"camera": "lz4"}
    buffer = our_class(4, env.observation_space, ACTIONS, n_envs=2, codec=codec)
    (step,) = transitions(env, 1)
    step = rollout_step(step[0]) if isinstance(buffer, RolloutBuffer) else step
    before = deepcopy(step)
    buffer.add(*step)
    assert_same_bits(step, before)
    assert step[0]["camera"].flags.writeable
    assert codec == {"camera": "lz4"}
    codec["camera"] = "gzip"
    buffer.reset()
    assert buffer.stats().fields["camera"].codec == "lz4"


@pytest.mark.parametrize(("size", "n_envs"), [(10, 3), (1, 4), (np.int64(8), np.int64(2)), (0, 1)])
def test_replay_capacity_is_shared_among_environments(size, n_envs):
    twins = Twins(ReplayBuffer, size, IMAGE, n_envs=n_envs)
    for obs in noise(5, n_envs, *IMAGE.shape):
        twins.add(*replay_step(obs, obs))
        assert twins.ours.size() == twins.theirs.size()
    assert twins.ours.buffer_size == twins.theirs.buffer_size
    twins.reload()
    twins.check()


def test_reset_moves_the_cursor_and_keeps_a_replay_buffers_rows():
    twins = played(ReplayBuffer)
    twins.reset()
    assert twins.ours.size() == 0
    assert np.any(twins.ours.observations)
    twins.check()


def test_reset_leaves_what_was_taken_from_a_rollout_readable():
    twins = played(RolloutBuffer)
    taken = [(buffer.observations, buffer.rewards) for buffer in twins]
    twins.reset()
    for obs in noise(6, 2, 4, 20, 20):
        twins.add(*rollout_step(obs))
    twins.check()
    assert_same_bits(*taken)


@pytest.mark.parametrize(("steps", "n_envs"), [(9, 2), (3, 4)])
def test_a_rollout_takes_a_new_size_at_reset(steps, n_envs):
    twins = played(RolloutBuffer)
    for buffer in twins:
        buffer.buffer_size, buffer.n_envs = steps, n_envs
        buffer.reset()
    for obs in noise(steps, n_envs, 4, 20, 20):
        twins.add(*rollout_step(obs))
    twins.check()


@both_kinds
def test_unwritten_rows_are_zeros_even_when_someone_sets_full(our_class):
    twins = played(our_class, steps=2, size=20)
    for buffer in twins:
        buffer.full = True
    twins.check(batch_size=40)


@both_kinds
def test_someone_may_move_the_cursor(our_class):
    twins = played(our_class, steps=4, size=12)
    for pos, obs in zip([1, 4, 0, 0], noise(4, 2, 4, 20, 20), strict=True):
        for buffer in twins:
            buffer.pos = pos
        twins.add(*(rollout_step(obs) if twins.is_rollout else replay_step(obs, obs)))
        twins.reload()
        twins.check()


@both_kinds
def test_extend_adds_row_by_row(our_class):
    twins = Twins(our_class, 4, IMAGE, n_envs=2)
    make = rollout_step if twins.is_rollout else lambda obs: replay_step(obs, 255 - obs)
    columns = list(zip(*map(make, noise(4, 2, *IMAGE.shape)), strict=True))
    for buffer in twins:
        buffer.extend(np.array(columns[0]), *columns[1:])
    twins.check()


def test_small_columns_can_be_changed_and_replaced():
    twins = played(ReplayBuffer, size=20)
    for buffer in twins:
        buffer.dones[buffer.pos - 1] = True
        buffer.timeouts[:2] = True
        buffer.rewards += 1
        buffer.actions = np.asfortranarray(buffer.actions + 1.0)
    twins.add(*replay_step(*noise(2, 2, 4, 20, 20)))
    assert_same_draws(*twins)
    twins.reload()
    assert_same_contents(*twins)


@both_kinds
def test_observations_can_be_replaced_by_a_plain_array(our_class):
    twins = played(our_class, steps=5, size=12)
    for buffer in twins:
        buffer.observations = buffer.observations // 2
    for obs in noise(7, 2, 4, 20, 20):
        twins.add(*(rollout_step(obs) if twins.is_rollout else replay_step(obs, obs)))
    twins.reload()
    twins.check()


INDICES = [[2, 0], np.array([-1, -6]), np.array([3], np.int32), np.arange(6)[::-2], np.arange(0)]


@both_kinds
@pytest.mark.parametrize("indices", [*INDICES, torch.tensor([1, 2])], ids=repr)
def test_get_samples_takes_any_index_array(our_class, indices):
    twins = played(our_class)
    twins.check()
    assert_same_draws(*twins, lambda buffer: buffer._get_samples(indices))


@pytest.mark.parametrize("batch_size", [0, 1, np.int64(3), 5000])
def test_any_batch_size(batch_size):
    played(ReplayBuffer).check(batch_size)


@each_class
def test_batches_are_ordinary_tensors(our_class):
    batch = one_batch(played(our_class).ours)
    for tensor in tensors_in(batch):
        assert type(tensor) is torch.Tensor
        assert tensor.numpy().flags.writeable  # SBX calls numpy() on every field
        assert tensor.data_ptr() % 64 == 0  # or matrix routines may sum in another order
    assert getattr(batch, "discounts", None) is None


@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: t[3:], lambda t: t.numpy()[3:], torch.detach, torch.from_dlpack]
)
def test_a_batch_is_not_reused_while_anything_refers_to_it(hold):
    buffer = filled(sprite_stacks(20))
    held = hold(buffer.sample(32).observations)
    expected = deepcopy(held)
    for _ in range(5):
        buffer.sample(32)
    assert_same_bits(held, expected)


@each_class
def test_assigning_the_device_redirects_the_next_batch(our_class):
    buffer = played(our_class).ours
    one_batch(buffer)
    buffer.device = torch.device("cuda:7")  # only recorded
    buffer.stats()
    for device in (torch.device("meta"), "cpu"):
        buffer.device = device
        assert {tensor.device for tensor in tensors_in(one_batch(buffer))} == {torch.device(device)}


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


FORMS = {
    "list": lambda array: array.tolist(),
    "list of arrays": list,
    "float64": lambda array: array + 0.75,
    "int64": lambda array: array.astype(np.int64) + 256,
    "bool": lambda array: array > 3,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": unaligned,
    "Fortran": np.asfortranarray,
    "one for all": lambda array: array[0],
    "broadcast": lambda array: np.broadcast_to(array[..., :1], array.shape),
    "extra axis": lambda array: array[None],
    "scalar": lambda array: 3,
}


@pytest.mark.parametrize("form", FORMS)
def test_add_assigns_as_numpy_does(form, backend):
    for space in (IMAGE, VECTOR, spaces.Box(0, 9, (8, 9))):
        twins = Twins(ReplayBuffer, 8, space, n_envs=2, options={"backend": backend})
        for obs, next_obs in (noise(3, 2, 2, *space.shape) % 8).astype(space.dtype):
            _, _, action, reward, done, infos = replay_step(obs, next_obs)
            obs, next_obs, reward = map(FORMS[form], (obs, next_obs, reward))
            twins.ours.add(obs, next_obs, action, reward, done, infos)
            twins.theirs.add(obs, next_obs, action, reward, done, infos)
        twins.check()


def test_add_also_takes_the_lists_and_numbers_that_sb3_does_not():
    twins = Twins(ReplayBuffer, 2, spaces.Discrete(9))
    twins.ours.add(4, [5], 2, 0.5, True, [{}])
    twins.theirs.add(*map(np.array, (4, 5, 2, 0.5, True)), [{}])
    twins.check()


def test_a_rollout_takes_a_log_prob_with_no_axes():
    twins = Twins(RolloutBuffer, 1, IMAGE)
    twins.add(*rollout_step(noise(1, *IMAGE.shape))[:-1], torch.tensor(-0.5))
    twins.check()


@pytest.mark.parametrize("flag", [True, np.True_, 1])
@pytest.mark.parametrize("handled", [True, False])
def test_a_time_limit_is_not_an_end_if_handled(flag, handled):
    twins = Twins(ReplayBuffer, 1, IMAGE, handle_timeout_termination=handled)
    *step, _ = replay_step(*noise(2, 1, *IMAGE.shape), done=True)
    twins.add(*step, [{"TimeLimit.truncated": flag}])
    twins.check()
    assert twins.ours.sample(1).dones.item() == (not handled)


@pytest.mark.parametrize("steps", [3, 6, 10])
def test_optimize_memory_usage_draws_as_sb3_does(steps):
    twins = Twins(
        ReplayBuffer,
        12,
        IMAGE,
        n_envs=2,
        optimize_memory_usage=True,
        handle_timeout_termination=False,
    )
    observations = noise(steps + 1, 2, *IMAGE.shape)
    for at in range(steps):
        twins.add(*replay_step(*observations[at : at + 2]))
    assert_same_draws(*twins, lambda buffer: buffer.sample(50))


@pytest.mark.parametrize("our_class", [ReplayBuffer, DictReplayBuffer])
def test_optimize_memory_usage_takes_timeouts_and_dicts_and_keeps_true_successors(our_class):
    env = toy_env("dict")
    twins = Twins(our_class, 40, env.observation_space, n_envs=2)
    twins.ours = our_class(40, env.observation_space, ACTIONS, "cpu", 2, optimize_memory_usage=True)
    for step in transitions(env, 30):
        twins.add(*step)
    assert twins.ours.timeouts.any()
    assert_same_contents(*twins)


@pytest.mark.parametrize("gamma", [0.99, np.float64(0.99), 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_returns_and_advantages_to_the_bit(gamma, dtype):
    twins = played(RolloutBuffer, "vector", steps=40, gamma=gamma, gae_lambda=0.95)
    last_values = torch.randn(2, 1, dtype=dtype)
    for buffer in twins:
        buffer.compute_returns_and_advantage(last_values, np.array([True, False]))
    assert twins.ours.advantages.all()
    twins.check()


def test_get_flattens_environment_by_environment_and_only_once():
    twins = played(RolloutBuffer)
    before = contents(twins.ours)["observations"]
    for _ in range(2):
        assert_same_draws(*twins, epoch(5))
        assert twins.ours.observations.shape == (12, 4, 20, 20)
        assert_same_bits(twins.ours.observations[1 * 6 + 2], before[2, 1])


@each_class
def test_a_subclass_may_add_columns_and_override_get_samples(our_class):
    class Counting(our_class):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.visits = np.zeros(99)

        def _get_samples(self, batch_inds, env=None):
            np.add.at(self.visits, batch_inds, 1)
            return super()._get_samples(batch_inds, env)

    twins = played(Counting, "dict")
    one_batch(twins.ours)
    assert deepcopy(twins.ours).visits.sum() == 4


@pytest.mark.parametrize("our_class", [RolloutBuffer, DictRolloutBuffer])
def test_sb3s_own_get_works_on_our_columns(our_class):
    # People's subclasses start from a copy of it.
    twins = played(our_class)
    stock_get = type(twins.theirs).get
    assert_same_draws(*twins, lambda buffer: list(stock_get(buffer, 5)))


@pytest.mark.parametrize("our_class", [ReplayBuffer, DictReplayBuffer])
def test_sb3s_own_get_samples_works_on_our_columns(our_class):
    twins = played(our_class)
    stock_get_samples = type(twins.theirs)._get_samples
    assert_same_draws(*twins, lambda buffer: stock_get_samples(buffer, np.array([4, 0, 4])))


def test_samples_have_sb3s_strides():
    ours, theirs = ([t.stride() for t in b.sample(4)[:5]] for b in played(ReplayBuffer))
    assert ours == theirs
