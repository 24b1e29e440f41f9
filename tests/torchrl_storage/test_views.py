"""`storage[:]` acts as the view that it is in TorchRL's own storages."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from torchxb._store.store import Store
from torchxb.torchrl import CompressedStorage
from trajectories import Pair, rollout


@pytest.fixture(params=[1, 2], ids=["ndim=1", "ndim=2"])
def pair(request):
    pair, steps = Pair(60, request.param), rollout(steps=12)
    pair.extend(steps if request.param == 2 else steps.reshape(-1))
    return pair


READS = [
    lambda x: x + 1,
    lambda x: x[2],
    lambda x: x[-3:, 1],
    lambda x: x[..., 2:5].float().mean(-1),
    lambda x: x[torch.tensor([4, 1])],
    lambda x: x[:, torch.tensor([1, 0])],
    lambda x: x[x > 100],
    lambda x: x[torch.arange(len(x)) % 2 == 0],
    lambda x: x.flatten(0, 1)[5],
    lambda x: x.transpose(0, 1).reshape(-1, 16),
    lambda x: x.transpose(-1, 0)[3],
    lambda x: x[None].expand(2, *x.shape).sum(0),
    lambda x: x.unbind(0)[3],
    lambda x: x.split(5)[1],
    lambda x: x.split([1, 15], -1)[1],
    lambda x: torch.cat([x, x]),
    lambda x: x.to("cpu", torch.int32),
    lambda x: torch.tensor(x.cpu().numpy()),
    lambda x: torch.tensor(np.asarray(x)),
    lambda x: torch.tensor(x[0].tolist()),
    lambda x: x[torch.tensor([[4], [-1]]), torch.tensor([1, 0, 1])],
    lambda x: x.index_select(0, torch.tensor([3, 3, 0])),
    lambda x: x.gather(0, (x[:2] % 7).long()),
    lambda x: x.gather(1, (x[5:7] % 3).long()),
    lambda x: x.view(-1)[1000:3000:7],
    lambda x: x.view(torch.int32)[3],
    lambda x: x.unfold(0, 3, 2),
    lambda x: x.diagonal(0, 0, -1),
    lambda x: x[5:5],
    lambda x: pickle.loads(pickle.dumps(x)),
    copy.deepcopy,
]


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_reading_a_compressed_tensor(pair, in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        for read in READS:
            pair.both(lambda buffer, read=read: read(buffer.storage[:]["pixels"]))


@pytest.mark.parametrize("key", ["pixels", ("next", "pixels"), "action"], ids=str)
def test_changes_in_place_reach_the_storage(pair, key):
    def change(buffer):
        stored = buffer.storage[:][key]
        stored[1] = 7
        stored[2:4].add_(stored[5:7])
        stored[torch.tensor([8, 6])] = stored[:2].clone()
        stored[9:, ..., None][..., :1, :].zero_()
        stored[stored == 7] = 9
        torch.add(stored[0], 1, out=stored[4])

    pair.both(change)
    pair.check()


def test_the_buffers_own_ways_to_write(pair):
    new = pair.theirs.storage[:].clone().apply(lambda x: x.flip(0))
    pair.both(lambda buffer: buffer.set_("pixels", new["pixels"]) and None)
    pair.both(lambda buffer: buffer.set_at_(("next", "pixels"), new["pixels"][:2], [3, 5]) and None)
    pair.check()
    pair.both(lambda buffer: buffer.update_(new) and None)
    pair.check()


def test_a_slice_follows_later_writes_and_a_gather_does_not(pair):
    rows = (torch.tensor([0, 1]),) * pair.ours.storage.ndim
    taken = [(b.storage[:2], b.storage[rows]) for b in (pair.ours, pair.theirs)]
    pair.both(lambda buffer: buffer.storage.__setitem__(slice(0, 2), buffer.storage[7:9].clone()))
    for ours, theirs in zip(*taken, strict=True):
        assert torch.equal(ours["pixels"], theirs["pixels"])
    taken[0][1]["pixels"].zero_()
    assert not taken[0][1]["pixels"].any()
    pair.check()


def test_only_the_rows_that_are_used_are_decoded(pair, monkeypatch):
    counts, real = [], Store.tensors
    monkeypatch.setattr(Store, "tensors", lambda *a: counts.append(a[3][0].size) or real(*a))
    pixels = pair.ours[:].reshape(-1)["pixels"] if pair.ours.storage.ndim == 1 else None
    pixels = pair.ours.storage.flatten()[:]["pixels"] if pixels is None else pixels
    assert "shape=(36, 4, 16, 16)" in repr(pixels)
    assert "pixels" in repr(pair.ours)
    pixels[3:9][1:].sum()
    pixels[[4, 2]]
    next(iter(pixels)).sum()
    rows = torch.tensor([7, 30])
    pixels[rows, 0], pixels[..., 3][rows], pixels.index_select(0, rows)
    pixels.gather(0, rows.view(2, 1, 1, 1))
    pixels[rows, 1] = 0
    assert counts == [5, 2, 1, 2, 2, 2, 2, 2]


def test_a_view_cannot_be_reshaped_in_place(pair):
    with pytest.raises(TypeError, match=r"clone\(\) it first"):
        pair.ours["pixels"].unsqueeze_(0)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.data_ptr(),
        lambda x: x.untyped_storage(),
        lambda x: x.share_memory_(),
        torch.Tensor.share_memory_,
        lambda x: x.apply_(abs),
        torch.from_dlpack,
    ],
)
def test_a_compressed_tensor_has_no_memory_to_hand_out(pair, call):
    with pytest.raises(TypeError, match=r"clone\(\) it first"):
        call(pair.ours["pixels"][1:])
    assert not pair.ours["pixels"].is_shared()


def test_torchs_own_code_gets_no_null_pointer(pair):
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(pair.ours["pixels"])


def test_views_follow_the_storage_after_one_has_moved_to_shared_memory(pair):
    pair.ours.storage["action"].share_memory_()
    new = pair.theirs.storage[:].exclude("index").apply(lambda x: x.flip(0))
    pair.both(lambda buffer: buffer.storage.__setitem__(slice(0, len(new)), new))
    pair.check()
    with pytest.raises(TypeError, match=r"clone\(\) it first"):
        pair.ours.storage[:].share_memory_()
    pair.both(lambda buffer: buffer.storage["action"].zero_())
    pair.check()


@pytest.mark.parametrize("key", ["pixels", "action"])
@pytest.mark.parametrize(
    "change",
    [
        lambda storage, key: storage[2].set_(key, storage[5][key].clone()),
        lambda storage, key: storage[np.array(2)][key].add_(1),
        lambda storage, key: storage[key].contiguous().add_(1),
        lambda storage, key: storage[key].data.add_(1),
        lambda storage, key: storage[key].view(-1)[30:].add_(1),
        lambda storage, key: TensorDict(a=storage[key][:2], b=storage[key][2:4]).add_(1),
        lambda storage, key: storage.__setitem__(4, storage[3].set(key, storage[3][key] + 1)),
    ],
)
def test_more_ways_to_write_through_a_view(pair, key, change):
    for buffer in pair.ours, pair.theirs:
        change(buffer.storage, key)
    pair.check()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.numpy().__setitem__(0, 9),
        lambda x: setattr(x, "data", x + 1),
        lambda x: x.set_(x + 1),
        lambda x: TensorDict(left=x[..., :8], right=x[..., 8:]).add_(1),
    ],
)
def test_a_write_that_cannot_be_stored_is_refused(pair, change):
    with pytest.raises(RuntimeError, match=r"clone\(\)"):
        change(pair.ours["pixels"])
    pair.check()


def test_a_view_cannot_become_another_tensors_data(pair):
    tensor = torch.zeros(3, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        tensor.data = pair.ours["pixels"]
    assert tensor.tolist() == [0, 0, 0]


def test_views_outlive_emptying(pair):
    views = {buffer: buffer[:] for buffer in (pair.ours, pair.theirs)}
    steps = pair.theirs[:].clone()
    pair.both(lambda buffer: buffer.empty())
    pair.extend(steps)
    pair.both(lambda buffer: [views[buffer][key].add_(1) for key in ("pixels", "action")] and None)
    pair.check()


def test_after_a_load_a_view_stores_or_refuses(pair):
    storage = pair.ours.storage
    view, state = storage[:], storage.state_dict()
    view["action"].zero_()
    storage.load_state_dict(state)
    pair.check()
    view["action"].add_(1)
    pair.theirs["action"].add_(1)
    with pytest.raises(RuntimeError, match=r"clone\(\)"):
        view["pixels"].zero_()
    pair.check()


@pytest.mark.parametrize("key", ["pixels", ("next", "done"), "new"])
def test_assigning_to_a_key_of_the_buffer_is_refused_and_not_lost(key):
    buffer = TensorDictReplayBuffer(storage=CompressedStorage(60))
    buffer.extend(rollout(steps=4).reshape(-1))
    steps = buffer[:].clone()
    steps[key] = torch.ones_like(steps.get(key, steps["pixels"]))
    with pytest.raises(RuntimeError, match=r"buffer\.set_\("):
        buffer[key] = steps[key]
    buffer[: len(buffer)] = steps
    assert buffer[key].all()
