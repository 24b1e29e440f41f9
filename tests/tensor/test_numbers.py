"""A number comes back as the right number, or is refused with its field's name."""

import pickle

import numpy as np
import pytest
import torch

from items import assert_same_items
from torchxb import TensorBuffer
from torchxb._core.values import conform


@pytest.mark.parametrize("width", [1, 300], ids=["plain", "compressed"])
@pytest.mark.parametrize("form", [list, np.array, lambda x: torch.from_numpy(np.array(x))])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, 70_000),
        (torch.float16, -7e4),
        (torch.float32, 1e39),
        (torch.complex64, 1e39j),
        (torch.bfloat16, 1e39),
        (torch.float8_e4m3fn, 500.0),
    ],
    ids=str,
)
def test_a_number_beyond_a_float_fields_range_is_refused(dtype, value, form, width):
    buffer, first = TensorBuffer(3), {"x": torch.zeros(width).to(dtype)}
    buffer.add(first)
    with pytest.raises(ValueError, match=r"'x'.* beyond the range"):
        buffer.add({"x": form([value] * width)})
    with pytest.raises(ValueError, match=r"'x'.* beyond the range"):
        buffer.update(0, {"x": form([value] * width)})
    assert len(buffer) == 1
    assert_same_items(buffer[0], first)


def test_a_float_field_takes_infinities_and_its_largest_number():
    buffer, given = TensorBuffer(2), [np.inf, -np.inf, np.nan, 65_504]
    buffer.add(np.zeros(4, np.float16))
    buffer.add(given)
    assert_same_items(buffer[1], np.float16(given))


def test_the_stores_own_conversion_refuses_it_too():
    with pytest.raises(ValueError, match="cannot store rewards: 70000 is beyond the range"):
        conform("rewards", 70_000, (2,), np.dtype(np.float16))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_large_integers_are_normalised_exactly(dtype):
    buffer = TensorBuffer(4)
    buffer.extend({"x": np.array([1, 1, 3, 3], dtype) + 10**8})
    buffer.normalize("x", *buffer.mean_std("x"))
    assert_same_items(buffer[:]["x"], torch.tensor([-1.0, -1, 1, 1]))


def test_nanosecond_timestamps_keep_their_differences():
    buffer, start = TensorBuffer(4), 1_700_000_000_000_000_000
    buffer.extend({"time": start + np.array([-2, -2, 2, 2])})
    mean, std = buffer.mean_std("time")
    assert (mean.item(), std.item()) == (start, 2)
    buffer.normalize("time", mean, std)
    assert buffer[:]["time"].tolist() == [-1, -1, 1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, item: buffer.add(item),
        lambda buffer, item: buffer.extend({key: [value] for key, value in item.items()}),
        lambda buffer, item: (buffer.add(buffer[0]), buffer.update(2, item)),
    ],
    ids=["add", "extend", "update"],
)
@pytest.mark.parametrize("clone", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_field_that_began_as_python_ints_widens(write, clone):
    buffer = TensorBuffer(4)
    for n in 0, 7:
        buffer.add({"reward": n, "x": [n, 1], "next_x": [n, 2], "action": n})
    buffer = clone(buffer)
    write(buffer, {"reward": 0.5, "x": [7, 2], "next_x": [0.25, 3], "action": 2.0})
    expected = {
        "reward": np.float64([0, 7, 0.5]),
        "x": np.float64([[0, 1], [7, 1], [7, 2]]),
        "next_x": np.float64([[0, 2], [7, 2], [0.25, 3]]),
        "action": np.int64([0, 7, 2]),
    }
    assert_same_items(clone(buffer)[:], expected)


def test_a_refused_item_widens_nothing():
    buffer = TensorBuffer(4)
    buffer.add({"reward": 1, "id": 2**60 + 1})
    with pytest.raises(ValueError, match="'id' holds 1152921504606846977"):
        buffer.add({"reward": 0.5, "id": 0.5})
    buffer.max_bytes = 1
    with pytest.raises(MemoryError):
        buffer.add({"reward": 0.5, "id": 0})
    assert_same_items(buffer[:], {"reward": np.int64([1]), "id": np.int64([2**60 + 1])})


@pytest.mark.parametrize("empty", [[], {"obs": [], "n": []}, {"obs": np.zeros((0, 3)), "n": []}])
def test_an_empty_list_adds_nothing_to_a_buffer_with_items(empty):
    buffer, batch = TensorBuffer(4), {"obs": torch.ones(2, 3), "n": torch.arange(2)}
    buffer.extend(batch)
    buffer.extend(empty)
    assert_same_items(buffer[:], batch)


def test_a_lazy_stack_of_unlike_agents_is_refused_by_name():
    tensordict = pytest.importorskip("tensordict")

    def agents(**second):
        both = {"x": torch.ones(2)}, {"x": torch.ones(2), **second}
        return {"agents": tensordict.lazy_stack([tensordict.TensorDict(one) for one in both])}

    buffer = TensorBuffer(4)
    for _ in range(2):
        with pytest.raises(ValueError, match="'agents/lidar': only some"):
            buffer.add(agents(lidar=torch.ones(3)))
        with pytest.raises(ValueError, match=r"'agents/x': it has the shapes \(2,\) and \(3,\)"):
            buffer.add(agents(x=torch.ones(3)))
        buffer.add(agents())
    assert_same_items(buffer[:], {"agents": {"x": torch.ones(2, 2, 2)}})


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_ctrl_c_in_a_conversion_leaves_numpy_s_error_settings_alone(dtype, monkeypatch):
    class CutShort:
        def __init__(self, **settings):
            self.settings = settings

        def __enter__(self):
            np.seterr(**self.settings)

        def __exit__(self, *_):
            raise KeyboardInterrupt

    buffer, before = TensorBuffer(4), np.geterr()
    buffer.add(np.zeros(2, dtype))
    with monkeypatch.context() as patch:
        patch.setattr(np, "errstate", CutShort)
        with pytest.raises(KeyboardInterrupt):
            buffer.add(np.ones(2))
    assert np.geterr() == before
