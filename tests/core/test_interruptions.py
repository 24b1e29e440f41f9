"""Ctrl-C, signal handlers, threads and forks never see, or leave, half of an add."""

import itertools
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from gymnasium import spaces

from goals import goal_env
from oracle import assert_same_bits, contents
from torchxb import TensorBuffer
from torchxb.sb3 import HerReplayBuffer, ReplayBuffer, RolloutBuffer
from toys import image_space, noise
from twins import ACTIONS


class Numbered:
    """Step `n` has `n` in every column, so a row shows whether it is whole and which one it is."""

    def __init__(self, frame_bytes, scan_bytes=300):
        self.frames, self.scan_bytes = noise(64 + 4, frame_bytes), scan_bytes
        image, scan = image_space(4, frame_bytes), image_space(scan_bytes)
        self.space = spaces.Dict(image=image, scan=scan, count=spaces.Discrete(1 << 30))

    def observations(self, numbers):
        numbers = np.asarray(numbers, np.int64)
        return {
            "image": self.frames[(numbers[:, None] + np.arange(4)) % 64],
            "scan": np.repeat(numbers.astype(np.uint8)[:, None], self.scan_bytes, axis=1),
            "count": numbers[:, None],
        }

    def add(self, buffer, number):
        obs, value = self.observations([number]), np.array([number])
        if isinstance(buffer, RolloutBuffer):
            buffer.add(obs, value, value, value, value, value)
        else:
            buffer.add(obs, self.observations([number + 1]), value, value, value, [{}])

    def steps_in(self, buffer):
        """The numbers of the live rows, each of which must be whole."""
        rows = contents(buffer)
        assert 0 <= buffer.pos < buffer.buffer_size + isinstance(buffer, RolloutBuffer)
        live = np.s_[: buffer.size(), 0]
        numbers = rows["actions"][live][:, 0]
        for name, ahead in (("observations", 0), ("next_observations", 1)):
            for key, column in rows.get(name, {}).items():
                assert_same_bits(column[live], self.observations(numbers + ahead)[key], key)
        for name in {"rewards", "dones", "values", "log_probs"} & set(rows):
            assert rows[name][live].tolist() == numbers.tolist()
        return numbers.tolist()

    def check_batch(self, batch):
        numbers = batch.actions.numpy()[:, 0]
        for side, ahead in ((batch.observations, 0), (batch.next_observations, 1)):
            arrays = {key: tensor.numpy() for key, tensor in side.items()}
            assert_same_bits(arrays, self.observations(numbers + ahead))
        assert batch.rewards[:, 0].tolist() == batch.dones[:, 0].tolist() == numbers.tolist()


@contextmanager
def at_each_point(action):
    """Calls `action` wherever a signal handler could run in torchxb: at a line, or after a call."""

    def is_ours(frame):
        return frame.f_globals.get("__name__", "").startswith("torchxb")

    def trace(frame, event, _):
        if event == "line":
            action()
        return trace if is_ours(frame) else None

    def profile(frame, event, _):
        if event == "c_return" and is_ours(frame):
            action()

    earlier = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.settrace(earlier[0])
        sys.setprofile(earlier[1])


def ctrl_c_at(point):
    points = itertools.count()

    def action():
        if next(points) == point:
            raise KeyboardInterrupt

    return at_each_point(action)


def interrupt_everywhere(our_class, step, stride=1, scan_bytes=300, **options):
    """Stops add number `step` at each of its points in turn."""
    numbered, rows = Numbered(80, scan_bytes), 3 if our_class is ReplayBuffer else 4
    for point in itertools.count(0, stride):
        buffer = our_class(rows, numbered.space, ACTIONS, **options)
        for number in range(1, step):
            numbered.add(buffer, number)
        before = numbered.steps_in(buffer)
        with suppress(KeyboardInterrupt):
            with ctrl_c_at(point):
                numbered.add(buffer, step)
            assert point > 50
            return
        after = numbered.steps_in(buffer)
        assert set(after) <= {*before, step}
        assert set(sorted(before)[len(before) == buffer.buffer_size :]) <= set(after)
        assert numbered.steps_in(pickle.loads(pickle.dumps(buffer))) == after
        if isinstance(buffer, RolloutBuffer):
            buffer.reset()
        # The interrupted step comes again: it must not be taken for one that is stored.
        following = list(range(step, step + buffer.buffer_size))
        for number in following:
            numbered.add(buffer, number)
        assert sorted(numbered.steps_in(buffer)) == following


def test_ctrl_c_during_an_add_over_an_old_row():
    interrupt_everywhere(ReplayBuffer, step=4, stride=3)


@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
def test_ctrl_c_when_one_compressed_field_lets_one_call_do_it_all(our_class):
    interrupt_everywhere(our_class, step=4, scan_bytes=3)


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, 3, 4])
@pytest.mark.parametrize("our_class", [ReplayBuffer, RolloutBuffer])
def test_ctrl_c_at_every_point_of_an_add(our_class, step):
    interrupt_everywhere(our_class, step)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"backend": "numpy"}, {"codec": "lz4"}], ids=str)
def test_ctrl_c_with_other_kernels(options):
    interrupt_everywhere(ReplayBuffer, step=4, **options)


def test_ctrl_c_again_and_again_while_pages_come_and_go(backend):
    numbered = Numbered(30_000)
    buffer = ReplayBuffer(3, numbered.space, ACTIONS, backend=backend, codec="none")
    for number in range(1, 200):
        points = itertools.count()
        with at_each_point(points.__next__):
            numbered.add(buffer, 2 * number)
        with suppress(KeyboardInterrupt), ctrl_c_at(np.random.randint(next(points))):
            numbered.add(buffer, 2 * number + 1)
        assert 2 * number in numbered.steps_in(buffer)
    numbered.steps_in(pickle.loads(pickle.dumps(buffer)))


def test_a_signal_handler_may_save_at_any_point(backend):
    numbered, saves = Numbered(80), []
    buffer = ReplayBuffer(2, numbered.space, ACTIONS, backend=backend)
    numbered.add(buffer, 1)
    with at_each_point(lambda: saves.append(pickle.dumps(buffer))):
        numbered.add(buffer, 2)
        numbered.add(buffer, 3)
    seen = {tuple(numbered.steps_in(pickle.loads(save))) for save in set(saves)}
    assert seen | {(3, 2)} == {(1,), (1, 2), (3, 2)}


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("options", [{}, {"codec": "zstd"}, {"backend": "numpy"}], ids=str)
def test_threads_add_while_others_sample_and_save(options):  # lerobot 3372
    numbered, stop = Numbered(5000), threading.Event()
    buffer = ReplayBuffer(4, numbered.space, ACTIONS, "cpu", **options)
    numbered.add(buffer, 1)

    def write(first):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(first)):
            numbered.add(buffer, number)

    def sample():
        batches = [buffer.sample(8) for _ in range(60)]
        for batch in batches:
            numbered.check_batch(batch)
        return {number for batch in batches for number in batch.actions.flatten().tolist()}

    def save():
        for _ in range(15):
            numbered.steps_in(pickle.loads(pickle.dumps(buffer)))

    with ThreadPoolExecutor(5) as pool:
        writers = [pool.submit(write, first) for first in (2, 1_000_000)]
        try:
            seen = set()
            while len(seen) < 12 and not any(writer.done() for writer in writers):
                *samplers, saver = map(pool.submit, (sample, sample, save))
                seen.update(*(sampler.result() for sampler in samplers))
                saver.result()
        finally:
            stop.set()
        for writer in writers:
            writer.result()


def in_a_fork(action):
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a deadlock
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
beside_threads = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@forks
@beside_threads
def test_a_forked_child_has_a_buffer_of_its_own():
    numbered = Numbered(30_000)
    buffer = ReplayBuffer(3, numbered.space, ACTIONS, "cpu")
    for number in (1, 2):
        numbered.add(buffer, number)
    batches = [buffer.sample(64)]  # large enough for pooled memory, and for any worker threads

    def child():
        batches.pop().observations["image"].numpy().fill(0)
        for number in (10, 11, 12):
            numbered.add(buffer, number)
            numbered.check_batch(buffer.sample(64))

    in_a_fork(child)
    numbered.check_batch(batches[0])
    numbered.add(buffer, 3)
    assert numbered.steps_in(buffer) == [1, 2, 3]


@forks
@beside_threads
def test_a_fork_while_another_thread_is_inside_an_add(backend, monkeypatch):
    armed, inside, compress = threading.Event(), threading.Event(), zlib.compressobj

    def slow_compress(*args, **kwargs):
        if armed.is_set() and not inside.is_set():
            inside.set()
            time.sleep(0.3)
        return compress(*args, **kwargs)

    monkeypatch.setattr(zlib, "compressobj", slow_compress)
    numbered = Numbered(80)
    buffer = RolloutBuffer(9, numbered.space, ACTIONS, "cpu", codec="gzip", backend=backend)
    for number in (1, 2, 3):
        numbered.add(buffer, number)

    def child():
        numbered.add(buffer, 4)
        assert numbered.steps_in(buffer)[-1] == 4

    armed.set()
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(numbered.add, buffer, 4)
        assert inside.wait(60)
        in_a_fork(child)
        adding.result()
    assert numbered.steps_in(buffer) == [1, 2, 3, 4]


def each_interruption(make, act):
    """A new buffer for each point at which `act` can be stopped."""
    for point in itertools.count():
        buffer = make()
        with suppress(KeyboardInterrupt):
            with ctrl_c_at(point):
                act(buffer)
            assert point > 20
            return
        yield buffer


@pytest.mark.parametrize("item_bytes", [1, 300])
def test_ctrl_c_keeps_a_full_tensor_buffer_in_order(item_bytes):
    items = np.repeat(np.arange(7, dtype=np.uint8)[:, None], item_bytes, axis=1)

    def make():
        buffer = TensorBuffer(5)
        buffer.extend(items[:5])
        return buffer

    outcomes = {
        tuple(b[:][:, 0].tolist()) for b in each_interruption(make, lambda b: b.extend(items[5:]))
    }
    assert outcomes == {(0, 1, 2, 3, 4), (2, 3, 4, 5, 6)}


@pytest.mark.parametrize(
    "act",
    [
        lambda buffer: buffer.extend(numbered_items([7, 8]), stream=1),
        lambda buffer: buffer.update([4, 1], numbered_items([7, 8])),
        lambda buffer: buffer.clear(),
    ],
    ids=["naming a stream", "update", "clear"],
)
def test_ctrl_c_leaves_a_tensor_buffer_as_it_was_or_as_it_would_be(act):
    def make():
        buffer = TensorBuffer(5, streams=2)
        buffer.extend(numbered_items(range(6)))
        return buffer

    def state(buffer):
        batch, _ = buffer.get_around(buffer.ids, {"obs": 0, "number": [0, 1]}, None)
        return buffer.ids, str(batch["obs"][:, 0].tolist()), str(batch["number"].tolist())

    after = make()
    act(after)
    assert set(map(state, each_interruption(make, act))) == {state(make()), state(after)}


def numbered_items(numbers):
    return {"obs": np.repeat(np.uint8(numbers)[:, None], 300, axis=1), "number": np.int64(numbers)}


def test_ctrl_c_keeps_hers_episodes_apart():
    env = goal_env("points", n_envs=1)
    obs = env.reset()

    def add(buffer, done):
        buffer.add(obs, obs, np.zeros(1), np.zeros(1), np.array([done]), [{}])

    def make():
        buffer = HerReplayBuffer(4, env.observation_space, env.action_space, env)
        for done in False, True, False, True, False:
            add(buffer, done)
        return buffer

    outcomes = {
        (buffer.pos, *buffer.ep_length[:, 0], *buffer._current_ep_start)
        for buffer in each_interruption(make, lambda buffer: add(buffer, True))
    }
    assert outcomes == {(1, 0, 0, 2, 2, 0), (2, 2, 2, 2, 2, 2)}
