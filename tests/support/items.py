"""Items for TensorBuffer's tests, and a comparison that also takes bfloat16."""

import numpy as np
import torch

from toys import sprite_stacks


def steps(count, streams=1, shape=(20, 20), episode=7):
    """A batch of `count` transitions, whose streams take turns. `id` counts them."""
    rows = -(-count // streams)
    films = np.stack([sprite_stacks(rows + 1, shape, seed=seed) for seed in range(streams)], 1)
    stacks, ids = torch.from_numpy(films).flatten(0, 1), torch.arange(count)
    return {
        "obs": stacks[:count],
        "next_obs": stacks[streams:][:count],
        "id": ids,
        "done": ids % episode == episode - 1,
    }


def noise(count, seed=0):
    """Items that do not shrink: 1 kB in pages, and 72 bytes in plain columns."""
    random = np.random.default_rng(seed)
    return {
        "obs": random.integers(256, size=(count, 32, 32), dtype=np.uint8),
        "state": random.random((count, 8)),
        "id": np.arange(count) + 10_000 * seed,
    }


def pick(batch, index):
    if isinstance(batch, dict):
        return {key: pick(value, index) for key, value in batch.items()}
    return batch[index]


def assert_same_items(actual, expected, name="item"):
    """Same keys in the same order, and the same shapes, dtypes and bits."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected), name
        for key in expected:
            assert_same_items(actual[key], expected[key], f"{name}/{key}")
        return
    expected = torch.as_tensor(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    assert _bits(actual) == _bits(expected), name


def _bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()
