"""The back ends that decode on a device. Each is a module with a `prepare(device) -> Kernels`.

That raises AbsentError for the wrong device, and compiles nothing before the first launch. The
kernels only queue work, on the device's current stream, and never wait for it.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from torchxb_kernels.plan import Plan, Section

# Takes a section, the tensor that holds its plan, the source and the output. All are uint8.
Decode: TypeAlias = Callable[[Section, Tensor, Tensor, Tensor], None]
# Takes a plan, the address of its pinned staging buffer, and the landing tensor. It copies that
# buffer and does its FetchJobs.
Fetch: TypeAlias = Callable[[Plan, int, Tensor], None]


class Kernels(NamedTuple):
    """What a back end offers on one device, which must be the current one when they are called."""

    decode: Decode
    reaches_any_tensor: bool = False  # whether an offset may lead from one tensor into another
    fetch: Fetch | None = None


class AbsentError(RuntimeError):
    """A back end is not installed, or is not for this device. It is not broken."""


def rows_of(section: Section, plan: Tensor, fields: tuple[str, ...]) -> Tensor:
    """A section's jobs, as a row of int64 for each."""
    end = section.start + 8 * len(fields) * section.jobs
    return plan[section.start : end].view(torch.int64).view(section.jobs, len(fields))
