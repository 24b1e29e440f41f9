"""Other processes use a shared TensorBuffer as its owner does."""

import copy
import inspect
import os
import pickle
from collections import namedtuple
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from oracle import assert_same_bits
from processes import METHODS, Child, allow_forks, in_child
from torchxb import PrioritizedSampler, TensorBuffer, Windows
from torchxb._sharing import channel
from torchxb._tensor import owner
from toys import sprite_stacks

pytestmark = allow_forks

FILMS = [sprite_stacks(201, seed=actor) for actor in range(3)]


def steps(actor, times):
    """Transitions that follow from their actor and time, in episodes of 20."""
    times = np.asarray(times)
    film = FILMS[actor]
    own = {"actor": np.full_like(times, actor), "time": times, "done": times % 20 == 19}
    return {"obs": film[times], "next_obs": film[times + 1], **own}


def assert_exact(batch):
    actors, times = batch["actor"].numpy(), batch["time"].numpy()
    assert_same_bits(batch["obs"].numpy(), np.stack(FILMS)[actors, times])
    assert_same_bits(batch["next_obs"].numpy(), np.stack(FILMS)[actors, times + 1])


def handle_to(buffer):
    """What a multiprocessing queue would deliver. It is a handle even in the owner's process."""
    return pickle.loads(ForkingPickler.dumps(buffer))


def act(buffer, actor):
    ids = [buffer.add(steps(actor, time), actor) for time in range(30)]
    for time in range(30, 100, 7):
        ids += buffer.extend(steps(actor, range(time, time + 7)), actor)
    return ids


@pytest.mark.parametrize("method", METHODS)
def test_actors_and_the_owner_fill_one_buffer(method):
    buffer = TensorBuffer(1000, streams=3).share()
    children = [Child(act, buffer, actor, method=method) for actor in (1, 2)]
    ids = [act(buffer, 0), *(child.result() for child in children)]
    assert sorted(np.concatenate(ids)) == list(buffer.ids) == list(range(300))
    for actor, own in enumerate(ids):
        assert_same_bits(
            buffer.get(own), {k: torch.tensor(v) for k, v in steps(actor, range(100)).items()}
        )
    windows = buffer.sample_sequences(64, 20)
    assert_exact(windows)
    assert (windows["actor"].diff() == 0).all()
    assert (windows["time"] % 20 == torch.arange(20)).all()


def read_in_every_way(buffer, sampler):
    buffer.seed(5)
    sampler.update(torch.tensor([20, 21]), torch.tensor([9.0, 0.0], requires_grad=True))
    return [
        (len(buffer), buffer.ids, repr(buffer), buffer.capacity, buffer.streams, sampler.alpha),
        buffer.sample(8),
        buffer.sample(0),
        buffer.sample(8, {"obs": 0, "half": 0}.keys(), return_ids=True),
        buffer.sample_sequences(4, 5, return_ids=True),
        buffer.sample_around(4, {"obs": [-1, 0], "time": range(30)}),
        buffer.get_around([[30, 31]], {"next_obs": 2}),
        buffer.get(torch.tensor([25, 99]), "obs"),
        buffer[3],
        buffer[-5:],
        buffer.__getitems__([1, 2]),
        list(buffer.minibatches(30, return_ids=True)),
        list(buffer.episodes()),
        buffer.mean_std("time"),
        buffer.stats().raw_bytes,
        sampler.sample(8),
        sampler.sample_sequences(4, 3),
        buffer.converted(10)[:],
        list(Windows(buffer, {"obs": [0, 1]}).__getitems__([0, 19])),
    ]


@pytest.mark.parametrize("method", METHODS)
def test_a_handle_reads_what_an_unshared_buffer_gives(method):
    def filled():
        buffer = TensorBuffer(80, seed=0)
        buffer.extend(
            steps(0, range(100)) | {"half": torch.arange(20_000).view(100, 200).bfloat16()}
        )
        buffer.normalize("obs", 3.0, 2.0)
        return buffer

    shared, alone, untouched = filled().share(), filled(), filled()
    # The owner has no reference to this sampler once the child has started.
    got = in_child(read_in_every_way, shared, PrioritizedSampler(shared, 0.5), method=method)
    expected = read_in_every_way(alone, PrioritizedSampler(alone, 0.5))
    assert got[0] == expected[0]
    torch.testing.assert_close(got[1:], expected[1:], rtol=0, atol=0)
    assert_same_bits(shared.sample(8, "time"), untouched.sample(8, "time"))


def test_every_public_method_is_marked_or_needs_no_items():
    """A method that was left unmarked would see a handle's own, empty buffer."""
    here = {
        TensorBuffer: "add extend streams device seed share minibatches __getitems__",
        PrioritizedSampler: "buffer",
    }
    for cls, names in here.items():
        unmarked = set()
        for name, member in inspect.getmembers(cls):
            function = member.fget if isinstance(member, property) else member
            is_public = not name.startswith("_") or "item" in name or name == "__len__"
            if is_public and inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
                unmarked.add(name)
        assert unmarked == set(names.split())


def test_a_handle_changes_the_owner_s_items_and_settings(tmp_path):
    buffer = TensorBuffer(50).share()
    buffer.extend(steps(0, range(10)))

    def change():
        buffer.update([1, 2], steps(1, [7, 8]))
        buffer[3] = steps(2, 9)
        buffer.max_bytes = 1e9
        os.chdir(tmp_path)
        buffer.save("saved")
        return buffer.max_bytes

    assert in_child(change) == buffer.max_bytes == 10**9
    for each in buffer, TensorBuffer.load(tmp_path / "saved"):
        assert each[:5]["time"].tolist() == [0, 7, 8, 9, 4]
        assert_exact(each[:])
    in_child(buffer.clear)
    assert len(buffer) == 0


def test_a_handle_is_refused_as_the_owner_would_be():
    buffer = TensorBuffer(100, streams=2, max_bytes=1e6).share()
    handle = handle_to(buffer)
    with pytest.raises(ValueError, match="empty"):
        handle.sample(1)
    with pytest.raises(ValueError, match="stream 2 is out of range"):
        handle.add({"other": 1}, 2)
    with pytest.raises(MemoryError, match="max_bytes"):
        handle.extend({"other": np.random.rand(100, 4000)})
    assert list(handle.extend([])) == []
    buffer.add(steps(0, 0))  # None of those has fixed the fields.
    with pytest.raises(ValueError, match="the first item fixed the fields"):
        handle.add({"other": 1})
    with pytest.raises(IndexError, match="no item has the id 1"):
        handle.get(1)
    assert list(handle.extend(steps(0, np.arange(0)))) == []
    assert handle.extend(steps(0, range(1, 151))) == range(1, 151)
    assert buffer[:]["time"].tolist() == list(range(51, 151))
    assert_exact(buffer[:])


def test_containers_and_text_travel():
    step = namedtuple("step", "obs task")
    buffer = TensorBuffer(None).share()
    buffer.add(step(FILMS[0][0], "lift"))

    def use():
        buffer.add(step(FILMS[0][1], None))
        buffer.extend([step(FILMS[0][time], "push") for time in (2, 3)])
        buffer[0] = step(FILMS[0][0], "drop")
        buffer.end_episodes()
        batch, is_pad = buffer.get_around([1], {"obs": [-1, 0], "task": [0, 1]})
        assert type(batch) is type(is_pad) is type(buffer.__getitems__([2])[0]) is step
        return batch.task, is_pad.obs.tolist(), buffer[1].task, buffer.capacity

    assert in_child(use) == ([[None, "push"]], [[True, False]], None, None)
    assert buffer[:].task == ["drop", None, "push", "push"]
    assert_same_bits(buffer[:].obs.numpy(), FILMS[0][:4])


def test_filtered_frames_reach_a_directory_from_a_fork(tmp_path):
    def scaled(actor):
        return (FILMS[actor][:40] / 255).astype(np.float32)

    buffer = TensorBuffer(200, directory=tmp_path).share()
    buffer.extend(scaled(0))
    read = in_child(lambda: [buffer.extend(scaled(1)), buffer[:].numpy()][1])
    buffer.extend(scaled(2))
    assert_same_bits(buffer[:].numpy(), np.concatenate([read, scaled(2)]))
    assert_same_bits(read, np.concatenate([scaled(0), scaled(1)]))
    assert buffer.stats().fields["item"].filter == "table"


def test_a_field_widens_whoever_gives_the_fraction():
    buffer = TensorBuffer(10).share()
    first, second = handle_to(buffer), handle_to(buffer)
    for writer, reward in (first, 0), (second, 1), (first, 0.5), (second, 2), (buffer, 0.25):
        writer.add({"reward": reward})
    assert second[:]["reward"].tolist() == [0, 1, 0.5, 2, 0.25]


def test_a_handle_follows_a_state_that_the_owner_loads():
    buffer, other = TensorBuffer(10).share(), TensorBuffer(10, codec="plain")
    handle = handle_to(buffer)
    handle.add(steps(0, 0))
    other.add(steps(1, 5))
    buffer.load_state_dict(other.state_dict())
    handle.add(steps(0, 1))
    assert handle[:]["time"].tolist() == buffer[:]["time"].tolist() == [5, 1]
    assert_exact(buffer[:])
    buffer.load_state_dict(TensorBuffer(10, streams=3).state_dict())
    handle.add({"other": 1}, stream=2)
    assert (buffer[0], handle.streams) == ({"other": 1}, 3)


def test_a_handle_that_is_made_while_another_reads_gets_the_owner_s_generator(monkeypatch):
    buffer, made = TensorBuffer(1000, seed=0).share(), []
    buffer.extend(np.arange(1000))
    reader, expected, pack = handle_to(buffer), handle_to(buffer).sample(8), owner.pack
    monkeypatch.setattr(owner, "pack", lambda *args: made.append(handle_to(buffer)) or pack(*args))
    reader.sample(8)
    assert torch.equal(made[0].sample(8), expected)


def test_a_sampler_that_a_handle_makes_lives_with_the_items():
    buffer = TensorBuffer(10).share()

    def learn():
        sampler = PrioritizedSampler(buffer)
        sampler.update(buffer.extend(np.arange(4)), [0, 0, 1, 0])
        return in_child(lambda: sampler.sample(20)[0].tolist())

    assert in_child(learn) == [2] * 20


def test_forks_draw_their_own_batches_and_a_seeded_run_repeats():
    def run():
        buffer = TensorBuffer(1000, seed=0).share()
        buffer.extend(np.arange(1000))
        twice = lambda: [tuple(buffer.sample(8).tolist()) for _ in range(2)]  # noqa: E731
        return in_child(twice) + in_child(twice) + twice()

    draws = run()
    assert len(set(draws)) == 6
    assert run() == draws


class Counting(TensorBuffer):
    added = 0

    def add(self, item, stream=None):
        self.added += 1
        return super().add(item * 2, stream)


def test_a_subclass_s_methods_and_attributes_are_each_process_s_own():
    buffer = Counting(10).share()
    buffer.add(1)
    handle = handle_to(buffer)
    handle.add(2)
    assert (buffer.added, handle.added, buffer[:].tolist()) == (1, 2, [2, 4])


def test_pickle_and_deepcopy_give_a_copy():
    buffer = TensorBuffer(10).share()
    buffer.add(1)
    for original in buffer, handle_to(buffer):
        for copied in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
            copied.add(2)
            assert (copied[:].tolist(), len(buffer)) == ([1, 2], 1)
    assert buffer.share() is buffer


def test_only_compressed_bytes_travel(monkeypatch):
    buffer, sizes, dumps = TensorBuffer(200).share(), [], channel.dumps
    handle, ask = handle_to(buffer), channel.Channel.ask

    def measuring(self, *request):
        reply = ask(self, *request)
        sizes.append(len(dumps(request)) + len(dumps(reply)))
        return reply

    monkeypatch.setattr(channel.Channel, "ask", measuring)
    for action in (
        lambda: handle.extend(steps(0, range(50))),
        lambda: handle.sample(50),
        lambda: handle.update(range(50), steps(1, range(50))),
    ):
        sizes.clear()
        action()
        assert 50 * 50 < sum(sizes) < 50 * 56_448 / 10


@pytest.mark.parametrize("streams", [1, 3])
def test_frames_stay_shared_when_writers_alternate_step_by_step(streams):
    buffer, alone = TensorBuffer(600, streams=streams).share(), TensorBuffer(600, streams=3)
    writers = buffer, handle_to(buffer), handle_to(buffer)
    for time in range(200):
        for actor, writer in enumerate(writers):
            writer.add(steps(actor, time), actor % streams)
            alone.add(steps(actor, time), actor)
    assert_exact(buffer[:])
    assert buffer.stats().held_bytes < 1.2 * alone.stats().held_bytes


def test_writers_that_alternate_in_mid_episode_get_no_windows():
    buffer = TensorBuffer(100).share()
    first, second = handle_to(buffer), handle_to(buffer)
    first.extend(steps(0, range(20)))
    second.extend(steps(1, range(5)))  # It never comes back, so its episode ends there.
    first.extend(steps(0, range(20, 25)))
    assert [len(ids) for ids in buffer.episodes()] == [20, 5, 5]
    buffer.extend(steps(2, range(5)))
    first.extend(steps(0, range(25, 30)))
    for reader in buffer, second:
        with pytest.raises(ValueError, match="streams"):
            reader.sample_sequences(4, 2)
    assert_exact(second.sample(50))


def test_a_handle_ends_only_its_own_episodes():
    buffer = TensorBuffer(100, streams=2).share()
    first, second, third = (handle_to(buffer) for _ in range(3))
    first.extend(np.arange(3), 0)
    second.extend(np.arange(2), 1)
    third.extend(np.arange(4), 0)
    first.end_episodes()
    second.extend(np.arange(2), 1)
    third.extend(np.arange(1), 0)
    third.end_episodes()
    first.extend(np.arange(6), 0)
    assert [len(ids) for ids in buffer.episodes()] == [3, 4, 5, 6]
