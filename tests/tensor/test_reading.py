"""Reading some fields, by id, and at offsets."""

import copy

import numpy as np
import pytest
import torch

from frequencies import assert_drawn_in_proportion
from items import assert_same_items, pick, steps
from torchxb import PrioritizedSampler, TensorBuffer

FLAT = steps(50, streams=2, episode=9)
DATA = {
    "half": FLAT["id"].bfloat16(),
    "obs": {"pixels": FLAT["obs"], "state": FLAT["id"] / 4},
    "id": FLAT["id"],
    "next_obs": {"pixels": FLAT["next_obs"]},
    "done": FLAT["done"],
}
READS = {
    "sample": lambda buffer, **more: buffer.sample(9, **more),
    "sequences": lambda buffer, **more: buffer.sample_sequences(5, 2, "done", **more),
    "minibatches": lambda buffer, **more: next(buffer.minibatches(9, **more)),
    "get": lambda buffer, **more: buffer.get([[49, 20]], **more),
    "priorities": lambda buffer, **more: PrioritizedSampler(buffer).sample(9, **more)[0],
}


def filled(**options):
    buffer = TensorBuffer(30, streams=2, seed=0, **options)
    buffer.extend(DATA)
    return buffer


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_fields_are_those_of_the_same_draw(read, backend):
    def some(fields):
        buffer = filled(backend=backend)
        buffer.normalize("obs/state", 1, 2)
        return read(buffer, fields=fields)

    whole = some(None)
    assert_same_items(some("id"), {"id": whole["id"]})
    assert_same_items(some(("obs", "obs/state")), {"obs": whole["obs"]})
    assert_same_items(
        some(["next_obs/pixels", "obs/state", "half"]),
        {"half": whole["half"], "obs": {"state": whole["obs"]["state"]}}
        | {"next_obs": whole["next_obs"]},
    )


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_other_fields_are_not_touched(read):
    buffer = filled()
    columns = buffer._ring.table.columns
    columns[:] = [column if isinstance(column, np.ndarray) else None for column in columns]
    assert list(read(buffer, fields=["id", "done"])) == ["id", "done"]


@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        (["id", "reward"], ValueError, "no field 'reward'.*'obs/pixels'"),
        (["ob"], ValueError, "no field 'ob'"),
        ([], ValueError, "no field is asked for"),
        ([["id"]], TypeError, "name is a string"),
        (3, TypeError, "a list of names"),
    ],
)
def test_wrong_fields_use_up_no_draws(read, fields, error, cause):
    buffer = filled()
    with pytest.raises(error, match=cause):
        read(buffer, fields=fields)
    assert_same_items(buffer.sample(9), filled().sample(9))


@pytest.mark.parametrize("name", ["sample", "sequences", "minibatches"])
def test_the_ids_name_the_items(name):
    batch, ids = READS[name](filled(), return_ids=True)
    assert_same_items(ids, batch["id"])
    assert_same_items(batch, READS[name](filled()))
    assert_same_items(filled().get(ids), pick(DATA, ids))


def test_get_takes_any_shape_and_only_stored_ids():
    buffer = filled()
    assert buffer.ids == range(20, 50)
    assert_same_items(buffer.get(buffer.ids), buffer[:])
    assert_same_items(buffer.get(21), pick(DATA, 21))
    assert_same_items(buffer.get([]), pick(DATA, slice(0)))
    for ids, cause in ([20, 19], "19 is gone"), (50, "no item has the id 50"), ([-1], "id -1"):
        with pytest.raises(IndexError, match=cause):
            buffer.get(ids)
        with pytest.raises(IndexError, match=cause):
            buffer.get_around(ids, {"id": 0})
    with pytest.raises(TypeError, match="whole numbers"):
        buffer.get([20.0])


def test_clear_keeps_the_fields_and_the_count_of_ids(backend):
    buffer = filled(backend=backend)
    buffer.normalize("obs/state", 1, 2)
    sampler, epoch = PrioritizedSampler(buffer), buffer.minibatches(4)
    sampler.update(buffer.ids, np.arange(30))
    buffer.clear()
    assert (len(buffer), buffer.ids, buffer.stats().held_bytes) == (0, range(50, 50), 0)
    for call, error, cause in [
        (lambda: buffer.sample(1), ValueError, "empty"),
        (lambda: buffer.get(49), IndexError, "gone"),
        (lambda: buffer.add({"id": 0}), ValueError, "is missing"),
        (lambda: next(epoch), RuntimeError, "cleared"),
    ]:
        with pytest.raises(error, match=cause):
            call()
    buffer.extend(pick(DATA, slice(4)))
    sampler.update([49, 51], [9, 0])
    for each in sampler, copy.deepcopy(sampler):
        batch, ids, _ = each.sample(200)
        assert ids.unique().tolist() == [50, 52, 53]
        assert_same_items(
            batch["obs"], pick(DATA["obs"], ids - 50) | {"state": ((ids - 50) / 4 - 1) / 2}
        )
    assert buffer.mean_std("id")[0] == 1.5


@pytest.mark.parametrize("backend", ["native", "numpy", "torch"])
def test_each_field_has_its_own_offsets(backend):
    offsets = {"id": range(-1, 3), "obs": [-1, 0], "next_obs": {"pixels": 1}, "half": [], "done": 0}
    batch, is_pad = filled(backend=backend).get_around([20, 24, 28, 49], offsets)
    # In the stream of even ids, 20 is the oldest and 26 ends an episode. 49 is the newest.
    ids = torch.tensor([[20, 20, 22, 24], [22, 24, 26, 26], [28, 28, 30, 32], [47, 49, 49, 49]])
    pads = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 1, 1]]).bool()
    places = {"half": slice(0), "obs": slice(2), "id": slice(4), "next_obs": 2, "done": 1}
    assert_same_items(batch, {key: pick(DATA[key], ids[:, at]) for key, at in places.items()})
    masks = {key: pads[:, at] for key, at in places.items()}
    masks |= {key: dict.fromkeys(DATA[key], masks[key]) for key in ("obs", "next_obs")}
    assert_same_items(is_pad, masks)


def test_anchors_are_uniform_over_all_items():
    batch, is_pad = filled().sample_around(6000, {"id": [-(2**63), 0, 2**63 - 1]}, boundary=None)
    first, anchors, last = batch["id"].T
    assert_drawn_in_proportion(anchors - 20, np.ones(30))
    assert torch.equal(anchors, filled().sample(6000, "id")["id"])
    assert torch.equal(first, 20 + anchors % 2)
    assert torch.equal(last, 48 + anchors % 2)
    assert is_pad["id"].sum(0).tolist() == [6000, 0, 6000]


def test_offsets_take_anchors_of_any_shape_and_bare_items():
    buffer = TensorBuffer(9)
    buffer.extend(torch.arange(5))
    for ids, expected in (4, [3, 4]), ([[0], [2]], [[[0, 1]], [[1, 3]]]), ([], []):
        assert buffer.get_around(ids, [-1, 1], None)[0].tolist() == expected


@pytest.mark.parametrize(
    ("offsets", "boundary", "error", "cause"),
    [
        ({"action": 0}, "done", ValueError, "no field 'action'"),
        ({}, "done", ValueError, "empty dict"),
        ({"obs": 0, "obs/state": 1}, "done", ValueError, "'obs/state' twice"),
        ({"id": [0.5]}, "done", TypeError, "offsets of 'id' are a whole number"),
        ({"id": [[0]]}, "done", TypeError, "offsets of 'id' are a whole number"),
        ([0, 1], "done", TypeError, "offsets is a dict"),
        ({"id": 0}, "ends", ValueError, "boundary='ends' must name a field"),
    ],
)
def test_wrong_offsets_use_up_no_draws(offsets, boundary, error, cause):
    buffer = filled()
    with pytest.raises(error, match=cause):
        buffer.sample_around(4, offsets, boundary)
    assert_same_items(buffer.sample(9), filled().sample(9))
