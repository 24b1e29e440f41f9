"""Episodes end at flags, at recorded ends and at breaks, and nowhere else."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch

from items import pick, steps
from stream_model import StreamModel, assert_like_model, use_small_parts
from torchxb import FormatError, TensorBuffer
from torchxb._sampling.flags import Rule


def listed(buffer, boundary="auto"):
    return [ids.tolist() for ids in buffer.episodes(boundary)]


class Environments:
    """Makes transitions for a model's streams, which sometimes restart without a flag."""

    def __init__(self, model, rng, width):
        self.model, self.rng, self.width = model, rng, width
        self.states, self.loaded = {}, set()
        self.breaks, self.firsts = set(), set()

    def step(self, count, stream):
        model, rng, newest = self.model, self.rng, self.model.newest()
        batch, restarts = model.extend(rng.random(count) < 0.08, stream), rng.choice([0, 0.1, 0.8])
        batch |= {
            "obs": np.zeros((count, self.width), np.int16),
            "is_first": rng.random(count) < 0.03,
        }
        batch["next_obs"] = batch["obs"].copy()
        for at, i in enumerate(batch["id"].tolist()):
            previous, has_restarted = newest.get(model.stream[i]), rng.random() < restarts / 2
            batch["obs"][at] = self.states.get(model.stream[i], 0) + 10_000 * has_restarted
            batch["next_obs"][at] = self.states[model.stream[i]] = i + 1
            if has_restarted:
                self.breaks.add(previous)
                model.recorded |= {previous} & self.loaded
            if batch["is_first"][at]:
                self.firsts.add(previous)
            newest[model.stream[i]] = i
        model.automatic = self.breaks | self.firsts
        return batch

    def has_mostly_breaks(self):
        model = self.model
        ended = {*model.newest().values(), *model.recorded, *self.firsts}
        voters = [i for i in model.ids if not model.done[i] and i not in ended]
        return 2 * len(self.breaks.intersection(voters)) > len(voters)


@pytest.mark.parametrize("seed", range(30))
def test_any_history_agrees_with_a_plain_model(seed, monkeypatch, tmp_path):
    use_small_parts(monkeypatch, seed)
    rng = np.random.default_rng(seed)
    capacity, streams = int(rng.choice([5, 40, 90])), int(rng.choice([1, 2, 5]))
    buffer, model = TensorBuffer(capacity, streams=streams, seed=0), StreamModel(capacity, streams)
    envs, is_named = Environments(model, rng, [2, 200][seed % 2]), rng.random() < 0.5
    for _ in range(40):
        count = rng.choice([1, 1, 3, 8, 30])
        stream = rng.integers(0, streams, count) if is_named else None
        assert buffer.extend(envs.step(count, stream), stream) == range(len(model.done))[-count:]
        ids = rng.choice(model.ids, 3)
        match rng.integers(12):
            case 0:
                buffer = pickle.loads(pickle.dumps(buffer))
            case 1:
                buffer.save(tmp_path / "saved")
                buffer = TensorBuffer.load(tmp_path / "saved")
                envs.loaded |= {*model.newest().values()}
            case 2:
                some = [None, [0], rng.integers(0, streams, 2)][rng.integers(3)]
                buffer.end_episodes(some)
                model.end_episodes(some)
            case 3 | 4 | 5:
                flags = rng.random(3) < 0.4
                buffer.update(ids, {"done": flags})
                for i, flag in zip(ids, flags, strict=True):
                    model.done[i] = flag
            case 6 | 7:
                name = rng.choice(["obs", "next_obs"])
                buffer.update(ids, {name: rng.integers(-9999, 0, (3, envs.width))})
        boundary = rng.choice(["auto", "auto", "done", None])
        if boundary == "auto" and envs.has_mostly_breaks():
            with pytest.raises(ValueError, match=r"streams=.*several steps ahead"):
                buffer.sample_sequences(1, 1)
        elif rng.random() < 0.8:
            assert_like_model(buffer, model, int(rng.integers(1, 5)), boundary)


@pytest.mark.parametrize(
    "name",
    ["done", "dones", "truncated", "timeouts", "truncations", "is_last", "next/done"],
)
def test_the_usual_flags_end_episodes(name):
    at, buffer = np.arange(9), TensorBuffer(9)
    flag = (at == 2)[:, None] * 1.0
    flags = {"next": {"done": flag}} if name == "next/done" else {name: flag}
    buffer.extend(flags | {"terminals": at == 5, "info": {"done": at == 7}, "lives": at})
    assert listed(buffer) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert listed(buffer, "terminals") == [[0, 1, 2, 3, 4, 5], [6, 7, 8]]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"obs": 1, "next_obs": 1}, "nothing marks where episodes end.*end_episodes"),
        ({"done": [False, False]}, "nothing marks where episodes end"),
        ({"terminated": False}, r"nothing marks time limits.*boundary=\['terminated'\]"),
    ],
)
def test_auto_raises_until_something_shows_the_ends(item, cause):
    buffer = TensorBuffer(9)
    assert [buffer.add(item) for _ in range(2)] == [0, 1]
    for read in buffer.episodes, lambda: buffer.sample_sequences(1, 2):
        with pytest.raises(ValueError, match=cause):
            read()
    buffer.end_episodes()
    buffer.add(item)
    for each in buffer, copy.deepcopy(buffer), buffer.converted():
        assert listed(each) == [[0, 1], [2]]


def test_a_break_needs_every_pair_to_differ_and_nan_is_no_break():
    x, buffer = np.array([0, np.nan, 2, 3, 4, 5, 6, 7.0]), TensorBuffer(9)
    obs, next_obs = {"a": x[:-1], "b": x[:-1]}, {"a": x[1:].copy(), "b": x[1:]}
    next_obs["a"][[2, 4]], action_next = -1, x[1:].copy()
    action_next[[3, 4]] = -1
    batch = {"obs": obs, "next_obs": next_obs, "action": x[:-1], "action_next": action_next}
    buffer.extend(batch | {"terminated": np.zeros(7, bool)})
    assert listed(buffer) == [[0, 1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize("duplicate", [lambda b: b, copy.deepcopy, TensorBuffer.converted])
def test_relabelling_the_newest_items_neither_hides_nor_makes_a_break(duplicate):
    buffer = TensorBuffer(None)
    for obs in [1, 2, np.nan], [-np.nan, 5, -0.0], [0, 8, 9], [1, 2, 3]:
        obs = np.array(obs)
        ids = buffer.extend({"obs": obs[:-1], "next_obs": obs[1:], "terminated": [False] * 2})
        for _ in range(2):
            buffer.update(ids, {"obs": [7, 1], "next_obs": [4, 1]})
        buffer = duplicate(buffer)
    assert listed(buffer) == [[0, 1, 2, 3, 4, 5], [6, 7]]


def test_a_flag_and_its_next_twin_do_not_hide_breaks():
    buffer, done = TensorBuffer(9), np.zeros(4, bool)
    buffer.extend({"obs": [0, 1, 2, 9], "done": done, "next": {"obs": [1, 2, 3, 10], "done": done}})
    assert listed(buffer) == [[0, 1, 2], [3]]


def cartpole_steps(envs=4, count=150):
    """Each step of a vector environment, and which of its rows are transitions."""
    env, done = gymnasium.make_vec("CartPole-v1", envs, "sync"), np.zeros(envs, bool)
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(count):
        next_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        step = {"obs": obs, "next_obs": next_obs, "env": np.arange(envs)}
        yield step | {"terminated": terminated, "truncated": truncated}, ~done
        obs, done = next_obs, terminated | truncated


def assert_windows_are_right(buffer, **more):
    windows = buffer.sample_sequences(300, 3, **more)
    assert torch.equal(windows["obs"][:, 1:], windows["next_obs"][:, :-1])


def test_wrong_streams_are_named_and_ragged_turns_mix_nothing():
    one, ragged, whole = TensorBuffer(999), *(TensorBuffer(999, streams=4) for _ in range(2))
    for step, is_live in cartpole_steps():
        one.extend(step)
        for env in np.flatnonzero(is_live):
            ragged.add(pick(step, env))
    assert_windows_are_right(ragged)
    whole.extend(one[::4])
    for buffer in one, whole:
        with pytest.raises(ValueError, match=f"'next_obs' is not.*streams={buffer.streams} says"):
            buffer.sample_around(1, {"obs": 1})


def test_a_partner_several_steps_ahead_needs_named_flags():
    buffer, at = TensorBuffer(20), np.arange(20)
    buffer.extend({"obs": at, "next_obs": at + 3, "done": at == 9})
    with pytest.raises(ValueError, match=r"in 18 of the 18 items.*several steps ahead"):
        buffer.episodes()
    assert listed(buffer, "done") == [[*range(10)], [*range(10, 20)]]


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("boundary", ["auto", "done"])
def test_no_window_crosses_a_conversion_s_cut(streams, boundary):
    buffer, at = TensorBuffer(40, streams=4), np.arange(40)
    buffer.extend({"at": at[:20], "done": at[:20] < 0})
    buffer.end_episodes(2)
    buffer.extend({"at": at[20:], "done": at[20:] < 0})
    windows = buffer.converted(streams=streams).sample_sequences(500, 2, boundary)["at"]
    assert (windows.diff() == 4).all()
    assert 18 not in windows[:, 0]


@pytest.mark.parametrize("boundary", ["auto", "done"])
def test_a_load_ends_the_episodes_that_no_partner_continues(boundary, tmp_path):
    for names, expected in (
        (["done"], [[0], [1], [2], [3]]),
        (["done", "obs", "next_obs"], [[0, 2], [1], [3]]),
    ):
        data = {"done": [False] * 4, "obs": [0, 5, 1, 9], "next_obs": [1, 6, 2, 10]}
        buffer = TensorBuffer(9, streams=2)
        buffer.extend({name: data[name][:2] for name in names})
        buffer.save(tmp_path / "saved")
        loaded = copy.deepcopy(TensorBuffer.load(tmp_path / "saved"))
        loaded.extend({name: data[name][2:] for name in names})
        assert listed(loaded, boundary) == expected


def test_shared_frames_are_compared_without_decoding(monkeypatch):
    buffer, decoded = TensorBuffer(600), []
    buffer.extend(steps(600, episode=100))
    arrays = buffer._ring.table.arrays

    def counting(rows, columns):
        decoded.append(len(rows))
        return arrays(rows, columns)

    monkeypatch.setattr(buffer._ring.table, "arrays", counting)
    assert len(buffer.episodes()) == 6
    assert sum(decoded) < 60


@pytest.mark.parametrize("flip", [False, True], ids=["unchanged", "changed"])
def test_flags_that_are_written_back_leave_the_rest_of_the_index_alone(flip, monkeypatch):
    at, looked_at = np.arange(100_000), []
    buffer = TensorBuffer(len(at), seed=0)
    buffer.extend({"obs": at, "next_obs": at + 1, "done": at % 1000 == 999})
    buffer.sample_sequences(4, 1000)
    is_flagged = Rule.is_flagged

    def counting(self, table, rows, following):
        looked_at.append(rows.size)
        return is_flagged(self, table, rows, following)

    buffer.update([5, 999], {"done": buffer.get([5, 999])["done"] ^ flip})
    monkeypatch.setattr(Rule, "is_flagged", counting)
    assert [len(ids) for ids in buffer.episodes()[:2]] == ([6, 1994] if flip else [1000, 1000])
    assert sum(looked_at) < 3000


def test_each_anchor_may_have_its_own_offsets():
    buffer, at = TensorBuffer(400, seed=0), np.arange(400)
    buffer.extend({"at": at, "done": at % 200 == 199})
    ahead = torch.tensor([[1, 150], [-3, 150], [0, -500]])
    batch, is_pad = buffer.get_around([10, 100, 300], {"at": ahead, "done": 0})
    assert batch["at"].tolist() == [[11, 160], [97, 199], [300, 200]]
    assert is_pad["at"].tolist() == [[False, False], [False, True], [False, True]]
    assert buffer.get_around([[10], [100]], {"at": [[[2]], [[3]]]})[0]["at"].tolist() == [
        [[12]],
        [[103]],
    ]
    assert buffer.sample_around(3, {"at": ahead})[0]["at"].shape == (3, 2)
    with pytest.raises(
        TypeError, match=r"each anchor, of shape \(2, k\), and not of shape \(3, 2\)"
    ):
        buffer.get_around([1, 2], {"at": ahead})


def test_the_list_of_episodes_is_a_snapshot():
    buffer = TensorBuffer(4)
    assert not buffer.episodes()
    buffer.extend({"done": [False, True, False]})
    episodes = buffer.episodes()
    buffer.extend({"done": [False, False]})
    episodes[0].zero_()
    assert (episodes[0].tolist(), episodes[torch.tensor(-1)].tolist()) == ([0, 1], [2])
    assert repr(episodes[1:]) == "<1 episodes of 1 items in all>"
    with pytest.raises(IndexError, match="no episode 2: the buffer has 2"):
        episodes[2]
    with pytest.raises(ValueError, match="stream 1 is out of range"):
        buffer.end_episodes(1)


@pytest.mark.parametrize("flag", [None, "done", "is_first"])
def test_writers_may_take_turns_at_a_stream_only_between_episodes(flag):
    buffer = TensorBuffer(9)
    buffer.add({"done": flag == "done", "is_first": False})
    buffer._ring.take_over(0, None)
    buffer.add({"done": False, "is_first": False})
    assert listed(buffer) == [[0], [1]]
    buffer._ring.take_over(0, 0)
    buffer.add({"done": False, "is_first": flag == "is_first"})
    if flag:
        assert listed(buffer) == [[0], [1], [2]]
    else:
        with pytest.raises(ValueError, match=r"several processes.*streams="):
            buffer.episodes(None)


@pytest.mark.parametrize(
    "damage",
    [
        {"rows": np.array([2])},
        {"rows": np.array([-1])},
        {"rows": np.array([0.0])},
        {"marks": np.array([200], np.uint8)},
        {"marks": np.zeros(2, np.uint8)},
        {"marks": None},
    ],
)
def test_damaged_ends_are_refused(damage):
    buffer = TensorBuffer(9)
    buffer.extend([1, 2])
    buffer.end_episodes()
    state = buffer.__getstate__()
    state["episodes"] |= damage
    with pytest.raises(FormatError):
        buffer.__setstate__(state)
