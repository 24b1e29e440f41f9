"""Encoded items that move between pages, as they do from writers to a shard. No Ray is needed."""

import pickle

import numpy as np
import pytest
import torch

from oracle import assert_same_bits
from torchxb._core.codecs import expand
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._store import transfer
from torchxb._store.general_write import RowSpec
from torchxb._store.store import Store
from toys import noise, sprite_stacks


def new_columns(shape, capacity, streams, **options):
    store = Store(Options(**options), torch.device("cpu"))
    spec = FieldSpec("obs", shape, np.dtype(np.uint8), capacity, streams)
    return store, store.new_columns(spec, (capacity,), 2)


class Sender:
    def __init__(self, stacks, **options):
        self.stacks, self.time = stacks, 0
        self.sender = transfer.Sender(new_columns(stacks.shape[1:], 1, 1, **options)[1])

    def send(self, count):
        steps = self.stacks[self.time : self.time + count + 1]
        self.time += count
        values = self.sender.encode([steps[:-1], steps[1:]], np.zeros(count, np.int64))
        return pickle.loads(pickle.dumps(values)), np.stack([steps[:-1], steps[1:]])


class Ring:
    def __init__(self, shape, capacity, streams=2, **options):
        self.store, self.columns = new_columns(shape, capacity, streams, **options)
        self.field = self.columns[0]._field
        self.count = 0
        self.expected = np.zeros((2, capacity, *shape), np.uint8)

    def take(self, sender, count):
        values, items = sender.send(count)
        rows = (self.count + np.arange(count)) % len(self.columns[0])
        self.store.write(RowSpec("ab"), self.columns, values, rows, np.zeros_like(rows), True)
        self.expected[:, rows], self.count = items, self.count + count

    def assert_valid(self):
        pages = self.field.pages
        span = pages.geometry.span_pages * pages.page_bytes
        for column, expected in zip(self.columns, self.expected, strict=True):
            assert self.field.kernels.check(pages.table, column._refs, span, expand) == len(column)
            assert_same_bits(np.asarray(column), expected)


def film(seed, count=400):
    """Sprites, then a still, blank frames and noise."""
    stacks = sprite_stacks(count, seed=seed)
    stacks[100:160], stacks[200:210] = stacks[100], 0
    stacks[250:290] = noise(40, 4, 84, 84, seed=seed)
    return stacks


@pytest.mark.parametrize("codec", ["auto", "none", "rle", "lz4", "zstd", "gzip/1"])
def test_interleaved_senders_stay_exact_and_within_the_span(codec):
    senders = [Sender(film(n), codec=codec) for n in range(4)]
    ring, rng = Ring((4, 84, 84), 70), np.random.default_rng(0)
    while ready := [sender for sender in senders if sender.time < 360]:
        ring.take(ready[rng.integers(len(ready))], rng.choice([1, 1, 2, 7, 33]))
        ring.assert_valid()
    assert min(ring.field.pages.table.pages) > 5, "old pages should have gone"


def test_a_silent_sender_s_frames_are_copied_again_once_their_pages_have_gone(backend):
    quiet = Sender(sprite_stacks(20), backend=backend)
    loud = Sender(noise(101, 4, 84, 84), codec="none")
    ring = Ring((4, 84, 84), 8, backend=backend)
    ring.take(quiet, 5)
    for _ in range(20):
        ring.take(loud, 5)
    assert 1 not in ring.field.pages.table.pages
    ring.take(quiet, 5)
    ring.assert_valid()


def test_any_receiver_can_take_any_batch():
    sender = Sender(film(0))
    rings = [Ring((4, 84, 84), 50) for _ in range(3)]
    for turn in range(130):
        rings[turn % 3].take(sender, 3)
    for ring in rings:
        ring.assert_valid()


def test_a_block_that_was_not_committed_is_not_linked_to():
    sender, ring = Sender(sprite_stacks(20)), Ring((4, 84, 84), 10)
    transfer.receiver_of(ring.field).receive(ring.field, sender.send(5)[0])
    ring.take(sender, 5)
    ring.assert_valid()


def test_single_items_from_many_senders_take_the_memory_of_one_batch_each(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECES_REMEMBERED", 200)
    held = []
    for count in 1, 200:
        senders = [Sender(sprite_stacks(201, seed=n)) for n in range(8)]
        ring = Ring((4, 84, 84), 1600)
        for _ in range(200 // count):
            for sender in senders:
                ring.take(sender, count)
        ring.assert_valid()
        held.append(ring.field.pages.held_bytes)
        if count == 1:
            receiver = transfer.receiver_of(ring.field)
            assert len(receiver._recent) + len(receiver._earlier) < 450
    assert held[0] <= 1.05 * held[1]
