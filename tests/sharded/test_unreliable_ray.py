"""ShardedBuffer on a real Ray whose replies get lost, or that does not tell of restarts."""

import os
import pickle
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shards
from shards import crash, sizes, wait_until

ray, new_buffer = shards.ray, shards.new_buffer
pytestmark = pytest.mark.slow


class Outage:
    """Fails a handle's calls to shard 0 as Ray does when a connection breaks."""

    def __init__(self, buffer, monkeypatch):
        self.calls_left, self.is_delivered = 0, True
        self._send = buffer._pool.call
        monkeypatch.setattr(buffer._pool, "call", self._call)

    def _call(self, shard, *arguments):
        from ray.exceptions import ActorUnavailableError

        if shard or not self.calls_left:
            return self._send(shard, *arguments)
        self.calls_left -= 1
        call = self._send(shard, *(arguments if self.is_delivered else ["ping"]))
        call.reply.result()
        failed = Future()
        failed.set_exception(ActorUnavailableError("RpcError: Socket closed", None))
        return call._replace(method=arguments[0], arguments=arguments[1:], reply=failed)


def test_a_shard_that_is_out_of_reach_is_not_dead_and_stores_a_resend_once(
    new_buffer, monkeypatch, tmp_path
):
    from torchxb.ray import _pool

    buffer = new_buffer(1600, shards=2, seed=0)  # a turn is 100 items
    outage = Outage(buffer, monkeypatch)
    for outage.is_delivered, first in (True, 0), (False, 10):
        outage.calls_left = 3
        buffer.extend(np.arange(first, first + 10))
        assert (outage.calls_left, sizes(buffer)) == (0, [first + 10, 0])
    outage.calls_left = 3
    assert set(buffer.sample(500).tolist()) == set(range(20))

    buffer.extend(np.arange(20, 150))
    monkeypatch.setattr(_pool, "_SECONDS_FOR_A_REPLY", 0.2)
    outage.calls_left = 10**9
    with pytest.warns(RuntimeWarning, match="Shard 0 is out of reach") as caught:
        assert set(buffer.sample(2000).tolist()) == set(range(100, 150))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="a save would lack its items"):
        buffer.save(tmp_path)
    assert not list(tmp_path.iterdir())
    outage.calls_left = 0
    wait_until(lambda: len(buffer) == 150)

    monkeypatch.setattr(_pool, "_SECONDS_FOR_A_SHARD", 0.2)
    buffer.extend(np.arange(150, 200))
    outage.calls_left, outage.is_delivered = 10**9, True
    with pytest.raises(RuntimeError, match="may or may not have stored"):
        buffer.extend([200])
    outage.calls_left = 0
    wait_until(lambda: sizes(buffer) == [101, 100])


def test_a_writer_does_not_wait_for_a_dead_shard_to_restart(new_buffer):
    buffer = new_buffer(1600, shards=2)
    buffer.extend(np.arange(150))
    crash(buffer, 1)
    with pytest.warns(RuntimeWarning, match="^50 items were lost"):
        buffer.extend(np.arange(10))
    assert buffer._pool.statuses[0].items == 110, "the other shard should have taken them"


def test_a_ray_that_does_not_tell_of_restarts(ray, new_buffer, monkeypatch, tmp_path):
    from torchxb.ray import _pool

    monkeypatch.setattr(_pool, "_SECONDS_FOR_A_REPLY", 120)  # for a restart on a busy machine
    monkeypatch.delattr(ray.actor.ActorHandle, "_get_local_state")
    buffer = new_buffer(100, shards=1)
    writer = pickle.loads(pickle.dumps(buffer))
    writer.extend(np.arange(10))
    with pytest.raises(ValueError, match="the first item fixed the fields"):
        buffer.extend({"other": [1]})
    writer.save(tmp_path / "saved")
    writer.extend(np.arange(10, 17))
    wait_until(lambda: buffer._pool.registry.status(0, 0).items == 17)
    crash(buffer, 0)
    with pytest.warns(RuntimeWarning, match="^7 items were lost.*its other 10"):
        assert set(buffer.sample(500).tolist()) == set(range(10))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_seeds_and_workers(new_buffer, monkeypatch, tmp_path):
    buffer = new_buffer(1000, shards=1, seed=5)
    buffer.extend(np.arange(1000))
    pickled, first = pickle.dumps(buffer), buffer.sample(8)
    buffer.save(tmp_path / "saved")
    buffer.seed(5)
    assert torch.equal(buffer.sample(8), first)
    loaded = type(buffer).load(tmp_path / "saved", seed=5)
    assert torch.equal(loaded.sample(8), first)
    loaded.close()

    def draws(worker):
        handle = pickle.loads(pickled)
        with monkeypatch.context() as patch:
            patch.setattr(torch.utils.data._utils.worker, "_worker_info", worker)
            return tuple(handle.sample(8).tolist())

    workers = [SimpleNamespace(id=id_, seed=base + id_) for base in (10, 20) for id_ in (0, 1)]
    assert len(set(map(draws, workers))) == 4
    assert draws(workers[0]) == draws(workers[0])
    assert draws(None) != draws(None)

    if not (child := os.fork()):
        try:
            buffer.sample(1)
        except RuntimeError as error:
            os._exit("forked process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
