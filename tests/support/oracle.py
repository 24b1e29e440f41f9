"""Comparisons with SB3's own buffers, to the bit."""

from collections.abc import Mapping

import numpy as np
import torch

REPLAY_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
ROLLOUT_COLUMNS = (
    *("observations", "actions", "rewards", "episode_starts"),
    *("values", "log_probs", "advantages", "returns"),
)


def assert_same_bits(actual, expected, name="value"):
    """Same shapes, dtypes and bytes, in arrays, tensors, and dicts, lists or tuples of them."""
    if isinstance(expected, Mapping):
        assert list(actual) == list(expected), name
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{name}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected), name
        assert len(actual) == len(expected), name
        keys = getattr(expected, "_fields", range(len(expected)))
        for key, one, other in zip(keys, actual, expected, strict=True):
            assert_same_bits(one, other, f"{name}.{key}")
    elif isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), name
        assert_same_bits(actual.numpy(force=True), expected.numpy(force=True), name)
    elif isinstance(expected, (np.ndarray, np.generic)):
        actual = np.asarray(actual)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        if actual.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(actual, expected, err_msg=name)
            raise AssertionError(f"{name}: the values are equal, but their bits are not")
    else:
        assert actual == expected, name


def contents(buffer):
    """A copy of the cursor and of every column, decoded."""
    columns = {"pos": buffer.pos, "full": buffer.full}
    for name in REPLAY_COLUMNS if hasattr(buffer, "dones") else ROLLOUT_COLUMNS:
        column = getattr(buffer, name)
        is_dict = isinstance(column, Mapping)
        columns[name] = {k: np.array(v) for k, v in column.items()} if is_dict else np.array(column)
    return columns


def assert_same_contents(ours, theirs):
    assert_same_bits(contents(ours), contents(theirs), "buffer")


def assert_same_draws(ours, theirs, draw=lambda buffer: buffer.sample(16), seed=0):
    """`draw` gives the same batches from both, and leaves `np.random` in the same state."""
    results = []
    for buffer in (ours, theirs):
        np.random.seed(seed)
        results.append((draw(buffer), np.random.get_state()))
    assert_same_bits(*results, "(batch, generator)")
    assert all(tensor.is_contiguous() for tensor in tensors_in(results[0][0]))


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(member)
