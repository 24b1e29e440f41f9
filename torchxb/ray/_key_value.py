"""A few strings by key, which every process of a Ray cluster can read and write.

The store of Ray's head node is the best place: it needs no process, and outlives every worker. But
its functions are private, so with a Ray that lacks them, a small actor keeps the strings instead.
"""

import uuid
from typing import Any, Protocol

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_NAMESPACE = b"torchxb"


class KeyValueStore(Protocol):
    def get(self, key: str) -> str | None: ...

    def put(self, key: str, value: str, overwrite: bool) -> None: ...

    def clear(self) -> None: ...


def new_store() -> KeyValueStore:
    store = _HeadNodeStore()
    try:
        store.put("probe", "", True)
        store.get("probe")
        store.clear()
    except (ImportError, AttributeError, TypeError):
        return _ActorStore()
    return store


class _HeadNodeStore:
    def __init__(self) -> None:
        self._prefix = f"{uuid.uuid4().hex}/"

    def get(self, key: str) -> str | None:
        value = _internal_kv("get")(self._prefix + key, namespace=_NAMESPACE)
        return None if value is None else str(value, "utf-8")

    def put(self, key: str, value: str, overwrite: bool) -> None:
        _internal_kv("put")(self._prefix + key, value, overwrite, namespace=_NAMESPACE)

    def clear(self) -> None:
        _internal_kv("del")(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)


def _internal_kv(verb: str) -> Any:
    from ray.experimental import internal_kv

    return getattr(internal_kv, f"_internal_kv_{verb}")


class _ActorStore:
    """Runs on the node of the process that makes the buffer, since the shards end with that too."""

    def __init__(self) -> None:
        # Ray pickles a local class by value, so the actor starts without importing torch.
        class Strings:
            def __init__(self) -> None:
                self.values: dict[str, str] = {}

            def get(self, key: str) -> str | None:
                return self.values.get(key)

            def put(self, key: str, value: str, overwrite: bool) -> None:
                if overwrite or key not in self.values:
                    self.values[key] = value

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_task_retries": -1}
        self._actor: Any = ray.remote(Strings).options(**options).remote()

    def get(self, key: str) -> str | None:
        try:
            value: str | None = ray.get(self._actor.get.remote(key))
        except RayActorError:  # The buffer was closed, which also empties the head node's store.
            return None
        return value

    def put(self, key: str, value: str, overwrite: bool) -> None:
        try:
            ray.get(self._actor.put.remote(key, value, overwrite))
        except RayActorError as error:
            raise RuntimeError(
                "this buffer was closed, or the actor that keeps its metadata has died"
            ) from error

    def clear(self) -> None:
        ray.kill(self._actor)
