"""Writing back to stored items."""

import pickle

import numpy as np
import pytest
import torch

from items import assert_same_items, pick, steps
from torchxb import PrioritizedSampler, TensorBuffer
from torchxb._core import reencoder


def transitions(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    latent = torch.randn(count, 100, generator=generator)
    data = steps(count + seed, streams=2)
    return pick(data, slice(seed, None)) | {"state": {"z": latent, "half": latent[:, 0].bfloat16()}}


def filled(**options):
    buffer = TensorBuffer(20, streams=2, seed=0, **options)
    buffer.extend(transitions(30))
    return buffer


@pytest.mark.parametrize("codec", ["auto", "zstd", "plain", {"state/z": "plain"}], ids=str)
def test_any_updates_agree_with_plain_tensors(codec, backend, monkeypatch, tmp_path):
    monkeypatch.setattr(reencoder, "_MOST_OWED_BYTES", 0)
    monkeypatch.setattr(reencoder, "_STEPS_A_BAND", 4)
    monkeypatch.setattr(reencoder, "_RAW_BYTES_A_SLICE", 10_000)
    rng, end = np.random.default_rng(0), 5
    model, other = pick(transitions(200), torch.arange(200)), transitions(200, seed=9)
    buffer = TensorBuffer(25, streams=2, codec=codec, backend=backend)
    buffer.extend(pick(model, slice(end)), 1)
    for step in range(40):
        added = int(rng.integers(5))
        buffer.extend(pick(model, slice(end, end + added)), rng.integers(0, 2, added))
        end += added
        shape = [(), (3,), (2, 4), (0,)][step % 4]
        ids, source = rng.integers(max(0, end - 30), end, shape), rng.integers(0, 200, shape)
        keys = rng.choice(["obs", "next_obs", "done", "state"], rng.integers(1, 4), replace=False)
        values = {str(key): pick(other[key], torch.as_tensor(source)) for key in keys}
        buffer.update(ids, values)
        for i, j in zip(np.ravel(ids), np.ravel(source), strict=True):
            for key in keys:
                for name in model[key] if key == "state" else [...]:
                    model[key][name][i] = other[key][name][j]
        if step % 13 == 12:
            buffer.save(tmp_path / "saved")
            buffer = pickle.loads(pickle.dumps(TensorBuffer.load(tmp_path / "saved")))
        assert_same_items(buffer[:], pick(model, slice(max(0, end - 25), end)))


def test_values_are_in_stored_units_and_may_be_named_with_slashes():
    buffer = filled()
    buffer.normalize("state/z", 1, 2)
    buffer.update(
        range(28, 30), {"state/z": torch.full((2, 100), 7, requires_grad=False)}, stored_units=True
    )
    assert (buffer[-2:]["state"]["z"] == 3).all()


def test_assignment_is_by_age_and_keeps_ids_and_priorities():
    buffer, model = filled(), pick(transitions(30), torch.arange(10, 30))
    sampler, other = PrioritizedSampler(buffer), transitions(20, seed=5)
    sampler.update(buffer.ids, np.arange(20) == 19)
    for index in -1, slice(2, 9, 3), [4, 0], np.arange(20) % 7 == 0:
        buffer[index] = pick(other, index)
        for key in "obs", "next_obs", "id", "done":
            model[key][index] = other[key][index]
        for key in "z", "half":
            model["state"][key][index] = other["state"][key][index]
        assert_same_items(buffer[:], model)
    batch, ids, _ = sampler.sample(1)
    assert (ids.item(), batch["id"].item()) == (29, other["id"][-1])


def test_bare_items_are_updated_without_a_dict():
    buffer = TensorBuffer(5)
    buffer.extend(torch.zeros(3, 2))
    buffer.update([2], [[1, 2]])
    buffer[0] = [3, 4]
    assert buffer[:].tolist() == [[3, 4], [0, 0], [1, 2]]


GOOD = {"obs": transitions(2, seed=3)["obs"], "done": [True, True]}


@pytest.mark.parametrize(
    ("ids", "values", "error", "cause"),
    [
        ([20, 30], GOOD, ValueError, "no item has the id 30"),
        ([20, -1], GOOD, ValueError, "no item has the id -1"),
        ([20.0, 21.0], GOOD, TypeError, "whole numbers"),
        (
            [20, 21, 22],
            GOOD,
            ValueError,
            r"\(2, 4, 20, 20\), but ids of shape \(3,\)",
        ),
        ([20, 21], GOOD | {"id": [1]}, ValueError, r"'id' has shape \(1,\)"),
        ([20, 21], GOOD | {"id": [1, 0.5]}, ValueError, "cannot hold 0.5"),
        ([20, 21], GOOD | {"reward": [1, 2]}, ValueError, "no field 'reward'"),
        ([0, 1], {"reward": [1, 2]}, ValueError, "no field 'reward'"),
        ([20, 21], GOOD | {"id": np.ma.array([1, 2])}, TypeError, "masked"),
        (20, {"state/half": 1, "state": {"half": 2}}, ValueError, "given twice"),
        ([20, 21], [1, 2], TypeError, "values is a dict by field"),
        ([20, 21], {}, ValueError, r"values is an empty dict: name some of \['obs'"),
    ],
)
def test_a_refused_update_changes_nothing(ids, values, error, cause):
    buffer = filled()
    with pytest.raises(error, match=cause):
        buffer.update(ids, values)
    assert_same_items(buffer[:], filled()[:])


def test_a_refused_assignment_changes_nothing():
    buffer, other = filled(), transitions(2, seed=3)
    with pytest.raises(ValueError, match="'next_obs' is missing: assignment replaces whole items"):
        buffer[:2] = GOOD
    with pytest.raises(IndexError, match="out of range"):
        buffer[[0, 20]] = other
    buffer.max_bytes = 1000
    with pytest.raises(MemoryError):
        buffer[:2] = other
    assert_same_items(buffer[:], filled()[:])


def test_patching_the_newest_item_encodes_no_frame():
    buffer, untouched = filled(), filled()
    for _ in range(50):
        buffer[-1] = buffer[-1] | {"done": True}
    assert buffer[-1]["done"]
    assert buffer.stats().held_bytes == untouched.stats().held_bytes


def test_a_plain_field_takes_the_same_bytes_however_often_it_is_rewritten():
    buffer = filled(codec={"state/z": "plain"})
    before = buffer.stats()
    for _ in range(20):
        buffer.update(buffer.ids, {"state/z": torch.randn(20, 100)})
    assert before.fields["state/z"].codec == "plain"
    assert buffer.stats() == before


def test_scattered_updates_do_not_stop_later_items_from_sharing_frames():
    data, buffer = {"obs": noisy_stacks(400)["obs"]}, TensorBuffer(400)
    buffer.extend(pick(data, slice(100)))
    for _ in range(300):
        buffer.update(0, {"obs": torch.randint(0, 2, (4, 32, 32)) * torch.eye(32)})
    before = buffer.stats().held_bytes
    for at in range(100, 400):
        buffer.add(pick(data, at))
    assert buffer.stats().held_bytes - before < 1.2 * 300 * 32 * 32


def noisy_stacks(count):
    frames = torch.randint(0, 256, (count + 4, 32, 32), dtype=torch.uint8)
    stacks = frames[torch.arange(count + 1)[:, None] + torch.arange(4)]
    return {"obs": stacks[:-1], "next_obs": stacks[1:]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "updated"),
    [
        (noisy_stacks, [["obs", "next_obs"]]),
        (noisy_stacks, [["obs"], ["next_obs"]]),
        (lambda count: {"obs": noisy_stacks(count)["obs"]}, [["obs"]]),
        (lambda count: {"latent": torch.randn(count, 512)}, [["latent"]]),
    ],
    ids=["pairs", "partners apart", "stacks", "latents"],
)
def test_memory_follows_the_content_through_ten_random_rewrites(make, updated):
    buffer, fresh = TensorBuffer(2500), TensorBuffer(2500)
    buffer.extend(make(2500))
    for _ in range(10):
        data = make(2500)
        for names in updated:
            for ids in torch.randperm(2500).split(100):
                buffer.update(ids, {name: data[name][ids] for name in names})
    fresh.extend(data)
    assert_same_items(buffer[:], data)
    assert buffer.stats().held_bytes < 2 * fresh.stats().held_bytes
