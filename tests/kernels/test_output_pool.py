"""Batches are decoded into memory that earlier batches have given back."""

import mmap

import numpy as np

from torchxb import TensorBuffer


def test_a_batch_of_many_fields_reuses_every_block(monkeypatch):
    buffer = TensorBuffer(2)
    buffer.add({f"camera{n}": np.full((64, 64), n, np.uint8) for n in range(200)})
    for _ in range(2):  # A loop holds one batch while it asks for the next.
        batch = buffer.sample(32)
    mapped, new_map = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *a, **k: mapped.append(a) or new_map(*a, **k))
    for _ in range(10):
        batch = buffer.sample(32)
        assert [int(value[-1, -1, -1]) for value in batch.values()] == list(range(200))
    assert not mapped
