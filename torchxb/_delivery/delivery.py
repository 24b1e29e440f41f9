"""Turns rows of a store's columns into tensors on a device."""

from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.compiler import is_dynamo_compiling

from torchxb._core.backends import BackendUnavailableError
from torchxb._core.codecs import Codec
from torchxb._core.errors import warn_once
from torchxb._core.field_reader import FieldReader
from torchxb._core.lock import Guard
from torchxb._core.options import Options
from torchxb._delivery.device.choice import Choice, require, resolved
from torchxb._delivery.device.link import Link
from torchxb._delivery.device.pinning import Pinner, may_pin_page
from torchxb._delivery.device.route import Route
from torchxb._delivery.outputs import Outputs
from torchxb._delivery.selecting import is_regular, take
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.selection import Index


class Delivery:
    """Serves whichever device it is asked for, one at a time. Callers hold the store's lock."""

    def __init__(
        self,
        options: Options,
        device: torch.device | None,
        kernels: HostKernels,
        guard: Guard,
        in_epochs: bool,
    ) -> None:
        """With no `device`, as after loading, nothing is checked or pinned before a sample."""
        self._options = options
        self._kernels = kernels
        self.outputs = Outputs(kernels)
        self._guard = guard
        self._in_epochs = in_epochs
        self._pinner = Pinner(device, is_wanted=options.pin_memory is not False)
        self._device: torch.device | None = None  # the one that `_route` leads to
        self._route: Route | None = None  # None if the batch stays on the host
        self._choice: Choice | None = None
        # A caller usually passes the same object each time, which then need not be looked up.
        self._last_asked: torch.device | None = None
        self._gpu_last_meant: int | None = None  # if that was "cuda" with no index
        if device is not None:
            require(options.backend, device)
            self._choice = Choice(options.backend, device, options.storage == "device")

    def allocate_page(self, size: int) -> NDArray[np.uint8]:
        """Pinned only if a kernel is to fetch from it, and the system has room."""
        self._pinner.release_unread()
        if not (self._pinner.pins and self._will_fetch() and may_pin_page(size)):
            return np.empty(size, np.uint8)
        page = self._pinner.allocate(size)
        self._guard.has_pinned_pages |= page.base is not None
        return page

    def _will_fetch(self) -> bool:
        options, choice = self._options, self._choice
        if choice is None or self._in_epochs or options.storage == "device":
            return False
        label = Codec(options.codec).label if isinstance(options.codec, str) else "auto"
        codec = label.partition("/")[0]
        return choice.expects_to_fetch() and (codec == "auto" or bool(choice.expected(codec)))

    def release_pinned(self) -> None:
        """Unpins the pages that have been dropped. The next sample or new page would do so too."""
        self._pinner.release_unread(may_wait=True)

    def backend(self, field: FieldReader, device: torch.device, codecs: str) -> str:
        """The names of whoever decodes this field, whose `codecs` are joined by "+"."""
        host = self._kernels.NAME
        try:
            route = self.route_to(device)
        except (AssertionError, ImportError, RuntimeError):  # The device is absent.
            return host
        if route is None or self._choice is None or route.narrows(field.spec.dtype):
            return host
        names = (self._choice.expected(codec.partition("/")[0]) for codec in codecs.split("+"))
        return "+".join(dict.fromkeys(name or host for name in names))

    def take(self, columns: list[Any], index: Index) -> list[Any]:
        """Each `column[index]`, in a new array. A compressed column stays compressed."""
        return take(self._kernels, columns, index)

    def tensors(
        self, columns: list[Any], index: Index | None, device: torch.device
    ) -> list[torch.Tensor]:
        """Each `column[index]`, on a device. With no index, the columns are the batch."""
        if is_dynamo_compiling():  # A trace would take in the self-check, which would then fail.
            untraced = torch.compiler.disable(self.tensors)  # type: ignore[no-untyped-call]
            return cast("list[torch.Tensor]", untraced(columns, index, device))
        if index and not is_regular(index):
            columns, index = self.take(columns, index), None
        is_same = device is self._last_asked and (
            self._gpu_last_meant is None or self._gpu_last_meant == torch.cuda.current_device()
        )
        route = self._route if is_same else self.route_to(device)
        return (route or self.outputs).tensors(columns, index)

    def route_to(self, device: torch.device) -> Route | None:
        """None if batches for that device are simply decoded on the host."""
        target, self._last_asked = resolved(device), None
        if target != self._device:
            torch.empty(0, device=target)  # An absent device raises here, and not in a self-check.
            choice, route = self._choose(target), None
            if target.type != "cpu" or choice.has_backends:
                link, is_resident = Link(target, self._pinner), self._options.storage == "device"
                route = Route(link, self._kernels, choice, is_resident, self._in_epochs)
            self._pinner.move_to(target)
            self._device, self._choice, self._route = target, choice, route
        self._gpu_last_meant = None if target is device else target.index
        self._last_asked = device
        return self._route

    def _choose(self, device: torch.device) -> Choice:
        """Warns of each option that this device cannot honour, as after loading."""
        options, unmet = self._options, []
        is_resident = options.storage == "device"
        try:
            require(options.backend, device)
            choice = Choice(options.backend, device, is_resident)
        except BackendUnavailableError as error:
            unmet.append(str(error))
            choice = Choice("auto", device, is_resident)
        if is_resident and not choice.has_backends and device.type != "cpu":
            unmet.append(f"storage='device' needs a back end that decodes on {device}")
        if options.pin_memory and device.type != "cuda":
            unmet.append(f"pin_memory=True is for CUDA, not for {device}")
        if unmet:
            warn_once(f"This buffer takes the default instead, since {'; '.join(unmet)}.")
        return choice
