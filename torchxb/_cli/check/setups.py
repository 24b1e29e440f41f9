"""Each back end and way of storage that a device has."""

from typing import Any, NamedTuple

import torch

from torchxb._core.backends import DEVICE_BACKENDS
from torchxb._delivery.device.choice import Choice
from torchxb._store.store import Store


class WayNotTakenError(RuntimeError):
    """A buffer fell back to another way, so its bytes and times say nothing of the one named."""


class Setup(NamedTuple):
    backend: str
    way: str  # a `route.Way`, or "" where batches stay on the host
    codec: str = "auto"

    def __str__(self) -> str:
        return ", ".join(part for part in self if part and part != "auto")

    def options(self, device: torch.device) -> dict[str, Any]:
        return {
            "device": device,
            "backend": self.backend,
            "codec": self.codec,
            "storage": "device" if self.way == "resident" else "host",
            "pin_memory": False if self.way == "pageable" else None,
        }

    def apply(self, store: Store, device: torch.device) -> None:
        """Sets what no option does."""
        if self.way == "staged" and (route := store.delivery.route_to(device)):
            route.may_fetch = False

    def confirm(self, store: Store, device: torch.device) -> None:
        """Raises unless every frame that the store has delivered went this way."""
        route = store.delivery.route_to(device)
        taken = " and ".join(sorted(route.ways_taken)) if route else ""
        if taken != self.way:
            raise WayNotTakenError(f"the frames of '{self}' were {taken or 'never delivered'}")


def setups_of(backend: str, device: torch.device) -> list[Setup]:
    if backend not in DEVICE_BACKENDS:
        return [Setup(backend, "" if device.type == "cpu" else "decoded")]
    ways = ["staged", "resident", *["pageable"] * (device.type == "cuda" and backend != "torch")]
    if Choice(backend, device, is_resident=False).expects_to_fetch():
        ways.insert(0, "fetched")
    codecs = DEVICE_BACKENDS[backend].codecs if backend == "nvcomp" else ["auto"]
    return [Setup(backend, way, codec) for codec in codecs for way in ways]
