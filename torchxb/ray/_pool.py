"""One handle's view of the shards: calls them, and keeps track of which are alive.

Note [Calls with no reply]
Ray fails a call in the same way when the actor has died and when it cannot be reached for the
moment. In the second case the call may have run, and the shard still has its items. So the pool
pings the shard until it answers, and then sends the call again, which is safe because every method
of `Shard` is idempotent. A death is reported only when Ray confirms it, or when a later incarnation
of the shard answers.
"""

import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from importlib import import_module
from typing import Any, NamedTuple

import ray
from ray.exceptions import (
    ActorDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)
from typing_extensions import Self

from torchxb._core.errors import warn
from torchxb.ray._registry import Registry, Status

_SECONDS_BETWEEN_PROBES = 0.1
_SECONDS_FOR_A_REPLY = 10  # After this, reading goes on without a shard that cannot be reached.
_SECONDS_FOR_A_SHARD = 300  # This is how long a call waits when no other shard can serve it.

_DEATH = (ActorDiedError, OutOfMemoryError)  # Ray will not restart the actor.
_NO_REPLY = (RayActorError, OutOfMemoryError, ObjectLostError)


class ShardDownError(Exception):
    """A shard is dead or out of reach. The pool has noted it, and the caller tries another."""


class Call(NamedTuple):
    shard: int
    incarnation: int  # the one that the caller believed the shard to be in
    method: str
    arguments: tuple[Any, ...]
    reply: Future[tuple[Status, Any]]
    sent_at: float


class ShardPool:
    """Use it in a `with` block, which warns of any deaths when the work is done."""

    def __init__(self, actors: list[Any], registry: Registry, statuses: list[Status]) -> None:
        self.actors = actors
        self.registry = registry
        self.statuses = statuses
        self._lock = threading.RLock()
        self._probes: dict[int, Call] = {}  # a ping for each shard that is down
        self._gone: set[int] = set()  # the shards that Ray will not restart
        # For each shard, how many of its deaths this handle has warned of.
        self._deaths = [status.incarnation for status in statuses]
        self._warnings: list[str] = []
        self._is_closed = False
        self._process = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardPool, (self.actors, self.registry, self.statuses.copy())

    def __enter__(self) -> Self:
        if self._is_closed:
            raise RuntimeError("this ShardedBuffer has been closed")
        if self._process != os.getpid():  # A call would hang, since Ray's threads are not forked.
            raise RuntimeError(
                "Ray does not work in a forked process, such as a DataLoader's worker: use "
                "batches(), which prefetches, or pass the buffer to a Ray task"
            )
        require_ray()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            messages, self._warnings = self._warnings, []
        for message in messages:
            warn(message)

    def call(self, shard: int, method: str, *arguments: Any) -> Call:
        incarnation = self.statuses[shard].incarnation
        reply = getattr(self.actors[shard], method).remote(*arguments).future()
        return Call(shard, incarnation, method, arguments, reply, time.monotonic())

    def result(self, call: Call, is_write: bool = False) -> Any:
        """Waits for a call's result. See Note [Calls with no reply].

        A write raises ShardDownError only if the shard has died. Otherwise it may have the items,
        and the caller would store them a second time elsewhere.
        """
        patience, deadline = _SECONDS_FOR_A_SHARD if is_write else _SECONDS_FOR_A_REPLY, None
        while True:
            try:
                status, result = call.reply.result()
            except RayTaskError as error:
                raise error.cause from None
            except _NO_REPLY as error:
                deadline = deadline or time.monotonic() + patience
                was_down = self._mark_down(call, error)
            else:
                self._record_status(call.shard, status)
                return result
            if was_down and not is_write:  # An earlier call has waited for it already.
                raise ShardDownError
            if not self._comes_back(call, deadline):
                if is_write:
                    raise RuntimeError(
                        f"shard {call.shard} has been out of reach for {patience} seconds, and may "
                        "or may not have stored the last items that it was sent"
                    )
                with self._lock:
                    self._warnings.append(
                        f"Shard {call.shard} is out of reach. Any others carry on until it answers."
                    )
                raise ShardDownError
            call = self.call(call.shard, call.method, *call.arguments)

    def results(self, calls: Iterable[Call]) -> dict[int, Any]:
        """The result of each shard that answers. An error is raised once all calls have ended."""
        results, errors = {}, []
        for call in list(calls):
            try:
                results[call.shard] = self.result(call)
            except ShardDownError:
                continue
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return results

    def ask(self, method: str, shards: Iterable[int]) -> dict[int, Any]:
        """Calls a method with no arguments on several shards at once."""
        return self.results(self.call(shard, method) for shard in shards)

    def live(self) -> list[int]:
        """The shards that are not known to be down. This does not wait for any."""
        with self._lock:
            for probe in list(self._probes.values()):
                if probe.reply.done():
                    self._read_probe(probe)
                elif _is_restarting(self.actors[probe.shard]):
                    self._report_deaths(probe.shard, probe.incarnation + 1)
            return [shard for shard in range(len(self.actors)) if shard not in self._probes]

    def wait_for_live(self) -> list[int]:
        """Like `live`, but waits until there is at least one."""
        deadline = time.monotonic() + _SECONDS_FOR_A_SHARD
        while not (live := self.live()):
            if len(self._gone) == len(self.actors):
                raise RuntimeError(
                    "every shard of this buffer is dead for good: it was closed, its shards were "
                    "killed, or the process that made it has ended"
                )
            if time.monotonic() > deadline:
                raise RuntimeError(f"no shard has come back in {_SECONDS_FOR_A_SHARD} seconds")
            time.sleep(_SECONDS_BETWEEN_PROBES)
        return live

    def has_died(self, shard: int) -> bool:
        """Whether a shard that is down is known to be dead, and not merely out of reach."""
        return self._deaths[shard] > self.statuses[shard].incarnation or shard in self._gone

    def close(self) -> None:
        if not self._is_closed and self._process == os.getpid() and ray.is_initialized():
            for actor in self.actors:
                ray.kill(actor)
            self.registry.clear()
        self._is_closed = True

    def _mark_down(self, call: Call, error: BaseException) -> bool:
        """Starts to probe the shard of a failed call. Returns whether it was down already."""
        with self._lock:
            was_down = call.shard in self._probes
            if isinstance(error, _DEATH):
                self._report_deaths(call.shard, call.incarnation + 1)
            if not was_down and call.incarnation == self.statuses[call.shard].incarnation:
                self._probes[call.shard] = self.call(call.shard, "ping")
            return was_down

    def _comes_back(self, call: Call, deadline: float) -> bool:
        """Waits for the shard of a failed call to answer. Raises ShardDownError if it has died."""
        while True:
            is_live = call.shard in self.live()
            has_died = self._deaths[call.shard] > call.incarnation or call.shard in self._gone
            if has_died and not is_live:
                raise ShardDownError
            if time.monotonic() >= deadline:
                return False
            if is_live:
                return True
            time.sleep(_SECONDS_BETWEEN_PROBES)

    def _read_probe(self, probe: Call) -> None:
        """Marks a shard as live if it has answered the ping, and otherwise pings it again."""
        error = probe.reply.exception()
        if error is None:
            self._record_status(probe.shard, probe.reply.result()[0])
            del self._probes[probe.shard]
            self._gone.discard(probe.shard)
            return
        if isinstance(error, _DEATH):
            self._report_deaths(probe.shard, probe.incarnation + 1)
            self._gone.add(probe.shard)
        if time.monotonic() > probe.sent_at + _SECONDS_BETWEEN_PROBES:
            self._probes[probe.shard] = self.call(probe.shard, "ping")

    def _record_status(self, shard: int, status: Status) -> None:
        with self._lock:
            known = self.statuses[shard]
            if status.incarnation > known.incarnation:
                self._report_deaths(shard, status.incarnation)
                if status.restore_error:
                    self._warnings.append(
                        f"Shard {shard} has come back empty: {status.restore_error}"
                    )
            self.statuses[shard] = max(known, status)

    def _report_deaths(self, shard: int, deaths: int) -> None:
        """Warns of each of the shard's first `deaths` deaths that has not been reported yet."""
        for incarnation in range(self._deaths[shard], deaths):
            last = self.registry.status(shard, incarnation) or Status(incarnation)
            if self.statuses[shard].incarnation == incarnation:
                last = max(last, self.statuses[shard])
            saved = last.items - last.unsaved
            how = f"from its last save, which has its other {saved}" if saved else "without them"
            self._warnings.append(
                f"{last.unsaved} items were lost: shard {shard} has died. Any others carry on, and "
                f"if Ray can restart it, it comes back {how}."
            )
            self._deaths[shard] = incarnation + 1


def _is_restarting(actor: Any) -> bool:
    """Whether Ray knows that the actor's process has ended, and has not replaced it yet.

    Ray tells this only through private names. Without them, the death is noticed a little later,
    when the new process answers.
    """
    try:
        states = import_module("ray.core.generated.gcs_pb2").ActorTableData
        return bool(actor._get_local_state() == states.RESTARTING)
    except (ImportError, AttributeError, TypeError):
        return False


def require_ray() -> None:
    """Raises unless Ray is running. Any call to Ray would otherwise start a local instance."""
    if not ray.is_initialized():
        raise RuntimeError("ShardedBuffer runs on your Ray instance: call ray.init() first")
