"""A replay buffer gives the same batches on `CompressedStorage` as on `LazyTensorStorage`."""

import os
from functools import partial

import numpy as np
import pytest
import torch
import torchrl.data as rl
from tensordict import TensorDict, lazy_stack, tensorclass

from torchxb._store.store import Store
from torchxb.torchrl import CompressedStorage
from trajectories import Pair, assert_same, rollout


def has_segment_trees():
    try:
        return rl.PrioritizedSampler(1, 1, 1) is not None
    except RuntimeError:
        return False


# Where the extension is known to load, as in CI, this variable turns a skip into a failure.
needs_segment_trees = pytest.mark.skipif(
    not (has_segment_trees() or os.environ.get("TORCHXB_REQUIRE_TORCHRL_EXTENSION")),
    reason="TorchRL's C++ extension was built for another torch",
)
pytestmark = pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
SAMPLERS = {
    "random": rl.RandomSampler,
    "without replacement": rl.SamplerWithoutReplacement,
    "slices by id": partial(rl.SliceSampler, slice_len=4, traj_key=("collector", "traj_ids")),
    "slices by end": partial(rl.SliceSampler, slice_len=4, end_key=("next", "done")),
    "cached slices": partial(rl.SliceSampler, num_slices=3, cache_values=True),
    "slices without replacement": partial(
        rl.SliceSamplerWithoutReplacement, slice_len=3, strict_length=False
    ),
}
PRIORITIZED = {
    "prioritized": partial(rl.PrioritizedSampler, 90, 0.6, 0.4),
    "prioritized slices": partial(rl.PrioritizedSliceSampler, 90, 0.6, 0.4, slice_len=4),
}


def chunks(ndim, steps=60, length=10):
    for chunk in rollout(steps=steps).split(length, 1):
        yield chunk if ndim == 2 else chunk.reshape(-1)


@pytest.mark.parametrize("cls", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_over_two_laps(sampler, ndim, cls):
    pair = Pair(90, ndim, lambda: {"sampler": SAMPLERS[sampler]()}, cls)
    for chunk in chunks(ndim):
        pair.extend(chunk)
        pair.check()
    assert pair.ours.storage.stats().fields["pixels"].codec != "plain"


@needs_segment_trees
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # TorchRL gives NumPy its tensors.
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", PRIORITIZED)
def test_the_prioritized_samplers(sampler, ndim):
    def learn(buffer):
        batch = buffer.sample(12)
        buffer.update_tensordict_priority(batch.set("td_error", torch.rand(12) * 9))

    pair = Pair(90, ndim, lambda: {"sampler": PRIORITIZED[sampler]()})
    for chunk in chunks(ndim):
        pair.extend(chunk)
        pair.both(learn)
        pair.check()
    assert pair.ours.sample(200)["priority_weight"].unique().numel() > 1


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sample_decodes_its_own_images_and_no_others(sampler, ndim, monkeypatch):
    buffer = Pair(90, ndim, lambda: {"sampler": SAMPLERS[sampler]()}).ours
    for chunk in chunks(ndim, 20):
        buffer.extend(chunk)
    decoded, real = [], Store.tensors

    def counting(*arguments):
        tensors = real(*arguments)
        decoded.extend(len(tensor) for tensor in tensors if tensor.ndim == 4)
        return tensors

    monkeypatch.setattr(Store, "tensors", counting)
    assert buffer["next", "reward"].numel() == 60
    assert decoded == []
    batch = buffer.sample(12)
    assert decoded == [len(batch)] * 2
    assert type(batch["pixels"]) is torch.Tensor


@pytest.mark.parametrize(
    "index",
    [
        7,
        -1,
        slice(3, 30, 4),
        [5, 2, 40],
        np.array([9, -9]),
        torch.tensor(4),
        torch.tensor([[1, 2], [8, 3]]),
        torch.arange(60) % 7 == 0,
        range(2, 5),
        torch.zeros(0, dtype=torch.long),
    ],
    ids=lambda index: " ".join(str(index).split())[:25],
)
def test_reads_and_writes_at_any_index(index):
    pair = Pair(60)
    pair.extend(rollout(steps=20).reshape(-1))
    pair.both(lambda buffer: buffer.storage[index])
    other = pair.theirs.storage[:].clone()[torch.randperm(60)][index]
    pair.both(lambda buffer: buffer.storage.__setitem__(index, other))
    pair.check()


@pytest.mark.parametrize(
    "index",
    [2, (slice(None), 1), (3, 1), (torch.tensor([1, 9]), torch.tensor([2, 0])), slice(4, 8)],
    ids=str,
)
def test_the_same_in_two_dimensions(index):
    pair = Pair(60, 2)
    pair.extend(rollout(steps=20))
    pair.both(lambda buffer: buffer.storage[index])
    other = pair.theirs.storage[:].clone()[torch.randperm(20)][index]
    pair.both(lambda buffer: buffer.storage.__setitem__(index, other))
    pair.check()
    pair.both(lambda buffer: buffer[1:3])
    pair.both(lambda buffer: buffer.storage.flatten()[torch.arange(0, 60, 7)])


def test_one_step_at_a_time_a_list_and_a_lazy_stack():
    pair, steps = Pair(20, cls=rl.ReplayBuffer), rollout(1)[0].unbind(0)
    for step in steps[:25]:
        pair.both(lambda buffer, step=step: torch.tensor(buffer.add(step)))
    pair.check()
    pair.extend(list(steps[25:30]))
    pair.extend(lazy_stack(steps[30:]))
    pair.check()


def test_a_batch_larger_than_the_storage_keeps_its_end():
    buffer, steps = rl.ReplayBuffer(storage=CompressedStorage(16)), rollout(1)[0]
    buffer.extend(steps)
    assert torch.equal(buffer[:]["pixels"], steps["pixels"][-16:].roll(8, 0))


def test_a_write_may_lack_keys_or_bring_new_ones():
    pair, steps = Pair(60), rollout(1, 60)[0]
    pair.extend(steps[:20])
    later = steps[20:].set(("next", "depth"), steps["pixels"][20:] + 1).set("value", torch.ones(40))
    pair.extend(later)
    pair.check()
    assert not pair.ours[:20]["next", "depth"].any()
    pair.both(lambda buffer: buffer.storage.__setitem__(slice(0, 5), later[7].expand(5)))
    pair.both(lambda buffer: buffer.__setitem__([8, 30], later[:2].select("pixels", "action")))
    pair.check()


def test_one_item_is_broadcast_to_an_index():
    pair = Pair(40, cls=rl.ReplayBuffer)
    pair.extend(rollout(1)[0]["pixels"])
    pair.both(lambda buffer: buffer.__setitem__(slice(5, 9), buffer[30].clone()))
    pair.check()


@pytest.mark.parametrize("ndim", [1, 2])
def test_whole_trajectories_as_items(ndim):
    pair = Pair(8, ndim, lambda: {"dim_extend": 0})
    for chunk in rollout(steps=16).split(4, 1):
        pair.extend(chunk)
        pair.check(4)
    pair.both(lambda buffer: buffer[1])


@tensorclass
class Step:
    pixels: torch.Tensor
    value: torch.Tensor


PIXELS = rollout(1)[0]["pixels"]
CONTAINERS = {
    "tensor": PIXELS,
    "tuple": (PIXELS, {"a": torch.arange(40).bfloat16(), "b": [PIXELS[:, 0].float()]}),
    "tensorclass": Step(PIXELS, torch.arange(40.0), batch_size=[40]),
    "nested batch axes": TensorDict(
        agents=TensorDict(pixels=PIXELS, batch_size=[40, 4]), empty={}, batch_size=[40]
    ),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_kind_of_container_and_its_file(kind, tmp_path):
    pair = Pair(50, cls=rl.ReplayBuffer)
    for _ in range(2):
        pair.extend(CONTAINERS[kind])
        pair.check()
    pair.ours.dumps(tmp_path)
    pair.ours = rl.ReplayBuffer(storage=CompressedStorage(50))
    pair.ours.loads(tmp_path)
    pair.check()


def test_a_writer_that_chooses_its_own_places():
    pair = Pair(20, make=lambda: {"writer": rl.TensorDictMaxValueWriter(rank_key="rank")})
    torch.manual_seed(0)
    for chunk in [chunk.set("rank", torch.rand(30)) for chunk in chunks(1)]:
        pair.extend(chunk)
        pair.check()


def test_prefetching():
    def batches(buffer):
        return tuple(buffer.sample() for _ in range(8))

    def make():
        return {"prefetch": 1, "batch_size": 8, "generator": torch.Generator().manual_seed(0)}

    pair = Pair(make=make)
    pair.extend(rollout().reshape(-1)[:80])
    for ours, theirs in zip(batches(pair.ours), batches(pair.theirs), strict=True):
        assert_same(ours, theirs)


def test_threads_prefetch_while_the_ring_turns():
    steps = rollout(1, 200)[0].set("number", torch.arange(200))
    buffer = rl.TensorDictReplayBuffer(storage=CompressedStorage(30), prefetch=3, batch_size=16)
    for chunk in steps.split(5):
        buffer.extend(chunk.clone())
        batch = buffer.sample()
        assert torch.equal(batch["pixels"], steps["pixels"][batch["number"]])


def test_emptying_frees_the_frames():
    pair = Pair()
    pair.extend(rollout(steps=30).reshape(-1))
    held = pair.ours.storage.stats().held_bytes
    pair.both(lambda buffer: buffer.empty())
    assert pair.ours.storage.stats().held_bytes < held / 10
    pair.extend(rollout(steps=5).reshape(-1))
    pair.check()


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"device": "auto"}, {"codec": "zstd"}])
def test_options_and_devices(options):
    pair = Pair(make=lambda: {"sampler": SAMPLERS["cached slices"]()}, **options)
    pair.extend(rollout(steps=20).reshape(-1))
    pair.check()


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", ["slices by id", "slices by end"])
def test_with_every_field_deferred_as_on_an_accelerator(sampler, ndim, monkeypatch):
    monkeypatch.setattr("torchxb.torchrl._views._can_be_viewed", lambda *_: False)
    pair = Pair(90, ndim, lambda: {"sampler": SAMPLERS[sampler]()})
    for chunk in chunks(ndim, length=20):
        pair.extend(chunk)
        pair.both(lambda buffer: buffer.set_at_("action", torch.tensor(7), 3) and None)
        pair.check()


DEVICES = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


@pytest.mark.parametrize("device", [name for name, is_there in DEVICES.items() if is_there])
@pytest.mark.parametrize("sampler", ["random", "slices by id"])
def test_on_an_accelerator(device, sampler):
    pair = Pair(make=lambda: {"sampler": SAMPLERS[sampler]()}, device=device)
    storage = rl.LazyTensorStorage(90, device=device)
    pair.theirs = rl.TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler]())
    for chunk in chunks(1):
        pair.extend(chunk.to(device))
        pair.check()
