"""The device path inside real programs: compiled, captured, forked, or with tensors to add."""

import ctypes
import gc

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import simulation
import torchxb
from oracle import assert_same_bits
from processes import allow_forks, in_child
from torchxb._delivery.device import choice, pinning
from torchxb._delivery.download import on_host
from torchxb._tensor.buffer import ring_of
from torchxb.sb3 import PrioritizedReplayBuffer, ReplayBuffer, RolloutBuffer
from toys import noise, sprite_stacks, toy_env, transitions
from twins import rollout_step

FRAMES = sprite_stacks(6, (20, 20))


def holding(items=FRAMES, **options):
    buffer = torchxb.TensorBuffer(len(items), **{"device": "cuda", "seed": 0, **options})
    buffer.extend(items)
    return buffer


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_a_first_sample_under_torch_compile_leaves_the_back_end_sound(afresh, monkeypatch):
    monkeypatch.setattr("torchxb._delivery.delivery.require", lambda *_: None)  # as with "auto"
    buffer, twin = holding(device="cpu", backend="torch"), holding(device="cpu")
    graphs = []
    step = torch.compile(
        lambda size: buffer.sample(size) + 1, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for size in range(2, 14):
        assert_same_bits(step(size), twin.sample(size) + 1)
    assert list(choice._problems.values()) == [None]
    assert not any("cumsum" in graph.code for graph in graphs), "the kernels were traced"


@pytest.mark.parametrize("is_first", [True, False])
def test_sampling_into_a_cuda_graph_is_refused_and_harms_nothing(machine, is_first):
    buffer = holding()
    if not is_first:
        buffer.sample(2)
    machine.count_afresh()
    machine.is_capturing = True
    with pytest.raises(RuntimeError, match=r"CUDA graph.*sample outside the graph"):
        buffer.sample(2)
    assert not machine.uploads
    machine.is_capturing = False
    assert_same_bits(buffer[:].cpu().numpy(), FRAMES)
    assert buffer.stats().fields["item"].backend == "triton"


@pytest.mark.parametrize(
    "reason", ["native", "torch", "resident", "gzip", "ROCm", "old Triton", "rollout"]
)
def test_no_page_is_pinned_that_no_kernel_will_fetch(machine, monkeypatch, reason):
    monkeypatch.setattr(torch.version, "hip", "7.0" if reason == "ROCm" else None)
    monkeypatch.setattr(pinning, "device_address", lambda at: pytest.fail("libcudart was asked"))
    if reason == "old Triton":
        monkeypatch.setattr("triton.__version__", "3.0.0")
    if reason == "rollout":
        env = toy_env("grey")
        buffer = RolloutBuffer(2, env.observation_space, env.action_space, "cuda", n_envs=2)
        buffer.add(*rollout_step(env.reset()))
        assert not machine.pins
        return
    options = {"resident": {"storage": "device"}, "gzip": {"codec": "gzip"}}.get(reason, {})
    buffer = holding(backend=reason if reason in ("native", "torch") else "auto", **options)
    assert not machine.pins
    if reason != "gzip":
        assert_same_bits(buffer[:].cpu().numpy(), FRAMES)


def test_pages_past_the_limit_of_all_buffers_together_are_staged(machine, monkeypatch):
    gc.collect()
    monkeypatch.setattr(pinning, "most_pinned_bytes", lambda: 3 << 19)
    frames = noise(100, 100, 100)
    buffers = [holding(frames) for _ in range(2)]
    assert machine.locked_bytes == 3 << 19
    assert_same_bits([buffer[:].cpu().numpy() for buffer in buffers], [frames] * 2)


@pytest.mark.parametrize("how", ["del", "cycle", "clear"])
@pytest.mark.parametrize("size", [1 << 25, pytest.param(1 << 30, marks=pytest.mark.slow)])
def test_pinned_memory_is_given_back(machine, how, size):
    buffer, frames = (
        torchxb.TensorBuffer(size >> 14, device="cuda", codec="none"),
        noise(512, 128, 128),
    )
    for _ in range(size // frames.nbytes):
        buffer.extend(frames)
    buffer.sample(4)
    assert machine.locked_bytes >= size
    if how == "clear":
        buffer.clear()
    else:
        buffer.itself = buffer if how == "cycle" else None
        del buffer
        gc.collect()
    assert machine.locked_bytes < size / 20


def test_a_huge_batch_is_staged_in_pageable_memory(machine):
    buffer = holding(frames := noise(2, 1000, 1000), backend="native")
    assert_same_bits(buffer[[0, 1] * 19][-2:].cpu().numpy(), frames)
    assert machine.locked_bytes < 1 << 20
    for _ in range(2):  # The first of these finds that the buffer is now far too large.
        machine.count_afresh()
        buffer[0]
    assert machine.syncs == 0


@allow_forks
@pytest.mark.parametrize("options", [{"pin_memory": False}, {"storage": "device"}], ids=str)
def test_a_forked_child_reads_on_the_cpu_and_leaves_cuda_alone(machine, options):
    def on_the_cpu():
        buffer.device = "cpu"
        buffer.extend(FRAMES[::-1])
        return buffer[:].numpy()

    buffer = holding(**options)
    buffer.sample(2)
    assert_same_bits(in_child(on_the_cpu), FRAMES[::-1])


@allow_forks
def test_a_buffer_with_pinned_pages_can_be_shared(machine):
    def read_and_add():
        read, held = buffer[:].numpy(), len(machine.pinned)
        buffer.extend(FRAMES[::-1])
        gc.collect()
        assert len(machine.pinned) == held == pinned, (
            "the child freed pinned memory, or pinned more"
        )
        return read

    buffer = holding().share()
    buffer.sample(2)  # This is still in flight at the fork.
    gc.collect()  # what the self-checks pinned
    pinned = len(machine.pinned)
    assert_same_bits(in_child(read_and_add), FRAMES)
    machine.count_afresh()
    assert_same_bits(buffer[:].cpu().numpy(), FRAMES[::-1])
    assert machine.fetches == 1


@pytest.mark.parametrize(("cuda", "soname"), [("11.8", "11.0"), ("12.4", "12"), ("13.0", "13")])
def test_the_cuda_runtime_is_asked_for_by_its_own_name(linux, afresh, monkeypatch, cuda, soname):
    def absent(name):
        raise OSError(f"no {name}")

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(ctypes, "CDLL", absent)
    with pytest.warns(RuntimeWarning, match=rf"\(no libcudart\.so\.{soname}\)"):
        assert pinning._runtime_function.__wrapped__() is None


def test_nested_tensors_come_to_the_host_with_one_wait(machine):
    item = {"obs": torch.rand(3, 4), "more": ({"a": torch.arange(3)}, [torch.ones(2), 5]), "b": "c"}
    there = tree_map_only(torch.Tensor, lambda t: t.to("cuda:1"), item)
    machine.count_afresh()
    here = on_host(there)
    assert machine.syncs == 1
    assert here.pop("b") == item.pop("b")
    assert here["more"][1].pop() == item["more"][1].pop()
    assert_same_bits(here, item)
    assert machine.syncs == 1


@pytest.mark.parametrize("front", ["add", "extend", "replay", "rollout"])
def test_adding_cuda_tensors_waits_once_and_before_the_lock(machine, monkeypatch, front):
    env = toy_env("grey")
    *step, infos = next(iter(transitions(env, 1)))
    obs, next_obs, action, reward, done = (torch.as_tensor(value).to("cuda") for value in step)
    spaces = env.observation_space, env.action_space
    if front == "replay":
        buffer = ReplayBuffer(8, *spaces, "cuda", n_envs=2)
        store, arguments = buffer._store, (obs, next_obs, action, reward, done, infos)
    elif front == "rollout":
        buffer = RolloutBuffer(8, *spaces, "cuda", n_envs=2)
        store, arguments = buffer._store, (obs, action, reward, done, reward, reward)
    else:
        buffer = torchxb.TensorBuffer(8, device="cuda")
        store, arguments = ring_of(buffer).table.store, [{"obs": obs, "a": action, "r": reward}]
    is_locked, wait = [], simulation.Event.synchronize
    monkeypatch.setattr(
        simulation.Event,
        "synchronize",
        lambda e: is_locked.append(store.lock._is_owned()) or wait(e),
    )
    machine.count_afresh()
    getattr(buffer, "extend" if front == "extend" else "add")(*arguments)
    assert (machine.syncs, is_locked) == (1, [False])
    stored = {"add": lambda: buffer[0]["obs"].cpu(), "extend": lambda: buffer[:]["obs"].cpu()}
    assert_same_bits(np.asarray(stored.get(front, lambda: buffer.observations[0])()), step[0])


def test_ids_and_saved_state_stay_on_the_cpu_whatever_the_default_device():
    env = toy_env("grey")
    replay = PrioritizedReplayBuffer(8, env.observation_space, env.action_space, "cpu", n_envs=2)
    for step in transitions(env, 3):
        replay.add(*step)
    with torch.device("meta"):
        buffer = holding(device="cpu")
        results = [
            buffer.extend(FRAMES),
            buffer.ids,
            buffer.sample(2, return_ids=True),
            torchxb.PrioritizedSampler(buffer).sample(2),
            replay.sample(2),
        ]
    tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
    assert len(tensors) > 10
    assert {tensor.device.type for tensor in tensors} == {"cpu"}
