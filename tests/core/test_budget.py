"""`max_bytes` is kept, and with no budget one warning comes before memory runs out."""

import re

import numpy as np
import pytest

from oracle import assert_same_bits, contents
from torchxb import TensorBuffer
from torchxb._store import accounting
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, noise
from twins import ACTIONS, replay_step, rollout_step

BUDGET = 16 << 20


def fill(buffer, items, chunk):
    """Extends until the budget refuses, and returns the error's message."""
    for at in range(0, len(items), chunk):
        try:
            buffer.extend(items[at : at + chunk])
        except MemoryError as error:
            return str(error)
    pytest.fail("everything was taken")


@pytest.mark.parametrize(("item_bytes", "chunk"), [(200, 1000), (300, 1000), (7056, 9), (10**6, 1)])
def test_most_of_a_budget_is_usable_and_it_is_never_passed(item_bytes, chunk):
    items = noise(BUDGET // item_bytes + 1, item_bytes)
    buffer = TensorBuffer(1_000_000, max_bytes=BUDGET)
    message = fill(buffer, items, chunk)
    needed, budget = (int(n.replace(",", "")) for n in re.findall(r"\d+(?:,\d{3})+", message))
    assert 0.75 * BUDGET < len(buffer) * item_bytes <= buffer.stats().held_bytes <= budget < needed
    assert budget == BUDGET
    assert len(buffer) % chunk == 0
    assert np.array_equal(buffer[:], items[: len(buffer)])


def test_a_refused_extend_adds_nothing_and_smaller_ones_go_on(backend):
    items = noise(300, 4, 1000)
    buffer = TensorBuffer(300, max_bytes=500_000, backend=backend)
    for start in (0, 50):
        with pytest.raises(MemoryError, match="Nothing was added"):
            buffer.extend(items[start:])
        assert len(buffer) == start
        buffer.extend(items[start : start + 50])
    assert np.array_equal(buffer[:], items[:100])


def test_a_ring_that_fits_can_wrap_for_ever():
    buffer = TensorBuffer(1200, max_bytes=BUDGET)
    for seed in range(60):
        buffer.extend(items := noise(100, 10_000, seed=seed))
    assert np.array_equal(buffer[-100:], items)


@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
@pytest.mark.parametrize("shape", [(1, 10, 10), (1, 50, 50)], ids=["plain", "compressed"])
def test_an_sb3_add_over_the_budget_changes_nothing(our_class, shape):
    buffer = our_class(150, image_space(*shape), ACTIONS, "cpu", max_bytes=10_000)
    for obs in noise(150, 2, 1, *shape):
        before = contents(buffer)
        try:
            buffer.add(*(replay_step(*obs) if our_class is ReplayBuffer else rollout_step(obs[0])))
        except MemoryError:
            break
    assert 0 < buffer.stats().held_bytes <= 10_000
    assert_same_bits(contents(buffer), before)


def test_a_loaded_buffer_keeps_its_budget(tmp_path):
    buffer, items = TensorBuffer(100, max_bytes=100_000), noise(100, 4000)
    fill(buffer, items, 1)
    buffer.save(tmp_path / "saved")
    with pytest.raises(MemoryError):
        TensorBuffer.load(tmp_path / "saved").add(items[-1])


@pytest.mark.parametrize("value", [0, -1, True, "1GB", float("nan"), float("inf")])
def test_a_budget_is_a_positive_number(value):
    with pytest.raises(ValueError, match="max_bytes is a positive number"):
        TensorBuffer(1, max_bytes=value)


@pytest.mark.parametrize(
    ("capacity", "max_bytes", "warnings"), [(10**6, None, 1), (10**5, None, 0), (10**6, 1e9, 0)]
)
def test_one_warning_if_memory_will_run_out(capacity, max_bytes, warnings, monkeypatch, recwarn):
    monkeypatch.setattr(accounting, "free_bytes", lambda: 500_000_000)
    buffer = TensorBuffer(capacity, max_bytes=max_bytes)
    for chunk in noise(60, 100, 1000):
        buffer.extend(chunk)
    assert len(recwarn) == warnings
    for warning in recwarn:
        assert re.search(r"take 1.0 GB when full.* only 500.0 MB", str(warning.message))
        assert warning.filename == __file__


def test_small_fields_count_towards_the_warning(monkeypatch):
    monkeypatch.setattr(accounting, "free_bytes", lambda: 500_000_000)
    buffer = TensorBuffer(5_000_000)
    with pytest.warns(RuntimeWarning, match="take 1.0 GB when full"):
        buffer.add(noise(200))
    buffer.extend(noise(3000, 200))  # another warning would fail the test


def test_a_long_extend_stops_soon_after_it_passes_the_budget():
    with pytest.raises(MemoryError, match=r"to 1,[0-3]\d\d,\d{3} bytes or more"):
        TensorBuffer(1000, max_bytes=1_000_000).extend(noise(1000, 10_000))


@pytest.mark.parametrize("item_bytes", [100, 4000])
def test_a_budget_can_be_set_raised_and_lifted(item_bytes):
    buffer, items = TensorBuffer(300), noise(100, item_bytes)
    buffer.add(items[0])
    for buffer.max_bytes in 20 * item_bytes, 40 * item_bytes:
        fill(buffer, items, 1)
        assert 0.75 * buffer.max_bytes < buffer.stats().held_bytes <= buffer.max_bytes
    buffer.max_bytes = None
    buffer.extend(items)
    assert_same_bits(buffer[-100:].numpy(), items)


def test_a_reset_gives_the_whole_budget_back():
    buffer = ReplayBuffer(100, image_space(4000), ACTIONS, max_bytes=100_000)
    for lap in range(3):
        for obs in noise(10, 2, 1, 4000, seed=lap):
            buffer.add(*replay_step(*obs))
        assert buffer.stats().held_bytes > 80_000
        buffer.reset()
