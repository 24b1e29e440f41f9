"""The hardware and versions that a figure or a bug report belongs to."""

import argparse
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import torchxb
from torchxb._core.stats import format_bytes


def describe(*packages: str) -> dict[str, str | int]:
    """The processor, the system, and the versions of the core packages and of `packages`."""
    return {
        "processor": _processor(),
        "cores": os.cpu_count() or 1,
        "instruction_set": _instruction_set(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torchxb": torchxb.__version__,
        "torch": str(torch.__version__),
        **{name: _version(name) for name in ("numpy", "stable-baselines3", *packages)},
    }


def devices() -> dict[str, str]:
    """Each device that torch can use here, and what it is."""
    found = {"cpu": _processor()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        memory = format_bytes(card.total_memory)
        found[f"cuda:{index}"] = f"{card.name}, {memory}, capability {card.major}.{card.minor}"
    for index in range(torch.xpu.device_count() if torch.xpu.is_available() else 0):
        found[f"xpu:{index}"] = torch.xpu.get_device_name(index)
    if torch.backends.mps.is_available():
        found["mps:0"] = f"the GPU of {_processor()}"
    return found


def device_argument(text: str) -> torch.device:
    """The type of a `--device` argument."""
    found = devices()
    if text not in found and f"{text}:0" not in found:
        raise argparse.ArgumentTypeError(f"no device {text!r} here: use {' or '.join(found)}")
    return torch.device(text)


def _processor() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            query = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(query, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _instruction_set() -> str:
    try:
        from torchxb_kernels import native
    except ImportError:
        return "none (the C extension is missing)"
    return native.instruction_set()


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
