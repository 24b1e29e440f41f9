"""Calls from other processes to the one that owns a buffer, over a local socket.

A caller waits for each reply, so a slow owner holds its callers back and no queue grows. The owner
acts only on a request that has arrived whole, so a caller that is killed leaves nothing half done.

Note [Sockets and forks]
A caller learns that the owner has gone when the system closes the owner's end of their connection.
That does not happen while a forked child has a copy of that end, so a child closes every socket
that it inherits. It cannot close one that was accepted just before the fork and not yet listed. So
if there was any fork while the owner waited for a connection, the caller is told to connect again.
"""

import io
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, KeysView
from contextlib import suppress
from dataclasses import is_dataclass
from multiprocessing import AuthenticationError, connection, current_process
from typing import Any

import lz4.frame
import numpy as np
import torch

from torchxb._table.containers import class_named, name_class

_WAITING_CALLERS = 128
_UNPICKLABLE = Iterator, KeysView  # These are sent as lists.
GONE = "the process that shared this buffer has ended, or has dropped the buffer"

_sockets = weakref.WeakSet[Any]()  # every listener and connection of this process
_forks = 0  # This rises before a fork and again after it, so it is odd during one.


def serve(server: Any) -> str:
    """Answers calls on background threads, and returns the address for a `Channel`.

    `ask("name")` calls `server.serve_name()`. Serving ends once nothing else refers to `server`.
    """
    # This is a Unix socket in a folder that only the user can open, or on Windows a named pipe.
    listener = connection.Listener(backlog=_WAITING_CALLERS)
    _sockets.add(listener)
    address, process = str(listener.address), os.getpid()

    def wake_listener(_: object) -> None:
        if os.getpid() == process:
            with suppress(OSError):
                connection.Client(address).close()

    arguments = listener, weakref.ref(server, wake_listener), current_process().authkey
    threading.Thread(target=_accept, args=arguments, name="torchxb-share", daemon=True).start()
    return address


def _accept(listener: connection.Listener, server: Callable[[], Any], key: bytes) -> None:
    with listener:
        while server() is not None:
            forks, caller = _forks, listener.accept()
            _sockets.add(caller)
            arguments = caller, forks == _forks and not forks % 2, server, key
            threading.Thread(target=_converse, args=arguments, daemon=True).start()


def _converse(caller: Any, is_private: bool, server: Callable[[], Any], key: bytes) -> None:
    """Answers one caller. `is_private` says that no forked child can have this connection."""
    with caller, suppress(EOFError, OSError, AuthenticationError):
        # Nothing is unpickled until the caller has shown the key that children inherit.
        connection.deliver_challenge(caller, key)
        connection.answer_challenge(caller, key)
        caller.send(is_private)
        while is_private:
            caller.send_bytes(_reply(caller.recv_bytes(), server))


def _reply(request: bytes, server: Callable[[], Any]) -> bytes:
    try:
        if (alive := server()) is None:
            raise RuntimeError(GONE)
        name, arguments, keywords = pickle.loads(request)
        return dumps((getattr(alive, f"serve_{name}")(*arguments, **keywords), None))
    except Exception as error:
        try:
            return dumps((None, error))
        except Exception:
            return dumps((None, RuntimeError(repr(error))))


class Channel:
    """One process's way to an owner. It connects when it is first used."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._connection: Any = None
        self._lock = threading.Lock()

    def ask(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        """Returns what the owner answers, or raises what it raised."""
        message = dumps((name, arguments, keywords))
        with self._lock:
            # A call that Ctrl-C cuts short loses its connection, and so its late reply.
            owner, self._connection = self._connection, None
            try:
                owner = owner or self._connect()
                owner.send_bytes(message)
                reply = owner.recv_bytes()
            except (EOFError, ConnectionError, FileNotFoundError):
                raise RuntimeError(GONE) from None
            except AuthenticationError:
                raise RuntimeError(
                    "only the process that shared this buffer, and its descendants, can use it"
                ) from None
            self._connection = owner
        result, error = pickle.loads(reply)
        if error is not None:
            raise error
        return result

    def _connect(self) -> Any:
        while True:
            owner = connection.Client(self.address, authkey=current_process().authkey)
            _sockets.add(owner)
            if owner.recv():  # See Note [Sockets and forks].
                return owner
            owner.close()


class StandIn:
    """Marks a place in a reply that the caller fills in itself, when it calls `loads`."""

    def __init__(self, *key: int) -> None:
        self._key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, self._key


class _Pickler(pickle.Pickler):
    """Sends a tensor by its values alone, and takes arguments such as `fields=item.keys()`."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.dtype.kind in "biufc":  # NumPy's own way is slower.
            return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))
        if kind is torch.Tensor and value.layout == torch.strided:
            flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
            data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            return _tensor, (bytearray(data), value.dtype, tuple(value.shape))
        if kind is not type:
            return (list, (list(value),)) if issubclass(kind, _UNPICKLABLE) else NotImplemented
        is_nameless = not hasattr(sys.modules.get(value.__module__), value.__name__)
        if is_nameless and (issubclass(value, tuple) or is_dataclass(value)):
            return class_named, (name_class(value),)  # An item's class, which a function defined.
        return NotImplemented


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    fill: Callable[..., Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.fill if found is StandIn else found


def loads(data: bytes, fill: Callable[..., Any]) -> Any:
    """Unpickles, with `fill(*key)` in place of each `StandIn(*key)`."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.fill = fill
    return unpickler.load()


def compressed(value: Any) -> bytes:
    """Pickles arguments that no encoder has seen, such as the new frames of an `update`."""
    return bytes(lz4.frame.compress(dumps(value)))


def expanded(data: bytes) -> Any:
    return pickle.loads(lz4.frame.decompress(data))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _count_fork() -> None:
    global _forks
    _forks += 1


def _close_inherited() -> None:
    for socket in list(_sockets):
        socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)
    os.register_at_fork(after_in_child=_close_inherited)
