"""Writers and owners that are killed, slow or interrupted, and processes that are strangers."""

import gc
import multiprocessing
import os
import pickle
import signal
import socket
import stat
import threading
import time
import weakref
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler

import numpy as np
import psutil
import pytest

from processes import Child, allow_forks, in_child
from shards import wait_until
from torchxb import TensorBuffer
from toys import noise

pytestmark = allow_forks


def handle_to(buffer):
    return pickle.loads(ForkingPickler.dumps(buffer))


def test_a_killed_writer_leaves_whole_writes_and_stops_nobody():
    buffer, frames = TensorBuffer(700).share(), noise(7, 256, 256)

    def write():
        while True:
            buffer.extend({"obs": frames, "n": np.arange(7)})

    for _ in range(3):
        before, child = buffer.ids.stop, Child(write)
        wait_until(lambda: buffer.ids.stop > before)  # noqa: B023
        child.kill()
    in_child(buffer.extend, {"obs": frames, "n": np.arange(7)})
    stored = buffer[:]
    assert stored["n"].tolist() == list(range(7)) * (len(stored["n"]) // 7)
    assert np.array_equal(stored["obs"], frames[stored["n"]])


def test_a_writer_that_dies_half_way_through_a_request_stores_nothing():
    buffer = TensorBuffer(10).share()

    def die_in_mid_send():
        buffer.add(1)
        connection.Connection._send = lambda self, data: (
            os.write(self.fileno(), data[: len(data) // 2]),
            os.kill(os.getpid(), signal.SIGKILL),
        )
        buffer.add(2)

    with pytest.raises(EOFError):
        in_child(die_in_mid_send)
    in_child(buffer.add, 3)
    assert buffer[:].tolist() == [1, 3]


def test_calls_raise_at_once_when_the_owner_is_killed_though_its_children_live_on():
    ours, theirs = multiprocessing.Pipe()
    release = multiprocessing.get_context("fork").Semaphore(0)

    def own():
        buffer = TensorBuffer(10).share()
        theirs.send_bytes(ForkingPickler.dumps(buffer))
        theirs.recv()
        if (
            not os.fork()
        ):  # This child inherits the listener, and the owner's end of our connection.
            release.acquire(timeout=120)
            os._exit(0)
        theirs.send("forked")
        time.sleep(120)

    owner = Child(own)
    try:
        sent = ours.recv_bytes()
        connected, unconnected = pickle.loads(sent), pickle.loads(sent)
        connected.add(1)
        ours.send("fork")
        ours.recv()
        owner.process.kill()
        start = time.monotonic()
        for handle in connected, unconnected, connected:
            with pytest.raises(RuntimeError, match="shared this buffer has ended"):
                wait_until(lambda: handle.add(2) is None)  # noqa: B023
        assert time.monotonic() - start < 60
    finally:
        release.release()
        owner.kill()
        ours.close()
        theirs.close()


def test_a_dropped_buffer_is_freed_and_its_handles_are_told():
    buffer = TensorBuffer(10).share()
    handle, reference, address = handle_to(buffer), weakref.ref(buffer), buffer._link._address
    handle.add(1)
    del buffer
    gc.collect()
    assert reference() is None
    with pytest.raises(RuntimeError, match="dropped the buffer"):
        handle.add(2)
    wait_until(lambda: not os.path.exists(address), 20)


def test_a_slow_owner_holds_a_writer_back():
    buffer, done = TensorBuffer(100).share(), []
    handle = handle_to(buffer)
    writer = threading.Thread(target=lambda: [done.append(handle.add(n)) for n in range(50)])
    with buffer._store.lock:
        writer.start()
        time.sleep(0.2)
        assert not done
    writer.join()
    assert buffer[:].tolist() == list(range(50))


def test_a_reply_that_was_interrupted_is_not_taken_for_the_next_one(monkeypatch):
    buffer = TensorBuffer(10).share()
    buffer.extend([7, 8])

    def read():
        def interrupt(_):
            monkeypatch.undo()
            raise KeyboardInterrupt

        len(buffer)
        monkeypatch.setattr(connection.Connection, "recv_bytes", interrupt)
        with pytest.raises(KeyboardInterrupt):
            buffer.get(0)
        return buffer.get(1).item()

    assert in_child(read) == 8


def own_ports():
    process = psutil.Process()
    return (getattr(process, "net_connections", None) or process.connections)("inet")


def test_only_the_owner_s_own_processes_connect_and_no_port_is_opened():
    ports = own_ports()
    buffer = TensorBuffer(10).share()
    address = buffer._link._address
    assert stat.S_IMODE(os.stat(os.path.dirname(address)).st_mode) == 0o700

    def as_a_stranger():
        multiprocessing.current_process().authkey = b"another program's"
        buffer.add(1)

    with pytest.raises(RuntimeError, match="only the process that shared this buffer"):
        in_child(as_a_stranger)
    with socket.socket(socket.AF_UNIX) as silent:  # One that never answers stops nobody.
        silent.connect(address)
        in_child(buffer.add, 2)
    assert buffer[:].tolist() == [2]
    assert own_ports() == ports
