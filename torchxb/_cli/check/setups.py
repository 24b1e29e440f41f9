"""Each back end and way of storage that a device has."""

from typing import Any, NamedTuple

import torch

from torchxb._core.backends import DEVICE_BACKENDS
from torchxb._store.store import Store


class Setup(NamedTuple):
    backend: str
    way: str  # of Note [Plans], or "pageable" for staged with nothing pinned, or "decoded" if whole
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


def setups_of(backend: str, device: torch.device) -> list[Setup]:
    if backend not in DEVICE_BACKENDS:
        return [Setup(backend, "" if device.type == "cpu" else "decoded")]
    ways = ["staged", "resident"]
    if backend in ("triton", "nvcomp") and device.type == "cuda" and not torch.version.hip:
        ways = ["fetched", *ways, "pageable"]
    codecs = DEVICE_BACKENDS[backend].codecs if backend == "nvcomp" else ["auto"]
    return [Setup(backend, way, codec) for codec in codecs for way in ways]


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
