"""`PrioritizedReplayBuffer` draws by priority, and gives the transitions that SB3 would."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

import sb3_prioritized_dqn
from frequencies import assert_drawn_in_proportion
from oracle import assert_same_bits, assert_same_draws
from torchxb import FormatError
from torchxb._cli import main
from torchxb._io import archive
from torchxb.sb3 import PrioritizedReplayBuffer, ReplayBuffer, compressed
from toys import toy_env, transitions
from training import new_model


def numbered(size=12, n_envs=2, steps=4, cls=PrioritizedReplayBuffer, **options):
    """A buffer whose rewards and observations are the transitions' ids."""
    buffer = cls(size, spaces.Box(0, 1e9, (1,)), spaces.Discrete(2), "cpu", n_envs, **options)
    add(buffer, 0, steps)
    return buffer


def add(buffer, first, steps):
    for ids in np.arange(first, first + steps * buffer.n_envs).reshape(steps, buffer.n_envs):
        obs = ids[:, None]
        buffer.add(obs, obs + buffer.n_envs, ids % 2, ids, ids < 0, [{}] * buffer.n_envs)


def drawn(buffer, count=300):
    """The rewards that occur in a batch."""
    return sorted(set(buffer.sample(count).rewards.flatten().tolist()))


@pytest.fixture(autouse=True)
def _seeded():
    np.random.seed(0)


@pytest.mark.parametrize("backend", ["auto", "numpy"])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_frequencies_and_weights(alpha, backend):
    buffer = numbered(steps=10, alpha=alpha, beta=0.5, backend=backend)
    priorities = np.arange(1.0, 13)
    buffer.update_priorities(range(8, 20), priorities)
    batch = buffer.sample(20_000)
    assert torch.equal(batch.ids, batch.rewards[:, 0].long())
    assert_drawn_in_proportion(batch.ids.numpy() - 8, priorities**alpha)
    expected = (priorities[batch.ids - 8, None] ** alpha) ** -0.5
    assert batch.weights.dtype == torch.float32
    np.testing.assert_allclose(batch.weights, expected, rtol=1e-6)
    buffer.beta = 0
    assert buffer.sample(50).weights.eq(1).all()


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("toy", ["grey", "dict", "normalized"])
def test_a_batch_holds_the_transitions_of_its_ids(toy, n_steps, monkeypatch):
    env = toy_env(toy)
    arguments = 24, env.observation_space, env.action_space, "cpu", 2
    returns = {"n_steps": n_steps, "gamma": 0.9}
    buffer = PrioritizedReplayBuffer(*arguments, **returns)
    if n_steps == 1:
        uniform = (buffers.DictReplayBuffer if toy == "dict" else buffers.ReplayBuffer)(*arguments)
    else:
        uniform = (ReplayBuffer if toy == "dict" else buffers.NStepReplayBuffer)(
            *arguments, **returns
        )
    for step in transitions(env, 30):
        buffer.add(*step)
        uniform.add(*step)
    normalizer = env if toy == "normalized" else None
    batch = buffer.sample(100, normalizer)
    rows, envs = np.divmod(batch.ids.numpy() % 24, 2)
    monkeypatch.setattr(np.random, "randint", lambda *_, **__: envs)
    if isinstance(uniform, ReplayBuffer):
        uniform._store.draw = lambda *_: envs
    assert_same_bits(batch[:-2], tuple(uniform._get_samples(rows, normalizer)))


def test_new_transitions_get_the_highest_priority_so_far():
    buffer = numbered(n_envs=1, steps=2, alpha=1)
    buffer.update_priorities([0, 1], [5, 1])
    buffer.update_priorities([0], [2])
    add(buffer, 2, 1)
    assert_drawn_in_proportion(buffer.sample(8000).ids.numpy(), np.array([2, 1, 5]))


def test_overwritten_ids_are_skipped_and_the_last_of_a_repeated_id_counts():
    buffer = numbered(size=4, steps=2)
    add(buffer, 4, 5)  # Two and a half laps pass unseen.
    buffer.update_priorities([0, 1, 2, 3, 10, 11, 11], [0, 0, 0, 0, 0, 0, 1])
    assert drawn(buffer) == [11, 12, 13]


@pytest.mark.parametrize("by_hand", [False, True])
def test_emptying_forgets_the_priorities_and_ids_go_on(by_hand):
    buffer = numbered(steps=8)
    stale = buffer.sample(100).ids
    if by_hand:
        buffer.pos, buffer.full = 0, False
    else:
        buffer.reset()
    add(buffer, 16, 2)
    buffer.update_priorities(stale, np.zeros(100))
    assert drawn(buffer) == buffer.sample(300).ids.unique().tolist() == [16, 17, 18, 19]


@pytest.mark.parametrize(
    ("ids", "priorities", "error", "message"),
    [
        ([0, 8], [0, 0], ValueError, "no item has the id 8"),
        ([0, -1], [0, 0], ValueError, "no item has the id -1"),
        ([0, 1], [0], ValueError, "2 ids and 1 priorities"),
        ([0, 1], [0, -1], ValueError, "-1.0 is not"),
        ([0, 1], [0, float("nan")], ValueError, "nan is not"),
        ([0.0], [0], TypeError, "whole numbers"),
        ([0], ["high"], TypeError, "numbers|<U"),
    ],
)
def test_a_refused_update_changes_nothing(ids, priorities, error, message):
    buffer = numbered()
    with pytest.raises(error, match=message):
        buffer.update_priorities(ids, priorities)
    assert_same_draws(buffer, numbered())


def test_what_else_is_refused():
    for name in "alpha", "beta":
        with pytest.raises(ValueError, match=f"{name} is finite and at least 0"):
            numbered(**{name: -1})
    with pytest.raises(ValueError, match="empty buffer"):
        numbered(steps=0).sample(1)
    buffer = numbered()
    with pytest.raises(TypeError, match="beta is a number"):
        buffer.beta = None
    buffer.update_priorities(range(8), torch.zeros(8, 1, requires_grad=True))
    with pytest.raises(ValueError, match="priority is 0"):
        buffer.sample(1)


def test_a_stock_dqn_is_warned_once():
    model = new_model(DQN, toy_env("vector"), PrioritizedReplayBuffer).learn(24)
    with pytest.warns(RuntimeWarning, match=r"update_priorities\(\) has not been") as caught:
        [model.replay_buffer.sample(1) for _ in range(600)]
    assert len(caught) == 1


def test_one_update_means_no_warning():
    buffer = numbered()
    buffer.update_priorities([0], [1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(300):
            buffer.sample(1)
    assert not caught


def used():
    buffer = numbered(steps=1, alpha=0.5, beta=0.7, n_steps=2, gamma=0.5)
    buffer.reset()
    add(buffer, 2, 14)
    buffer.update_priorities(range(18, 30), np.arange(12))
    add(buffer, 30, 1)
    return buffer


def through_a_file(buffer):
    buffer.save("buffer.zip")
    return PrioritizedReplayBuffer.load("buffer.zip")


def through_a_mapping(buffer):
    buffer.save("buffer.zip")
    return PrioritizedReplayBuffer.load("buffer.zip", mmap=True)


@pytest.mark.parametrize(
    "clone",
    [
        through_a_file,
        through_a_mapping,
        copy.copy,
        copy.deepcopy,
        lambda b: pickle.loads(pickle.dumps(b)),
    ],
)
def test_a_copy_goes_on_as_the_original_would(clone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = used()
    other = clone(original)
    assert_same_draws(other, original)
    for buffer in other, original:
        add(buffer, 32, 2)
        buffer.update_priorities([20, 25, 33], [9, 0, 3])
        assert buffer.sample(300).ids.unique().tolist() == [24, *range(26, 36)]
    assert_same_draws(other, original)


def test_a_file_names_its_class(tmp_path, capsys):
    used().save(tmp_path / "buffer.zip")
    with pytest.raises(FormatError, match="holds a PrioritizedReplayBuffer"):
        ReplayBuffer.load(tmp_path / "buffer.zip")
    main(["inspect", str(tmp_path / "buffer.zip")])
    assert "PrioritizedReplayBuffer" in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage",
    [
        {"laps": -1},
        {"laps": 1},
        {"laps": 2**62},
        {"first_id": None},
        {"priorities": None},
        {"priorities": {"masses": np.full(12, np.nan)}},
        {"priorities": {"masses": np.ones(13)}},
        {"arguments": {"beta": -1}},
    ],
    ids=str,
)
def test_damaged_priorities_are_refused(damage, tmp_path):
    path = tmp_path / "buffer.zip"
    used().save(path)
    state = archive.read(path)
    for key, value in damage.items():
        state[key] = state[key] | value if isinstance(value, dict) else value
    archive.write(path, state)
    with pytest.raises(FormatError):
        PrioritizedReplayBuffer.load(path)


@pytest.mark.parametrize(("size", "n_envs"), [(40, 2), (6, 2), (12, 3)])
def test_priorities_follow_their_transitions_into_a_conversion(size, n_envs):
    buffer = numbered(steps=10, alpha=1)
    buffer.update_priorities(range(8, 20), np.arange(8, 20))
    batch = buffer.converted(size, n_envs=n_envs).sample(8000)
    kept = np.arange(max(8, 20 - size), 20)
    assert_drawn_in_proportion(batch.rewards[:, 0].long().numpy() - kept[0], kept)


def test_to_and_from_sb3():
    stock = numbered(steps=8, cls=buffers.NStepReplayBuffer, n_steps=2, gamma=0.5)
    buffer = PrioritizedReplayBuffer.from_sb3(stock)
    assert buffer.sample(300).ids.unique().numel() == 12
    assert_same_draws(buffer.to_sb3(), stock)


def test_the_row_that_sb3_half_overwrote_is_never_drawn():
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    stock = numbered(steps=8, cls=buffers.ReplayBuffer, **options)
    assert drawn(PrioritizedReplayBuffer.from_sb3(stock)) == list(range(6, 16))


def test_at_alpha_0_priorities_count_for_nothing_but_a_half_overwritten_row_stays_out():
    options = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    stock = numbered(steps=8, cls=buffers.ReplayBuffer, **options)
    buffer = PrioritizedReplayBuffer.from_sb3(stock, alpha=0)
    buffer.update_priorities([6, 7], [0, 0])
    assert drawn(buffer) == drawn(PrioritizedReplayBuffer.from_sb3(buffer)) == list(range(6, 16))


def test_with_compressed(tmp_path):
    options = {"n_steps": 3, "gamma": 0.5}
    model = new_model(
        compressed(DQN), toy_env("grey"), PrioritizedReplayBuffer, {"alpha": 1}, **options
    )
    model.save(tmp_path / "model")
    assert type(DQN.load(tmp_path / "model").replay_buffer) is buffers.NStepReplayBuffer
    new_model(DQN, toy_env("grey")).learn(20).save_replay_buffer(tmp_path / "stock")
    model = compressed(DQN).load(tmp_path / "model")
    model.load_replay_buffer(tmp_path / "stock")
    buffer = model.replay_buffer
    assert type(buffer) is PrioritizedReplayBuffer
    assert (buffer.alpha, buffer.n_steps, buffer.gamma, buffer.size()) == (1, 3, 0.5, 12)


def test_the_example_sets_priorities_and_anneals_beta():
    buffer = sb3_prioritized_dqn.train(200).replay_buffer
    assert buffer.beta == 1
    assert buffer.sample(64).weights.unique().numel() > 10
