"""Every buffer refuses a masked array, which it could only store without its mask."""

import warnings
from collections import deque

import numpy as np
import pytest
import torch
from gymnasium import spaces

from torchxb import PrioritizedSampler, TensorBuffer, sb3


def masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == array.size - 1)


def masked_tensor(array):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls these a prototype
        return torch.masked.masked_tensor(torch.tensor(array), torch.tensor(~masked(array).mask))


def with_masked_constant(array):
    return [*array[:-1], with_masked_constant(array[-1])] if array.ndim else np.ma.masked


FORMS = {
    "whole": masked,
    "last of a list": lambda array: [*array[:-1], masked(array[-1])],
    "in nested tuples": lambda array: tuple(tuple(map(masked, part)) for part in array),
    "in a deque": lambda array: deque(map(masked, array)),
    "after a tensor": lambda array: [*torch.tensor(array[:-1]), masked(array[-1])],
    "the constant": with_masked_constant,
    "a masked tensor": masked_tensor,
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
sizes = pytest.mark.parametrize("width", [2, 100], ids=["plain", "compressed"])


@forms
@sizes
@pytest.mark.parametrize("method", ["add", "extend"])
def test_a_tensor_buffer_refuses_it_first_or_later(form, width, method):
    buffer, array = TensorBuffer(10), np.ones((2, 3, width), np.float32)
    for _ in range(2):
        count = len(buffer)
        with pytest.raises(TypeError, match=r"'x(/0)*'.*masked array"):
            getattr(buffer, method)({"x": form(array)})
        assert len(buffer) == count
        getattr(buffer, method)({"x": array})


@forms
@sizes
@pytest.mark.parametrize("cls", [sb3.ReplayBuffer, sb3.RolloutBuffer])
def test_sb3_s_buffers_refuse_it_in_any_argument(form, width, cls, backend):
    space = spaces.Box(0, 1, (3, width))
    buffer = cls(10, space, spaces.Box(0, 1, (2, 2)), device="cpu", n_envs=2, backend=backend)
    obs, action, zeros = np.ones((2, 3, width), "f4"), np.ones((2, 2, 2), "f4"), np.zeros(2, "f4")
    if cls is sb3.ReplayBuffer:
        arrays, rest = [obs, obs, action, zeros, zeros], [[{}, {}]]
    else:
        arrays, rest = [obs, action, zeros, zeros], [torch.zeros(2), torch.zeros(2)]
    buffer.add(*arrays, *rest)
    for at, array in enumerate(arrays):
        wrong = form(array) if array.ndim > 1 else masked(array)
        with pytest.raises(TypeError, match="masked array"):
            buffer.add(*arrays[:at], wrong, *arrays[at + 1 :], *rest)
    assert buffer.pos == 1


def test_datasets_priorities_and_scales_refuse_it():
    ones = np.ones(4)
    data = {"observations": ones, "actions": ones, "rewards": ones, "terminals": ones}
    for name in data:
        with pytest.raises(TypeError, match="masked array"):
            TensorBuffer.from_d4rl(data | {name: masked(ones)})
    buffer = TensorBuffer.from_d4rl(data)
    with pytest.raises(TypeError, match="masked array"):
        PrioritizedSampler(buffer).update(range(4), masked(ones))
    with pytest.raises(TypeError, match="masked array"):
        buffer.normalize("rewards", np.ma.masked)
