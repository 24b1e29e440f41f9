"""An item's containers come back as they were given."""

import copy
import dataclasses
import gc
import pickle
import weakref
from collections import deque, namedtuple
from typing import Any

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils.data import DataLoader

from torchxb import FormatError, TensorBuffer

Step = namedtuple("Step", "obs action")


@dataclasses.dataclass(frozen=True, slots=True)
class Checked:
    obs: Any
    action: Any

    def __post_init__(self):
        object.__setattr__(self, "action", self.action + 100)  # It must not run again on reading.


ITEMS = {
    "tuple": lambda x, n: (x, n),
    "namedtuple": Step,
    "dataclass": Checked,
    "nested": lambda x, n: {"step": Step((x, x + 1), n), "more": (n, Checked(x, n))},
    "agents by number": lambda x, n: {"agents": {0: x, np.int64(7): {"n": n}, "boss": n}},
    "empty info": lambda x, n: {"obs": x, "info": {}, "n": n},
}
X, N = torch.arange(400 * 6, dtype=torch.float32).view(6, 400), torch.arange(6)
kinds = pytest.mark.parametrize("make", ITEMS.values(), ids=ITEMS)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(tuple(actual.values()), tuple(expected.values()))
    elif isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert_same((actual.obs, actual.action), (expected.obs, expected.action))


@kinds
@pytest.mark.parametrize("first", ["item", "batch", "list"])
def test_an_item_a_batch_and_a_list_of_items(make, first):
    buffer = TensorBuffer(6)
    writes = {
        "item": lambda at: [buffer.add(make(X[n], N[n])) for n in (at, at + 1)],
        "batch": lambda at: buffer.extend(make(X[at : at + 2], N[at : at + 2])),
        "list": lambda at: buffer.extend([make(X[n], N[n]) for n in (at, at + 1)]),
    }
    for turn, name in enumerate(sorted(writes, key=lambda name: name != first)):
        writes[name](2 * turn)
    assert_same(buffer[:], make(X, N))
    buffer[0] = buffer[5]
    buffer[1:3] = [buffer[4], buffer[3]]
    assert_same(buffer[:3], make(X[[5, 4, 3]], N[[5, 4, 3]]))


@kinds
def test_every_copy_keeps_the_containers(make, tmp_path):
    buffer = TensorBuffer(6)
    buffer.extend(make(X, N))
    buffer.save(tmp_path / "saved")
    loaded, unpickled = TensorBuffer.load(tmp_path / "saved"), pickle.loads(pickle.dumps(buffer))
    for other in loaded, unpickled, copy.deepcopy(buffer), buffer.converted(codec="lz4"):
        assert_same(other[:], make(X, N))


def test_a_loader_collates_namedtuples():
    buffer = TensorBuffer(6)
    buffer.extend(Step(X, N))
    assert_same(next(iter(DataLoader(buffer, batch_size=6))), Step(X, N))


def test_a_class_defined_in_a_function_survives_a_pickle():
    local, buffer = namedtuple("Local", "a b"), TensorBuffer(6)
    buffer.extend(local(X, N))
    assert_same(pickle.loads(pickle.dumps(buffer))[:], local(X, N))


@pytest.mark.parametrize("name", ["not_imported:Step", "os:system", f"{__name__}:Unlike"])
def test_a_class_that_is_not_at_hand_comes_back_as_a_dict(name):
    buffer = TensorBuffer(9)
    buffer.extend(Step(X, N))
    state = buffer.__getstate__()
    state["schema"]["outline"]["class"] = name
    buffer.__setstate__(state)
    assert_same(buffer[:], {"obs": X, "action": N})
    buffer.add(Step(X[0], N[0]))


Unlike = namedtuple("Unlike", "obs reward")


@pytest.mark.parametrize(
    "damage", [{"type": "os:system"}, {"members": {"obs": None}}, {"class": 1}]
)
def test_a_damaged_outline_is_refused(damage):
    buffer = TensorBuffer(9)
    buffer.extend(Step(X, N))
    state = buffer.__getstate__()
    state["schema"]["outline"] |= damage
    with pytest.raises(FormatError):
        buffer.__setstate__(state)


def test_a_container_that_loses_fields_is_a_dict():
    buffer = TensorBuffer(6)
    buffer.extend(ITEMS["nested"](X, N))
    assert_same(buffer.get(buffer.ids, "step"), {"step": Step((X, X + 1), N)})
    assert_same(buffer.get(buffer.ids, "step/obs/1"), {"step": {"obs": {1: X + 1}}})
    batch, is_pad = buffer.get_around(0, {"step/obs": (-1, 1)}, None)
    assert_same(batch["step"]["obs"], (X[:2], X[:2] + 1))
    assert is_pad["step"]["obs"][1].tolist() == [True, False]


def test_a_tuple_space():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, ()), spaces.Box(0, 1, (2,))], seed=0)
    buffer, obs = TensorBuffer(2), space.sample()
    buffer.add({"obs": obs})
    assert_same(buffer[0], {"obs": tuple(map(torch.tensor, obs))})


def test_tuples_that_are_not_containers():
    buffer = TensorBuffer(9)
    buffer.add({"position": (1.0, 2.0)})
    assert buffer[0]["position"].tolist() == [1, 2]
    for count in 3, 4:  # With 4, each observation is as long as the batch.
        obs, rewards = zip(*((X[n, :4], float(n)) for n in range(count)), strict=True)
        buffer = TensorBuffer(9)
        buffer.extend({"obs": obs, "reward": rewards})
        assert_same(buffer[:], {"obs": X[:count, :4], "reward": N[:count].double()})


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"obs": x[:4], "next_obs": x[4:8]},
        lambda x: {"obs": {"a": x[:2], "b": x[0]}, "reward": x[1]},
        lambda x: {"obs": (x[:2], x[2:5], x[0], x[1]), "reward": x[1]},
    ],
)
def test_zipped_items_and_a_deque_are_batches(make, count):
    items, buffer, expected = [make(x) for x in X[:count]], TensorBuffer(9), TensorBuffer(9)
    for _ in range(2):
        buffer.extend({key: tuple(item[key] for item in items) for key in items[0]})
    buffer.extend(deque(items))
    expected.extend(items * 3)
    assert_same(buffer[:], expected[:])


def test_a_later_batch_that_could_be_transposed_is_refused():
    buffer = TensorBuffer(9)
    buffer.add({"obs": (X[0], X[1])})
    with pytest.raises(ValueError, match="the tuple 'obs' could hold"):
        buffer.extend({"obs": ((X[0], X[1]), (X[2], X[3]))})


def test_a_data_frame_with_arrays_and_missing_text():
    pandas, buffer = pytest.importorskip("pandas"), TensorBuffer(9)
    buffer.extend(pandas.DataFrame({"obs": list(X[:2].numpy()), "task": ["x", None]}))
    assert buffer[:]["task"] == ["x", None]
    assert_same(buffer[:]["obs"], X[:2])


def test_an_empty_container_may_come_and_go():
    buffer = TensorBuffer(9)
    for item in {"n": 0, "info": {}}, {"n": 1}, {"n": 2, "other": {}}:
        buffer.add(item)
    buffer.extend({"n": [3, 4], "info": [{}, {}]})
    with pytest.raises(ValueError, match="'info/lives' is not a field"):
        buffer.add({"n": 5, "info": {"lives": 3}})
    assert_same(buffer[:], {"n": N[:5], "info": {}})


def test_a_data_frame_keeps_its_names_and_dtypes():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": [2**60 + 1, 2], "x": np.float32([0.5, 1]), "task": ["a", "b"]})
    for given, read in (frame, lambda x: x), ({"row": frame}, lambda x: x["row"]):
        buffer = TensorBuffer(9)
        buffer.extend(given)
        batch = read(buffer[:])
        assert batch.pop("task") == ["a", "b"]
        assert_same(batch, {"id": torch.tensor([2**60 + 1, 2]), "x": torch.tensor([0.5, 1])})
    buffer.add({"row": frame.iloc[0]})
    assert buffer[2]["row"]["id"] == 2**60 + 1


def test_a_structured_array_keeps_its_names():
    buffer = TensorBuffer(9)
    buffer.extend(np.array([(1, 0.5)], [("n", "i8"), ("x", "f4")]))
    assert_same(buffer[:], {"n": torch.tensor([1]), "x": torch.tensor([0.5])})


@pytest.mark.parametrize(
    ("batch", "error", "cause"),
    [
        ([{"a": 1}, {"b": 1}], ValueError, r"number 1 has the keys \['b'\]"),
        ({"obs": (X[:2], X[2:4]), "n": N[:2]}, ValueError, "the tuple 'obs' could hold"),
        (({"a": X[0]}, {"a": X[1]}), ValueError, "the tuple 'item' could hold"),
        ({"x": [1, "a"]}, TypeError, "was given 'a'"),
        ({0: [1], "0": [1]}, ValueError, "names of their own"),
        ([{"agents": [{"x": 1}]}], TypeError, "in a tuple, not a list"),
    ],
)
def test_what_is_ambiguous_is_refused(batch, error, cause):
    with pytest.raises(error, match=cause):
        TensorBuffer(9).extend(batch)


@pytest.mark.parametrize("empty", [[], {"obs": [], "n": ()}, {"obs": np.zeros((0, 3)), "n": []}])
def test_an_empty_list_as_the_first_batch_fixes_nothing(empty):
    buffer = TensorBuffer(9)
    buffer.extend(empty)
    buffer.extend({"obs": X, "n": N})
    assert_same(buffer[:], {"obs": X, "n": N})


def test_a_first_batch_is_not_kept_alive():
    frames, buffer = np.zeros((4, 8), np.uint8), TensorBuffer(4)
    reference = weakref.ref(frames)
    gc.disable()
    try:
        buffer.extend({"obs": {"front": frames}})
        del frames
        assert reference() is None
    finally:
        gc.enable()
