"""Chooses who decodes each codec on a device, when a batch first needs it."""

import importlib
from functools import cache
from typing import cast

import torch

from torchxb._core.backends import DEVICE_BACKENDS, BackendUnavailableError
from torchxb._core.errors import warn_once
from torchxb._delivery.device import self_check
from torchxb_kernels.device import AbsentError, DeviceKernels, Fetch, Kernels

_PREFERRED = ("triton", "metal", "torch", "nvcomp")  # what "auto" considers, the best first
_FOR_DEVICE_TYPE = {"triton": "cuda", "nvcomp": "cuda", "metal": "mps"}

# By back end, device and subject: why its self-check failed, or None if it passed.
_problems: dict[tuple[str, torch.device, str], str | None] = {}


class Choice:
    """The back ends of one buffer on one device. The host decodes what none of them does."""

    def __init__(self, backend: str, device: torch.device, is_resident: bool) -> None:
        """Raises BackendUnavailableError if a back end is named and cannot run."""
        self._device = device
        self._names: list[str] = []
        self._copiers: list[str] = []
        if backend in DEVICE_BACKENDS:
            if problem := diagnose(backend, device):
                raise BackendUnavailableError(
                    f"backend={backend!r} cannot run on {device}: {problem}"
                )
            self._names = [backend]
            self._copiers = ["triton", "torch"] if backend == "nvcomp" else [backend]
        elif backend == "auto" and device.type != "cpu":
            names = [n for n in _PREFERRED if _FOR_DEVICE_TYPE.get(n, device.type) == device.type]
            if device.type == "cuda" and not is_resident:
                # Tensor operations take longer than uploading the decoded batch.
                names.remove("torch")
            self._names = self._copiers = names

    @property
    def has_backends(self) -> bool:
        """Whether any back end is even considered."""
        return bool(self._names)

    def expected(self, codec: str) -> str | None:
        """The back end for a codec, as far as is known without compiling anything."""
        name = self._first_present(codec)
        return None if name is None or _problems.get(self._key(name, codec)) else name

    def kernels(self, codec: str) -> Kernels | None:
        """Those that decode a codec and passed their self-check. "none" asks who copies frames."""
        name = self._first_present(codec)
        if name is None:
            return None
        if problem := _examine(*self._key(name, codec)):
            warn_once(
                f"torchxb's {name} back end cannot run on {self._device}: {problem}. The host "
                "decodes instead, which is as exact but uploads more."
            )
            return None
        return _prepare(name, self._device)

    def fetch(self) -> Fetch | None:
        """The kernel that reads pinned pages in place, if there is one that works."""
        name, kernels = self.expected("none"), self.kernels("none")
        if name is None or kernels is None or kernels.fetch is None:
            return None
        if problem := _examine(name, self._device, self_check.FETCH):
            warn_once(
                f"torchxb's {name} back end cannot read pinned pages from {self._device}: "
                f"{problem}. The host copies records instead, which is as exact but slower."
            )
            return None
        return kernels.fetch

    def _key(self, name: str, codec: str) -> tuple[str, torch.device, str]:
        return name, self._device, "rle" if codec == "none" else codec

    def _first_present(self, codec: str) -> str | None:
        names, codec = (self._copiers, "rle") if codec == "none" else (self._names, codec)
        capable = (name for name in names if codec in DEVICE_BACKENDS[name].codecs)
        return next((name for name in capable if is_present(name, self._device)), None)


def is_present(name: str, device: torch.device) -> bool:
    """Whether a back end is installed and is for this device. It may still be broken."""
    try:
        _prepare(name, device)
    except Exception as error:  # `_examine` reports any other
        return not isinstance(error, AbsentError)
    return True


def diagnose(name: str, device: torch.device) -> str | None:
    """Why a back end cannot run on a device, or None if it passes a self-check for each codec."""
    problems = (_examine(name, device, codec) for codec in DEVICE_BACKENDS[name].codecs)
    return next(filter(None, problems), None)


def survey(device: torch.device) -> dict[str, str | None]:
    """`diagnose` for each device back end."""
    return {name: diagnose(name, resolved(device)) for name in DEVICE_BACKENDS}


def resolved(device: torch.device) -> torch.device:
    """A bare "cuda" means the current GPU, which may change from one call to the next."""
    if device.index is None and device.type == "cuda" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def forget() -> None:
    """Makes every back end be built and checked again."""
    _problems.clear()
    _prepare.cache_clear()


@cache
def _prepare(name: str, device: torch.device) -> Kernels:
    backend = DEVICE_BACKENDS[name]
    try:
        module = importlib.import_module(f"torchxb_kernels.device.{backend.module}")
    except ImportError as error:
        if error.name not in ("triton", "nvidia"):
            raise
        raise AbsentError(f"it is not installed ({backend.install})") from None
    return cast(DeviceKernels, module).prepare(device)


def _examine(name: str, device: torch.device, subject: str) -> str | None:
    """Once in a process, has a back end decode a known batch. Returns what went wrong."""
    key = name, device, subject
    if key not in _problems:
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
