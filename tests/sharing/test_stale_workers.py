"""A DataLoader's workers read the live items, or refuse."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from processes import METHODS, allow_forks, in_child
from torchxb import PrioritizedSampler, TensorBuffer, Windows

pytestmark = allow_forks


class Draws(IterableDataset):
    def __init__(self, draw, *arguments):
        self.draw, self.arguments = draw, arguments

    def __iter__(self):
        yield self.draw(*self.arguments)


def numbered(count=100):
    buffer = TensorBuffer(1000, seed=0)
    buffer.extend(np.arange(count))
    return buffer


def persistent(dataset, method="fork", **options):
    options = {"batch_size": None, "num_workers": 1, "persistent_workers": True} | options
    return DataLoader(dataset, multiprocessing_context=method, **options)


def assert_refused(loader):
    with pytest.raises(RuntimeError, match=r"call buffer\.share\(\)") as caught:
        list(loader)
    loader._iterator._shutdown_workers()  # The error's traceback would keep them for seconds.
    del caught


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_refuses_once_the_owner_has_added_items(method):
    buffer = numbered()
    loader = persistent(Draws(buffer.sample, 8), method)
    list(loader)
    buffer.extend(np.arange(0))
    with pytest.raises(ValueError, match="shape"):
        buffer.add([1, 2])
    list(loader)
    buffer.add(100)
    assert_refused(loader)


@pytest.mark.parametrize("way", ["dataset", "priorities", "minibatches", "windows"])
def test_every_way_of_reading_refuses_after_a_clear(way):
    buffer = numbered()
    buffer.end_episodes()
    loader = {
        "dataset": lambda: persistent(buffer, batch_size=50, sampler=range(100)),
        "priorities": lambda: persistent(Draws(PrioritizedSampler(buffer).sample, 8)),
        "minibatches": lambda: persistent(Draws(lambda: list(buffer.minibatches(50)))),
        "windows": lambda: persistent(Windows(buffer, [0, 1]), batch_size=50),
    }[way]()
    list(loader)
    buffer.clear()
    assert_refused(loader)


def test_workers_that_started_before_the_buffer_was_shared_refuse():
    buffer = numbered()
    loader = persistent(Draws(buffer.sample, 8))
    list(loader)
    buffer.share().add(100)
    assert_refused(loader)


def test_workers_that_start_after_the_last_add_are_not_stale():
    buffer = numbered(1)
    loader = DataLoader(buffer, batch_size=10, num_workers=1, multiprocessing_context="fork")
    for count in range(1, 4):
        assert torch.cat(list(loader)).tolist() == list(range(count))
        buffer.add(count)


def test_another_fork_s_adds_to_its_own_copy_make_nobody_stale():
    buffer = numbered()
    loader = persistent(Draws(buffer.sample, 8))
    list(loader)
    assert in_child(lambda: (buffer.add(5), len(buffer))) == (100, 101)
    assert len(list(loader)) == 1


@pytest.mark.parametrize("method", METHODS)
def test_the_workers_of_a_shared_buffer_see_new_items(method):
    buffer = numbered().share()
    loader = persistent(Draws(buffer.sample, 500), method, num_workers=2)
    first, second = loader
    assert max(first) < 100
    assert not torch.equal(first, second)
    buffer.extend(np.arange(100, 1000))
    assert all(max(batch) >= 100 for batch in loader)
