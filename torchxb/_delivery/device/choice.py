"""Chooses who decodes each codec on a device, when a batch first needs it."""

import importlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import cast

import torch

from torchxb._core.backends import DEVICE_BACKENDS, BackendUnavailableError
from torchxb._core.errors import warn_once
from torchxb._delivery.device import self_check
from torchxb._delivery.device.link import refuse_graph_capture
from torchxb_kernels.device import AbsentError, Fetch, Kernels

_PREFERRED = ("triton", "metal", "torch", "nvcomp")  # what "auto" considers, the best first
_FOR_DEVICE_TYPE = {"triton": "cuda", "nvcomp": "cuda", "metal": "mps"}

# By back end, device and subject: why its self-check failed, or None if it passed.
_problems: dict[tuple[str, torch.device, str], str | None] = {}


class Choice:
    """The back ends of one buffer on one device. The host decodes what none of them does."""

    def __init__(self, backend: str, device: torch.device, is_resident: bool) -> None:
        self._device = device
        self._decoders: list[str] = []
        self._copiers: list[str] = []  # These can put raw frames in their places.
        if backend in DEVICE_BACKENDS:
            self._decoders = [backend]
            self._copiers = ["triton", "torch"] if backend == "nvcomp" else [backend]
        elif backend == "auto" and device.type != "cpu":
            names = [n for n in _PREFERRED if _FOR_DEVICE_TYPE.get(n, device.type) == device.type]
            if names[0] != "torch" and not is_resident:
                # Tensor operations take longer than uploading the decoded batch.
                names.remove("torch")
            self._decoders = self._copiers = names

    @property
    def has_backends(self) -> bool:
        """Whether any back end is even considered."""
        return bool(self._decoders)

    def expected(self, codec: str) -> str | None:
        """The back end for a codec, as far as is known without compiling anything."""
        names = self._present(codec)
        return next((name for name in names if not _problems.get(self._key(name, codec))), None)

    def kernels(self, codec: str) -> Kernels | None:
        """Those that decode a codec and passed their self-check. "none" asks who copies frames."""
        for name in self._present(codec):
            if not (problem := _examine(*self._key(name, codec))):
                return _prepare(name, self._device)
            successor = self.expected(codec)
            instead = f"The {successor} back end" if successor else "The host"
            warn_once(
                f"torchxb's {name} back end cannot run on {self._device}: {problem}. {instead} "
                "decodes instead, which is as exact but slower."
            )
        return None

    def expects_to_fetch(self) -> bool:
        """Whether a kernel will read pinned pages, as far as is known without compiling it."""
        name = self.expected("none")
        if name is None or _problems.get((name, self._device, self_check.FETCH)):
            return False
        return has_fetch(name, self._device)

    def fetch(self) -> Fetch | None:
        """The kernel that reads pinned pages in place, if there is one that works."""
        kernels, name = self.kernels("none"), self.expected("none")
        if name is None or kernels is None or kernels.fetch is None:
            return None
        if problem := diagnose_fetch(name, self._device):
            warn_once(
                f"torchxb's {name} back end cannot read pinned pages from {self._device}: "
                f"{problem}. The host copies records instead, which is as exact but slower."
            )
            return None
        return kernels.fetch

    def _key(self, name: str, codec: str) -> tuple[str, torch.device, str]:
        return name, self._device, "rle" if codec == "none" else codec

    def _present(self, codec: str) -> Iterator[str]:
        """The installed back ends for a codec, the best first."""
        names, codec = (self._copiers, "rle") if codec == "none" else (self._decoders, codec)
        capable = (name for name in names if codec in DEVICE_BACKENDS[name].codecs)
        return (name for name in capable if is_present(name, self._device))


def require(backend: str, device: torch.device) -> None:
    """Raises BackendUnavailableError if this names a device back end that cannot run there."""
    if backend in DEVICE_BACKENDS and (problem := diagnose(backend, device := resolved(device))):
        raise BackendUnavailableError(f"backend={backend!r} cannot run on {device}: {problem}")


def is_present(name: str, device: torch.device) -> bool:
    """Whether a back end is installed and is for this device. It may still be broken."""
    try:
        _prepare(name, device)
    except Exception as error:  # Any other error means broken, which `_examine` reports.
        return not isinstance(error, AbsentError)
    return True


def has_fetch(name: str, device: torch.device) -> bool:
    """Whether a back end has a kernel that reads pinned pages. It may still be broken."""
    with suppress(Exception):  # `_examine` reports it.
        return device.type == "cuda" and _prepare(name, device).fetch is not None
    return False


def diagnose(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device, or None if it passes a self-check for each codec."""
    problems = (_examine(name, device, codec) for codec in DEVICE_BACKENDS[name].codecs)
    return next(filter(None, problems), None)


def diagnose_fetch(name: str, device: torch.device) -> str | None:
    """The same for a back end's kernel that reads pinned pages."""
    return _examine(name, device, self_check.FETCH)


def survey(device: torch.device) -> dict[str, str | None]:
    """`diagnose` for each device back end."""
    return {name: diagnose(name, resolved(device)) for name in DEVICE_BACKENDS}


def resolved(device: torch.device) -> torch.device:
    """A bare "cuda" means the current GPU, which may change from one call to the next."""
    if device.index is None and device.type == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


@cache
def _prepare(name: str, device: torch.device) -> Kernels:
    backend = DEVICE_BACKENDS[name]
    try:
        module = importlib.import_module(f"torchxb_kernels.device.{backend.module}")
    except ImportError as error:
        if error.name not in ("triton", "nvidia"):
            raise
        raise AbsentError(f"it is not installed ({backend.install})") from None
    return cast(Kernels, module.prepare(device))


def _examine(name: str, device: torch.device, subject: str) -> str | None:
    """Once in a process, has a back end decode a known batch. Returns what went wrong."""
    key = name, device, subject
    if key not in _problems:
        if device.type == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            refuse_graph_capture()  # or the back end would be remembered as broken
        try:
            self_check.check(name, _prepare(name, device), subject, device)
            _problems[key] = None
        except AbsentError as error:
            _problems[key] = str(error)
        except torch.OutOfMemoryError:  # which is not remembered, since it may pass
            raise
        except Exception as error:  # a compiler, a driver or a loader may raise anything
            _problems[key] = f"{type(error).__name__}: {error}"
    return _problems[key]
