"""What `converted`, and the other copies, keep besides the items."""

import copy
import pickle
import threading
from collections import deque

import numpy as np
import pytest

from items import assert_same_items
from torchxb import PrioritizedSampler, TensorBuffer

ENVS = np.arange(4)


@pytest.mark.parametrize("field", ["obs", "action", "obs_next"])
@pytest.mark.parametrize("codecs", [("auto", {"obs": "zstd"}), ({"obs": "zstd"}, "auto")], ids=str)
def test_a_scale_stays_with_its_field_when_the_copy_pairs_fields_differently(field, codecs):
    buffer = TensorBuffer(10, codec=codecs[0])
    buffer.add({"obs": np.full(300, 1.0), "action": 10.0, "obs_next": np.full(300, 2.0)})
    buffer.normalize(field, 10, 2)
    assert_same_items(buffer.converted(codec=codecs[1])[:], buffer[:])


@pytest.mark.parametrize("capacity", [9, 10, 11, 12, 50])
@pytest.mark.parametrize("then", [None, ENVS], ids=["then turns", "then named"])
@pytest.mark.parametrize("first", [None, ENVS], ids=["turns", "named"])
def test_each_stream_keeps_its_number(first, then, capacity):
    buffer = TensorBuffer(17, streams=4, seed=0)
    for _ in range(5):
        buffer.extend({"env": ENVS}, first)
    converted = buffer.converted(capacity)
    assert_same_items(converted[:], buffer[-capacity:])
    for each in pickle.loads(pickle.dumps(converted)), converted.converted(9), converted:
        each.extend({"env": ENVS}, then)
        assert not each.sample_sequences(200, 2, None)["env"].diff().any()
        assert each.ids.start < 8
        assert each.get(each.ids)["env"].tolist() == [i % 4 for i in each.ids]


class WithCosts(TensorBuffer):
    __slots__ = ("last_cost",)

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.costs, self.limit = np.zeros(self.capacity), 25.0

    def add(self, item, cost):
        self.costs[self.ids.stop % self.capacity] = self.last_cost = cost
        super().add(item)


def test_files_and_conversions_keep_attributes(tmp_path):
    buffer = WithCosts(2)
    buffer.add(1, cost=3)
    buffer.save(tmp_path / "buffer")
    PrioritizedSampler(buffer).save(tmp_path / "sampler")
    copies = [buffer.converted(), *map(WithCosts.load, tmp_path.iterdir())]
    buffer.add(2, cost=4)
    for each in *copies, PrioritizedSampler.load(tmp_path / "sampler").buffer:
        assert (each.costs.tolist(), each.last_cost, each.limit) == ([3, 0], 3, 25)


@pytest.mark.parametrize("costs", [np.zeros(5), {"a": [0] * 5}, deque([0] * 5, 5)], ids=repr)
def test_a_conversion_that_moves_items_refuses_an_attribute_that_is_as_long(costs):
    buffer = TensorBuffer(5)
    buffer.extend(range(5))
    buffer.costs, buffer.shape = costs, np.zeros(4)
    assert repr(buffer.converted(codec="lz4").costs) == repr(costs)
    for added, options in (0, {"capacity": 3}), (0, {"streams": 2}), (2, {}):
        buffer.extend(np.arange(added))
        with pytest.raises(ValueError, match="'costs', since it is as long as the buffer"):
            buffer.converted(**options)


class WithLock(TensorBuffer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lock, self.count = threading.Lock(), 0


class WithListedLock(WithLock):
    not_saved = ("lock",)


def test_what_is_not_plain_data_is_refused_unless_the_constructor_makes_it_again(tmp_path):
    path, buffer = tmp_path / "saved", WithLock(2)
    for call in buffer.save, PrioritizedSampler(buffer).save, lambda _: buffer.converted():
        with pytest.raises(ValueError, match=r"cannot keep 'lock'.*not_saved"):
            call(path)
    assert not path.exists()
    buffer = WithListedLock(2)
    buffer.add(1)
    buffer.count = 7
    buffer.save(path)
    for each in WithListedLock.load(path), buffer.converted():
        assert (len(each), each.count, each.lock.locked()) == (1, 7, False)


def test_a_normalised_field_is_rewritten_only_in_stored_units():
    buffer = TensorBuffer(4)
    buffer.extend({"obs": np.arange(100, 104), "next_obs": np.arange(101, 105), "r": np.zeros(4)})
    buffer.normalize("obs", 100, 2)
    before = buffer[:]
    for write in (
        lambda: buffer.__setitem__(3, buffer[3]),
        lambda: buffer.update(3, {"r": 1, "obs": buffer[3]["obs"]}),
        lambda: buffer.update(3, {"next_obs": buffer[3]["next_obs"]}),
    ):
        with pytest.raises(ValueError, match=r"obs' is normalised.*stored_units=True"):
            write()
    assert_same_items(buffer[:], before)
    buffer.update(3, {"r": 1})
    buffer.update(3, {"obs": 110}, stored_units=True)
    assert (buffer[3]["r"], buffer[3]["obs"]) == (1, 5)


def test_pickles_keep_attributes():
    buffer = WithCosts(2)
    buffer.add(1, cost=3)
    for each in pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer):
        assert (each.costs.tolist(), each.last_cost, each.limit) == ([3, 0], 3, 25)
