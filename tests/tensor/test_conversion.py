"""What `converted`, and the other copies, keep besides the items."""

import copy
import pickle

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


def test_attributes_that_a_copy_or_a_file_lacks_are_named(tmp_path):
    buffer, path = WithCosts(2), tmp_path / "saved"
    buffer.add(1, cost=3)
    with pytest.warns(RuntimeWarning, match=r"converted.*\['costs', 'last_cost'\]") as given:
        assert len(buffer.converted()) == 1
    assert [warning.filename for warning in given] == [__file__]
    for saved in buffer, PrioritizedSampler(buffer):
        with pytest.warns(RuntimeWarning, match=r"save.*\['costs', 'last_cost', 'limit'\]"):
            saved.save(path)
        assert len(WithCosts.load(path)) == 1


def test_pickles_keep_attributes():
    buffer = WithCosts(2)
    buffer.add(1, cost=3)
    for each in pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer):
        assert (each.costs.tolist(), each.last_cost, each.limit) == ([3, 0], 3, 25)
