"""What the tests of ShardedBuffer share. Ray is imported only once `local_ray` has started it."""

import gc
import os
import signal
import sys
import time
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import pytest

from local_ray import local_ray
from oracle import assert_same_bits
from toys import sprite_stacks


@contextmanager
def ignoring_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def skip_without_ray():
    if sys.version_info < (3, 11):
        pytest.skip("the Ray that torchxb needs has no build for this Python")


@pytest.fixture(scope="module")
def ray():
    skip_without_ray()
    with ExitStack() as stack:
        with ignoring_warnings():  # Ray's own notices and unclosed files
            stack.enter_context(local_ray())
            gc.collect()
        import ray

        yield ray
        with ignoring_warnings():
            stack.close()
            gc.collect()


@pytest.fixture
def new_buffer(ray):
    """Makes buffers, or with `path` loads them, and closes them after the test."""
    from torchxb.ray import ShardedBuffer

    with ExitStack() as stack:

        def make(*arguments, path=None, **options):
            buffer = ShardedBuffer.load(path) if path else ShardedBuffer(*arguments, **options)
            stack.callback(buffer.close)
            return buffer

        yield make


@cache
def _film():
    return sprite_stacks(1001)


def items(ids):
    """Transitions that follow from their ids."""
    ids = np.asarray(ids, np.int64)
    steps = ids % 1000
    return {"obs": _film()[steps], "next_obs": _film()[steps + 1], "info": {"id": ids}}


def ids_in(batch):
    """The ids of a batch, which must be exact."""
    ids = batch["info"]["id"].numpy()
    assert_same_bits({key: batch[key].numpy() for key in ("obs", "next_obs")}, _frames(ids))
    return ids


def _frames(ids):
    return {key: value for key, value in items(ids).items() if key != "info"}


def write(buffer, ids, at_a_time):
    for start in range(0, len(ids), at_a_time):
        buffer.extend(items(ids[start : start + at_a_time]))


def sizes(buffer):
    len(buffer)
    return [status.items for status in buffer._pool.statuses]


def pid_of(buffer, shard):
    return buffer._pool.actors[shard].__ray_call__.remote(lambda _: os.getpid()).future().result()


def crash(buffer, shard):
    os.kill(pid_of(buffer, shard), signal.SIGKILL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
