"""Every buffer meets a signal, a budget or a fork in its old state or its new one."""

import gc
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from test_interruptions import at_each_point, beside_threads, ctrl_c_at, forks, in_a_fork

from oracle import assert_same_bits
from torchxb import TensorBuffer
from torchxb._core import cleaner
from torchxb.sb3 import ReplayBuffer
from toys import image_space, noise
from twins import ACTIONS

FRAMES = noise(67, 2000)


def stacks(numbers):
    return FRAMES[(np.asarray(numbers)[:, None] + np.arange(4)) % len(FRAMES)]


class Replay:
    """Adds numbered items, and lists the numbers that a buffer has, checking that each is whole."""

    new = staticmethod(lambda **options: ReplayBuffer(6, image_space(4, 2000), ACTIONS, **options))

    @staticmethod
    def add(buffer, numbers):
        (number,) = numbers
        reward, done = np.full(1, number, np.float32), np.zeros(1, bool)
        buffer.add(stacks([number]), stacks([number + 1]), np.array([number]), reward, done, [{}])

    @staticmethod
    def numbers(buffer):
        rows = np.roll(np.arange(buffer.size()), -buffer.pos if buffer.full else 0)
        numbers = buffer.actions[rows, 0, 0]
        assert buffer.rewards[rows, 0].tolist() == numbers.tolist()
        assert_same_bits(buffer.next_observations[rows, 0], stacks(numbers + 1))
        return numbers.tolist()


class Tensors:
    new = staticmethod(lambda **options: TensorBuffer(6, **options))

    @staticmethod
    def add(buffer, numbers):
        numbers = np.array(numbers)
        buffer.extend({"n": numbers, "x": stacks(numbers), "y": stacks(numbers)[:, 0]})

    @staticmethod
    def numbers(buffer):
        if not len(buffer):
            return []
        items = buffer[:]
        assert_same_bits(items["x"].numpy(), stacks(items["n"].numpy()))
        return items["n"].tolist()


class Alarm(Exception):
    pass


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no interval timer")
@pytest.mark.parametrize("max_bytes", [None, 150_000])
@pytest.mark.parametrize("kind", [Replay, Tensors])
def test_a_handler_that_raises_leaves_the_old_state_or_the_new(kind, max_bytes, request):
    # What a handler raises inside a callback of the collector, such as Hypothesis's, is lost.
    callbacks, gc.callbacks[:] = gc.callbacks.copy(), []
    request.addfinalizer(lambda: gc.callbacks.extend(callbacks))
    buffer, model, rng = kind.new(max_bytes=max_bytes), [], np.random.default_rng(0)
    armed, interrupted = False, 0

    def handler(*_):
        nonlocal armed
        if armed:
            armed = False  # The last turn's timer and this one's may both go off.
            raise Alarm

    earlier = signal.signal(signal.SIGALRM, handler)
    try:
        for number in range(1500):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-5.5, -3.5))
                kind.add(buffer, [number])
                armed, allowed = False, []
            except Alarm:
                armed, allowed, interrupted = False, [model], interrupted + 1
            allowed.append([*model, number][-6:])
            model = kind.numbers(buffer)
            assert model in allowed
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    assert interrupted > 20
    assert buffer.stats().held_bytes < 1_200_000  # of at least 3 MB that passed through


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", [Replay, Tensors])
def test_adds_interruptions_budgets_and_reloads_against_a_list(kind, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(cleaner, "SLACK_BYTES", 0)  # so that these small buffers are cleaned too
    monkeypatch.setattr(cleaner, "_LEAST_RAW_BYTES_BETWEEN_REVIEWS", 0)
    rng, model, number = np.random.default_rng(seed), [], 0
    buffer = kind.new(
        codec=["auto", "none", "lz4", "auto"][seed], backend=["auto", "numpy"][seed // 3]
    )
    for action in rng.choice(
        ["add", "interrupt", "budget", "save", "pickle"], 150, p=[0.4, 0.4, 0.1, 0.05, 0.05]
    ):
        count = 1 if kind is Replay else rng.integers(1, 9)
        numbers, allowed = list(range(number, number + count)), [model]
        if action == "budget":
            buffer.max_bytes = [None, 10_000, 200_000][rng.integers(3)]
        elif action == "save":
            buffer.save(tmp_path / "saved")
            buffer = type(buffer).load(tmp_path / "saved")
        elif action == "pickle":
            buffer = pickle.loads(pickle.dumps(buffer))
        else:
            number += count + (rng.random() < 0.1)
            try:
                with suppress(KeyboardInterrupt):
                    with ctrl_c_at(rng.integers(900) if action == "interrupt" else -1):
                        kind.add(buffer, numbers)
                    allowed = []
                    assert buffer.stats().held_bytes <= (buffer.max_bytes or np.inf)
                allowed.append((model + numbers)[-6:])
            except MemoryError:
                assert buffer.max_bytes == 10_000
        model = kind.numbers(buffer)
        assert model in allowed


@forks
@beside_threads
@pytest.mark.parametrize("kind", [Replay, Tensors])
def test_a_fork_at_any_point_of_another_threads_add_gets_a_whole_snapshot(kind):
    buffer, points = kind.new(), iter(range(1 << 30))
    for number in range(9):
        kind.add(buffer, [number])

    def child():
        numbers = kind.numbers(buffer)
        assert numbers in (list(range(3, 9)), list(range(4, 10)))
        kind.add(buffer, [20])
        assert kind.numbers(buffer) == [*numbers[1:], 20]

    def fork_from_another_thread():
        if next(points) % (4 if kind is Replay else 25) == 0:
            pool.submit(in_a_fork, child).result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # The thread starts before tracing does.
        with at_each_point(fork_from_another_thread):
            kind.add(buffer, [9])
    assert next(points) > 30
