"""One handle's view of the shards: calls them, and keeps track of which are alive."""

import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import (
    ActorDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)

from torchxb._core.errors import warn
from torchxb.ray._registry import Registry, Status

_SECONDS_BETWEEN_PROBES = 0.1
_SECONDS_FOR_A_RESTART = 300  # waited only when no shard at all is left to work with


class ShardDownError(Exception):
    """A shard did not answer. The pool has taken note, and the caller tries another."""


class Call(NamedTuple):
    shard: int
    incarnation: int  # as far as the caller knew
    reply: Future[tuple[Status, Any]]
    sent_at: float


class ShardPool:
    """Use it in a `with` block, which warns of any deaths when the work is done."""

    def __init__(self, actors: list[Any], registry: Registry, statuses: list[Status]) -> None:
        self.actors = actors
        self.registry = registry
        self.statuses = statuses
        self._lock = threading.RLock()
        self._probes: dict[int, Call] = {}  # one for each shard that is down
        self._gone: set[int] = set()  # those of them that Ray will not restart
        self._warnings: list[str] = []
        self._is_closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardPool, (self.actors, self.registry, self.statuses.copy())

    def __enter__(self) -> Self:
        if self._is_closed:
            raise RuntimeError("this ShardedBuffer has been closed")
        require_ray()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            messages, self._warnings = self._warnings, []
        for message in messages:
            warn(message)

    def call(self, shard: int, method: str, *arguments: Any) -> Call:
        reply = getattr(self.actors[shard], method).remote(*arguments).future()
        return Call(shard, self.statuses[shard].incarnation, reply, time.monotonic())

    def result(self, call: Call) -> Any:
        try:
            status, result = call.reply.result()
        except RayTaskError as error:
            raise error.cause from None
        except (RayActorError, OutOfMemoryError, ObjectLostError):
            self._mark_down(call)
            raise ShardDownError from None
        self._record_status(call.shard, status)
        return result

    def results(self, calls: Iterable[Call]) -> dict[int, Any]:
        """By shard, for those that answer. An error is raised only once all calls have ended."""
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
        return self.results(self.call(shard, method) for shard in shards)

    def live(self) -> list[int]:
        """The shards not known to be down. It waits for none."""
        with self._lock:
            for probe in list(self._probes.values()):
                if probe.reply.done():
                    self._read_probe(probe)
            return [shard for shard in range(len(self.actors)) if shard not in self._probes]

    def wait_for_live(self) -> list[int]:
        """The same, but at least one."""
        deadline = time.monotonic() + _SECONDS_FOR_A_RESTART
        while not (live := self.live()):
            if len(self._gone) == len(self.actors):
                raise RuntimeError(
                    "every shard of this buffer is dead for good: it was closed, its shards were "
                    "killed, or the process that made it has ended"
                )
            if time.monotonic() > deadline:
                raise RuntimeError(f"no shard has come back in {_SECONDS_FOR_A_RESTART} seconds")
            time.sleep(_SECONDS_BETWEEN_PROBES)
        return live

    def close(self) -> None:
        if not self._is_closed and ray.is_initialized():
            for actor in self.actors:
                ray.kill(actor)
            self.registry.clear()
        self._is_closed = True

    def _read_probe(self, probe: Call) -> None:
        error = probe.reply.exception()
        if error is None:
            self._record_status(probe.shard, probe.reply.result()[0])
            del self._probes[probe.shard]
            self._gone.discard(probe.shard)
            return
        if isinstance(error, (ActorDiedError, OutOfMemoryError)):
            self._gone.add(probe.shard)
        if time.monotonic() > probe.sent_at + _SECONDS_BETWEEN_PROBES:
            self._probes[probe.shard] = self.call(probe.shard, "ping")

    def _mark_down(self, call: Call) -> None:
        with self._lock:
            if (
                call.shard not in self._probes
                and call.incarnation == self.statuses[call.shard].incarnation
            ):
                self._probes[call.shard] = self.call(call.shard, "ping")
                self._report_death(call.shard, call.incarnation)

    def _record_status(self, shard: int, status: Status) -> None:
        with self._lock:
            known = self.statuses[shard]
            for incarnation in range(
                known.incarnation + (shard in self._probes), status.incarnation
            ):
                self._report_death(shard, incarnation)
            if status.incarnation > known.incarnation and status.restore_error:
                self._warnings.append(f"Shard {shard} has come back empty: {status.restore_error}")
            self.statuses[shard] = max(known, status)

    def _report_death(self, shard: int, incarnation: int) -> None:
        last = self.registry.status(shard, incarnation) or Status(incarnation)
        if self.statuses[shard].incarnation == incarnation:
            last = max(last, self.statuses[shard])
        saved = last.items - last.unsaved
        self._warnings.append(
            f"{last.unsaved} items were lost: shard {shard} has died. Any others carry on, and if "
            "Ray can restart it, it comes back "
            + (f"from its last save, which has its other {saved}." if saved else "without them.")
        )


def require_ray() -> None:
    """Left to itself, Ray would start a local instance."""
    if not ray.is_initialized():
        raise RuntimeError("ShardedBuffer runs on your Ray instance: call ray.init() first")
