"""Show versions, devices and back ends, fit to paste into a bug report."""

import argparse
import textwrap

import numpy as np
import torch

from torchxb._cli import machine
from torchxb._cli.terminal import table
from torchxb._core.backends import Backend
from torchxb._delivery.device import choice
from torchxb._tensor.buffer import TensorBuffer

_PACKAGES = (
    *("gymnasium", "lz4", "zstandard", "sb3-contrib", "ale-py", "ray"),
    *("triton", "nvidia-libnvcomp-cu12", "nvidia-libnvcomp-cu13"),
)


def run(args: argparse.Namespace) -> None:
    print(table([[name.replace("_", " "), str(fact)] for name, fact in facts().items()], 2))
    for device, description in machine.devices().items():
        verdicts = [
            [name, f"unavailable: {' '.join(problem.split())}" if problem else "self-check passed"]
            for name, problem in survey(torch.device(device)).items()
        ]
        print(f"\nBack ends on {device} ({description})")
        print(textwrap.indent(table(verdicts, text_columns=2), "  "))


def facts() -> dict[str, str | int]:
    """The machine and the versions that matter to a bug report."""
    found = machine.describe(*_PACKAGES) | {"torch threads": torch.get_num_threads()}
    return found | {"CUDA": torch.version.cuda or "none", "ROCm": torch.version.hip or "none"}


def survey(device: torch.device) -> dict[str, str | None]:
    """For each back end, why it cannot serve `device`, or None if it passed its self-check."""
    names: tuple[Backend, ...] = ("native", "numpy")
    host: dict[str, str | None] = {name: _host_problem(name, device) for name in names}
    return host | choice.survey(device)


def _host_problem(backend: Backend, device: torch.device) -> str | None:
    """Stores a dot that moves over stripes, in each codec, and reads it back."""
    frames = np.tile(np.arange(40, dtype=np.uint8) // 8, (12, 40, 1))
    frames[np.arange(12), 3, np.arange(12)] = 255
    try:
        for codec in ("rle", "pixel", "lz4", "zstd", "gzip", "none"):
            buffer = TensorBuffer(len(frames), device=device, codec=codec, backend=backend)
            buffer.extend(frames)
            if not np.array_equal(buffer[:].cpu().numpy(), frames):
                return f"its self-check gave wrong values with {codec}"
    except Exception as error:  # Any failure belongs in the report, and must not end it.
        return f"{type(error).__name__}: {error}"
    return None
