"""What a subclass adds to a replay buffer is kept row for row, or refused by name."""

import copy
import logging
import pickle
from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.running_mean_std import RunningMeanStd

from oracle import assert_same_bits, assert_same_contents
from torchxb import FormatError, compat, sb3
from torchxb._io import archive

GOALS = "observation", "achieved_goal", "desired_goal"
PICTURE = spaces.Box(0, 255, (20, 20), np.uint8)


class Costs:
    """As in safe RL: a cost comes in each info, and is stored beside the transition."""

    not_saved = ("on_add",)

    def __init__(self, *args, cost_limit=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        rows = self.buffer_size, self.n_envs
        self.costs = np.zeros(rows, np.float32)
        self._weights = torch.ones(*rows, 2)
        self.extras = {"tens": np.full(rows, -1), "unit": "joules"}
        self.cost_limit, self.capacity, self.on_add = cost_limit, self.buffer_size, print

    def add(self, obs, next_obs, action, reward, done, infos):
        self.costs[self.pos] = [info["cost"] for info in infos]
        self._weights[self.pos, :, 1] = torch.from_numpy(self.costs[self.pos])
        self.extras["tens"][self.pos] = 10 * self.costs[self.pos]
        super().add(obs, next_obs, action, reward / 2, done, infos)


class Replay(Costs, sb3.ReplayBuffer): ...


class NStep(Costs, sb3.NStepReplayBuffer): ...


class Her(Costs, sb3.HerReplayBuffer): ...


class Compat(Costs, compat.CompressedReplayBuffer): ...


class Stock(Costs, buffers.ReplayBuffer): ...


@dataclass(slots=True)
class Slotted:
    value: object


def play(buffer, count, first=0):
    """Every transition has its own number as its cost, and once halved, as its reward."""
    n_envs = buffer.n_envs
    for step in range(first, first + count):
        costs = 1 + step * n_envs + np.arange(n_envs)
        obs = np.broadcast_to(costs[:, None, None], (n_envs, 20, 20)).astype(np.uint8)
        obs = dict.fromkeys(GOALS, obs) if isinstance(buffer, Her) else obs
        infos = [{"cost": cost} for cost in costs]
        buffer.add(obs, obs, costs % 3, 2 * costs, costs % 5 == 0, infos)
    return buffer


def played(cls=Replay, count=13, n_envs=2):
    space, more = PICTURE, {"cost_limit": 25.5} if issubclass(cls, Costs) else {}
    if cls is Her:
        space, more["env"] = spaces.Dict(dict.fromkeys(GOALS, PICTURE)), None
    buffer = cls(10 * n_envs, space, spaces.Discrete(3), device="cpu", n_envs=n_envs, **more)
    return play(buffer, count)


def assert_in_step(buffer):
    """The subclass's columns agree with the rewards, and unused rows are as they were made."""
    assert buffer.rewards.any()
    assert_same_bits(buffer.costs, buffer.rewards)
    assert_same_bits(
        buffer.extras["tens"], np.where(buffer.costs, buffer.costs * 10, -1).astype(int)
    )
    assert_same_bits(buffer._weights[..., 1].numpy(), np.maximum(buffer.rewards, 1))
    assert (buffer.cost_limit, buffer.extras["unit"]) == (25.5, "joules")
    assert buffer.capacity == buffer.buffer_size


def through_a_file(buffer, folder, cls=None):
    buffer.save(folder / "saved")
    return (cls or type(buffer)).load(folder / "saved")


def as_ray_does(buffer):
    parts = []
    data = pickle.dumps(buffer, protocol=5, buffer_callback=parts.append)
    return pickle.loads(data, buffers=[bytes(part) for part in parts])


@pytest.mark.parametrize("cls", [Replay, NStep, Her, Compat])
@pytest.mark.parametrize("count", [3, 13])
def test_files_and_pickles_keep_the_columns(cls, count, tmp_path):
    buffer = played(cls, count)
    for kept in through_a_file(buffer, tmp_path), as_ray_does(buffer), copy.deepcopy(buffer):
        assert_same_contents(kept, buffer)
        assert_in_step(kept)
        assert_in_step(play(kept, 2, first=50))


def test_a_shallow_copy_has_arrays_of_its_own():
    buffer = played()
    before = buffer.costs.copy(), buffer.extras["tens"].copy()
    play(copy.copy(buffer), 2, first=50)
    assert_same_bits((buffer.costs, buffer.extras["tens"]), before)


@pytest.mark.parametrize("cls", [Replay, NStep, Her, Compat])
@pytest.mark.parametrize("count", [3, 13])
@pytest.mark.parametrize(
    "change", [{"codec": "zstd"}, {"buffer_size": 4}, {"buffer_size": 90}, {"n_envs": 3}], ids=str
)
def test_converted_moves_each_row_with_its_transition(cls, count, change):
    converted = played(cls, count).converted(**change)
    assert_in_step(converted)
    assert_in_step(play(converted, 1, first=50))


def test_from_and_to_sb3_keep_the_columns():
    stock = played(Stock)
    ours = Replay.from_sb3(stock)
    for buffer in ours, ours.to_sb3(), sb3.ReplayBuffer.from_sb3(stock):
        assert_in_step(buffer)
        assert not np.shares_memory(buffer.costs, stock.costs)


def test_the_base_class_loads_and_saves_a_subclasss_file_whole(tmp_path):
    base = through_a_file(played(), tmp_path, sb3.ReplayBuffer)
    assert_in_step(through_a_file(base, tmp_path, Replay))


def test_a_column_that_the_file_lacks_is_refused_or_made_by_add(tmp_path):
    class Doubled(sb3.ReplayBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.doubled = np.zeros_like(self.rewards)

        def add(self, obs, next_obs, action, reward, done, infos):
            self.doubled[self.pos] = 2 * reward
            super().add(obs, next_obs, action, reward, done, infos)

    with pytest.raises(TypeError, match=r"the file has no 'doubled'.*Doubled.from_sb3"):
        through_a_file(played(sb3.ReplayBuffer), tmp_path, Doubled)
    buffer = Doubled.from_sb3(sb3.ReplayBuffer.load(tmp_path / "saved"))
    assert_same_bits(buffer.doubled, 2 * buffer.rewards)


def test_small_values_come_back_with_their_types(tmp_path):
    buffer = played(sb3.ReplayBuffer)
    numbers = [None, True, 1 << 70, -0.0, float("nan"), np.float16(0.5), np.array(3), "text"]
    buffer.notes = {(1, "a"): numbers[:4], 2.5: tuple(numbers[4:]), "eye": np.eye(3)[:, ::2]}
    buffer.notes["recent"] = deque([1.5, 2], maxlen=4)
    for kept in through_a_file(buffer, tmp_path), buffer.converted(n_envs=1):
        assert repr(kept.notes) == repr(buffer.notes)


def test_converted_moves_columns_of_objects_and_columns_in_containers():
    buffer = played(sb3.ReplayBuffer, n_envs=1)
    buffer.objects = np.array([[{"reward": reward}] for reward in buffer.rewards[:, 0]])
    buffer.nested = OrderedDict(pair=(deque([buffer.rewards.copy()]), "text"))
    smaller = buffer.converted(4)
    assert [info["reward"] for info in smaller.objects[:, 0]] == [20, 22, 24, 26]
    assert repr(smaller.nested) == repr(OrderedDict(pair=(deque([smaller.rewards]), "text")))


@pytest.mark.parametrize(
    ("make", "refused_by"),
    [
        (lambda _: np.full((10, 2), {}), "save"),
        (lambda _: np.full((10, 2), "text"), "save"),
        (lambda _: torch.ones(10, 2).bfloat16(), "save"),
        (lambda buffer: buffer.rewards[:, 0], "save converted"),
        (lambda buffer: buffer.observations, "save converted to_sb3"),
        (lambda _: SimpleNamespace(costs=np.ones((10, 2))), "save converted to_sb3"),
        (lambda _: Slotted(np.ones((10, 2))), "save converted to_sb3"),
        (lambda _: np.ones(20), "converted"),
        (lambda _: np.ones((10, 8)), "converted"),
        (lambda _: {"listed": [None] * 10}, "converted"),
        (lambda _: deque(maxlen=10), "converted"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(make, refused_by, tmp_path):
    buffer, path = played(), tmp_path / "saved"
    buffer.save(path)
    buffer.mine = make(buffer)
    for name, arguments in ("save", [path]), ("converted", [8]), ("to_sb3", []):
        call = partial(getattr(buffer, name), *arguments)
        if name in refused_by:
            with pytest.raises(ValueError, match="cannot keep 'mine'"):
                call()
        else:
            call()
    assert hasattr(Replay.load(path), "mine") == ("save" not in refused_by)


def holding(make, **namespace):
    def construct(self, *args, **kwargs):
        sb3.ReplayBuffer.__init__(self, *args, **kwargs)
        self.mine = make(self)

    return type("Holder", (sb3.ReplayBuffer,), {"__init__": construct, **namespace})


@pytest.mark.parametrize(
    "make",
    [
        lambda _: torch.nn.Linear(2, 10),
        lambda _: logging.getLogger("costs"),
        lambda _: RunningMeanStd(shape=(10,)),
        lambda buffer: SimpleNamespace(buffer=buffer),
    ],
)
def test_an_object_is_refused_unless_it_is_left_to_the_constructor(make, tmp_path):
    for keep in partial(through_a_file, folder=tmp_path), lambda buffer: buffer.converted(8):
        with pytest.raises(ValueError, match=r"cannot keep 'mine'.*not_saved"):
            keep(played(holding(make)))
        buffer = played(holding(make, not_saved=("mine",)))
        assert type(keep(buffer).mine) is type(buffer.mine)
    assert not hasattr(buffer.to_sb3(), "mine")


@pytest.mark.parametrize("count", [3, 13])
@pytest.mark.parametrize("n_envs", [1, 8])
def test_a_matrix_as_long_as_the_buffer_is_unchanged_by_a_new_codec(count, n_envs):
    buffer = played(holding(lambda _: np.zeros((10, 8))), count, n_envs)
    buffer.mine += np.arange(80).reshape(10, 8)
    converted = buffer.converted(codec="lz4")
    assert converted.stats().fields["observations"].codec == "lz4"
    assert_same_bits(converted.mine, buffer.mine)
    assert_same_contents(converted, buffer)


def test_what_the_constructor_sizes_is_made_again_or_refused():
    buffer = played(holding(lambda buffer: {"tree": np.zeros(4 * buffer.buffer_size), "uses": 0}))
    buffer.mine["uses"] += 1
    assert_same_bits(buffer.converted(8).mine, {"tree": np.zeros(16), "uses": 1})
    buffer.mine["tree"] += 1
    with pytest.raises(ValueError, match="cannot keep 'mine'"):
        buffer.converted(8)


class InSlots(Replay):
    __slots__ = ("__hidden", "costs", "unset")

    def hidden(self, *value):
        if value:
            (self.__hidden,) = value
        return self.__hidden


def test_attributes_in_slots_are_kept(tmp_path):
    buffer = played(InSlots)
    buffer.hidden(7)
    copies = [through_a_file(buffer, tmp_path), buffer.converted(8), copy.deepcopy(buffer)]
    for kept in *copies, as_ray_does(buffer), InSlots.from_sb3(buffer.to_sb3()):
        assert_in_step(kept)
        assert (kept.hidden(), hasattr(kept, "unset")) == (7, False)


def test_state_for_each_env_is_refused_only_if_their_number_changes():
    class Running(sb3.ReplayBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.running = np.zeros(self.n_envs)

    buffer = played(Running)
    buffer.running += 7
    assert buffer.converted(8).running.tolist() == [7, 7]
    with pytest.raises(ValueError, match="cannot keep 'running'"):
        buffer.converted(n_envs=4)


@pytest.mark.parametrize(
    "attributes",
    [
        {"pos": 99},
        {"_store": None},
        {"sample": 1},
        {"a": {"pickle": "x"}},
        {"a": {"array": 1}},
        [1],
    ],
    ids=str,
)
def test_a_file_cannot_replace_what_the_buffer_relies_on(attributes, tmp_path):
    played(sb3.ReplayBuffer).save(tmp_path / "saved")
    state = archive.read(tmp_path / "saved")
    archive.write(tmp_path / "saved", state | {"own_attributes": attributes})
    with pytest.raises(FormatError, match="damaged"):
        sb3.ReplayBuffer.load(tmp_path / "saved")


def test_an_error_in_a_subclasss_constructor_is_not_called_damage(tmp_path):
    class Fussy(sb3.ReplayBuffer):
        def __init__(self, *args, **kwargs):
            self.cost_limit = kwargs.pop("cost_limit")
            super().__init__(*args, **kwargs)

    with pytest.raises(KeyError, match="cost_limit"):
        through_a_file(played(), tmp_path, Fussy)
