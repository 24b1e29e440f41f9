"""Chooses who decodes each kind of record on a device."""

import importlib
from functools import cache
from typing import NamedTuple, cast

import torch

from torchxb._core.backends import DEVICE_BACKENDS, BackendUnavailableError
from torchxb._core.errors import warn_once
from torchxb._delivery.device import self_check
from torchxb._delivery.device.route import Decoder
from torchxb_kernels.device import AbsentError, DeviceKernels
from torchxb_kernels.format import Kind

# For each family of codecs, the back ends that "auto" considers, the best first.
_PREFERRED = (("triton", "metal", "torch"), ("nvcomp",))
_FOR_DEVICE_TYPE = {"triton": "cuda", "nvcomp": "cuda", "metal": "mps"}


class Verdict(NamedTuple):
    decoders: dict[Kind, Decoder]  # empty if there is a problem
    problem: str | None = None
    is_absent: bool = False  # as against present and broken


def choose(backend: str, device: torch.device, is_resident: bool = False) -> dict[Kind, Decoder]:
    """The host decodes whatever kinds are left out. Raises if a named back end cannot run."""
    if backend in DEVICE_BACKENDS:
        verdict = examine(backend, device)
        if verdict.problem:
            raise BackendUnavailableError(
                f"backend={backend!r} cannot run on {device}: {verdict.problem}"
            )
        if backend == "nvcomp" and (triton := examine("triton", device).decoders):
            return {**verdict.decoders, Kind.RAW: triton[Kind.RAW]}  # to put frames in their stacks
        return verdict.decoders
    decoders: dict[Kind, Decoder] = {}
    for family in _PREFERRED if backend == "auto" and device.type != "cpu" else ():
        for name in family:
            if _FOR_DEVICE_TYPE.get(name, device.type) != device.type:
                continue
            # Tensor operations touch 300 times the bytes that they make. Uploading those is less.
            if name == "torch" and device.type == "cuda" and not is_resident:
                continue
            verdict = examine(name, device)
            if verdict.is_absent:
                continue
            if verdict.problem:
                warn_once(
                    f"torchxb's {name} back end cannot run on {device}: {verdict.problem}. The "
                    "host decodes instead, which is as exact but uploads more."
                )
            decoders |= verdict.decoders
            break
    return decoders


def survey(device: torch.device) -> dict[str, str | None]:
    """For each device back end, why it cannot run there, or None if it passed its self-check."""
    return {name: examine(name, resolved(device)).problem for name in DEVICE_BACKENDS}


def resolved(device: torch.device) -> torch.device:
    """A bare "cuda" means the current GPU, which may change from one call to the next."""
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


@cache
def examine(name: str, device: torch.device) -> Verdict:
    """Once in a process, builds a back end and has it decode a known batch."""
    module, install = DEVICE_BACKENDS[name]
    try:
        kernels = cast(DeviceKernels, importlib.import_module(f"torchxb_kernels.device.{module}"))
        decoders = dict.fromkeys(kernels.KINDS, Decoder(name, kernels.prepare(device)))
        self_check.check(decoders, device)
    except AbsentError as error:
        return Verdict({}, str(error), is_absent=True)
    except torch.OutOfMemoryError:  # which is not remembered, since it may pass
        raise
    except Exception as error:  # a compiler, a driver or a loader may raise anything
        if isinstance(error, ImportError) and error.name in ("triton", "nvidia"):
            return Verdict({}, f"it is not installed ({install})", is_absent=True)
        return Verdict({}, f"{type(error).__name__}: {error}")
    return Verdict(decoders)
