"""`Windows` gives what `get_around` does, however a DataLoader reads it."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from items import assert_same_items
from torchxb import TensorBuffer
from torchxb._tensor.windows import Windows

OFFSETS = {"obs": [-1, 0], "id": range(3)}
LENGTHS = [3, 1, 4], [2, 5]


def buffers():
    """Two buffers, whose items are numbered through both."""
    ids = np.split(np.arange(15), np.cumsum([*LENGTHS[0], *LENGTHS[1]])[:-1])
    episodes = [{"id": at, "obs": {"pixels": at[:, None].repeat(300, 1)}} for at in ids]
    return TensorBuffer.from_episodes(episodes[:3]), TensorBuffer.from_episodes(episodes[3:])


def expected(numbers):
    first, second = buffers()
    return default_collate(
        [(first if n < 8 else second).get_around(n % 8, OFFSETS) for n in numbers]
    )


def assert_same_samples(given, wanted):
    assert type(given) is type(wanted)
    assert_same_items(dict(enumerate(given)), dict(enumerate(wanted)))


@pytest.mark.filterwarnings("ignore:.*(use of fork|This DataLoader will create)")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1, "multiprocessing_context": "fork"},
        pytest.param(
            {"num_workers": 1, "multiprocessing_context": "spawn"}, marks=pytest.mark.slow
        ),
        {"collate_fn": lambda samples: default_collate(list(samples))},
        {"collate_fn": lambda samples: default_collate([samples[0], *samples[1:]])},
    ],
    ids=["default", "fork", "spawn", "listed", "indexed"],
)
def test_a_loader_s_batches_are_those_of_the_samples_one_by_one(options):
    windows, batches = Windows(buffers(), OFFSETS), [[14, 0, 8, 3, 3, 9], [2, 7], [10]]
    loader = DataLoader(windows, batch_sampler=batches, **options)
    for batch, numbers in zip(loader, batches, strict=True):
        assert_same_samples(batch, expected(numbers))
    for dataset in Subset(windows, range(15)), ConcatDataset([windows]):
        assert_same_samples(next(iter(DataLoader(dataset, 15))), expected(range(15)))


def test_the_default_collation_takes_a_batch_as_it_was_decoded(monkeypatch):
    buffer, decoded = buffers()[0], []
    windows, get_around = Windows(buffer, OFFSETS), buffer.get_around
    monkeypatch.setattr(
        buffer, "get_around", lambda *a: decoded.append(get_around(*a)) or decoded[-1]
    )
    ((batch, _),) = DataLoader(windows, 8, shuffle=True)
    assert [batch is whole for whole, _ in decoded] == [True]


def test_a_collation_may_change_the_samples_first():
    def negated(samples):
        for item, _ in samples:
            item["id"] = -item["id"]
        samples.sort(key=lambda sample: sample[0]["id"])
        return default_collate(samples)

    batch, _ = next(iter(DataLoader(Windows(buffers(), {"id": 0}), 4, collate_fn=negated)))
    assert batch["id"].tolist() == [-3, -2, -1, 0]


@pytest.mark.parametrize("episodes", [[1, 3], np.array([1, -2]), torch.tensor([1, 3]), {3, 1}])
def test_episodes_are_numbered_through_the_buffers(episodes):
    windows = Windows([TensorBuffer(1), *buffers()], {"id": [0, 1]}, episodes)
    assert [item["id"].tolist() for item, _ in windows] == [[3, 3], [8, 9], [9, 9]]
    assert len(Windows(buffers(), OFFSETS, [])) == 0


def test_text_and_tuples_come_through_several_buffers():
    halves = [[{"obs": (np.ones(2) * n, n), "task": task}] for n, task in enumerate(["lift", None])]
    windows = Windows([TensorBuffer.from_episodes([h]) for h in halves], {"obs": 0, "task": [0, 1]})
    ((batch, _),) = DataLoader(windows, batch_sampler=[[1, 0]])
    assert (type(batch["obs"]), batch["obs"][1].tolist()) == (tuple, [1, 0])
    assert batch["task"] == [[None, None], ["lift", "lift"]]


def test_an_item_that_is_gone_is_not_replaced_by_another():
    buffer = TensorBuffer.from_episodes([[1, 2]], capacity=2)
    windows = Windows(buffer, 0)
    buffer.add(3)
    assert windows[-1][0] == 2
    with pytest.raises(IndexError, match="id 0 is gone"):
        windows[0]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda b: Windows("file.zip", OFFSETS), TypeError, "a TensorBuffer or a list"),
        (lambda b: Windows(b, {"act": 0}), ValueError, "no field 'act'"),
        (lambda b: Windows(b, {"id": [[0]]}), TypeError, "a list of them"),
        (lambda b: Windows(b, OFFSETS, [5]), IndexError, "no episode 5: the buffers have 5"),
        (lambda b: Windows(b, OFFSETS, b[0].episodes()[:1]), TypeError, "not by ids"),
        (lambda b: Windows(b, OFFSETS, [True]), TypeError, "by their numbers"),
        (lambda b: Windows(b, OFFSETS, boundary="done"), ValueError, "boundary='done'"),
        (
            lambda b: Windows([*b, TensorBuffer.from_episodes([{"id": [0.5]}])], {"id": 0}),
            ValueError,
            "'id' is torch.int64.*in buffer 0 and torch.float64.*in buffer 2",
        ),
    ],
)
def test_a_wrong_argument_is_named_at_once(call, error, cause):
    with pytest.raises(error, match=cause):
        call(buffers())
