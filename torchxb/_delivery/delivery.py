"""Turns a batch that was taken from a store into tensors on a device."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchxb._core.array import Column
from torchxb._core.backends import DEVICE_BACKENDS, BackendUnavailableError
from torchxb._core.codecs import Codec
from torchxb._core.errors import warn_once
from torchxb._core.field import Field
from torchxb._core.lock import Guard
from torchxb._core.options import Options
from torchxb._delivery.device.choice import choose, resolved
from torchxb._delivery.device.link import Link, Pinner
from torchxb._delivery.device.route import Route
from torchxb._delivery.outputs import Outputs


class Delivery:
    """Serves whichever device it is asked for, one at a time. Callers hold the store's lock."""

    def __init__(
        self,
        options: Options,
        device: torch.device | None,
        outputs: Outputs,
        guard: Guard,
        in_epochs: bool,
    ) -> None:
        """With no `device`, as after loading, nothing is probed or pinned before a sample."""
        self._options = options
        self._outputs = outputs
        self._guard = guard
        self._in_epochs = in_epochs
        self._pinner = Pinner(device, is_wanted=options.pin_memory is not False)
        self._device: torch.device | None = None  # the one that `_route` leads to
        self._route: Route | None = None  # None if the host decodes for itself
        self._host: torch.device | None = None  # then the very object that was last passed
        if device is not None and options.backend in DEVICE_BACKENDS:
            choose(options.backend, resolved(device))

    def allocate_page(self, size: int) -> NDArray[np.uint8]:
        page = self._pinner.allocate(size)
        self._guard.has_pinned_pages |= page.base is not None
        return page

    def backend(self, field: Field, device: torch.device, codecs: str | None = None) -> str:
        """The names of whoever decodes this field, whose `codecs` are joined by "+"."""
        host = field.kernels.NAME
        try:
            route = self._route_to(device)
        except (AssertionError, ImportError, RuntimeError):  # as torch says that a device is absent
            return host
        if route is None or not route.takes(field):
            return host
        kinds = [Codec(codec).kind for codec in (codecs or field.codec.label).split("+")]
        names = [route.decoders[kind].name if kind in route.decoders else host for kind in kinds]
        return "+".join(dict.fromkeys(names))

    def tensors(self, batch: list[Column], device: torch.device) -> list[torch.Tensor]:
        if device is self._host:
            return self._outputs.tensors(batch)
        route = self._route_to(device)
        if route is not None:
            return route.tensors(batch)
        self._host = device
        return self._outputs.tensors(batch)

    def _route_to(self, device: torch.device) -> Route | None:
        device = resolved(device)
        if device != self._device:
            route = self._new_route(device)
            self._pinner.device = device
            self._device, self._route, self._host = device, route, None
        return self._route

    def _new_route(self, device: torch.device) -> Route | None:
        torch.empty(0, device=device)  # an absent device is not a back end's fault
        options, unmet = self._options, []
        is_resident = options.storage == "device"
        try:
            decoders = choose(options.backend, device, is_resident)
        except BackendUnavailableError as error:
            unmet.append(str(error))
            decoders = choose("auto", device, is_resident)
        if is_resident and not decoders and device.type != "cpu":
            unmet.append(f"storage='device' needs a back end that decodes on {device}")
        if options.pin_memory and device.type != "cuda":
            unmet.append(f"pin_memory=True is for CUDA, not for {device}")
        if unmet:
            warn_once(f"This buffer takes the default instead, since {'; '.join(unmet)}.")
        if device.type == "cpu" and not decoders:
            return None
        return Route(Link(device, self._pinner), decoders, is_resident, self._in_epochs)
