"""Hands page tables to the C packer: see Note [Plans] and Note [Gathered pages]."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.interface import Expand, Refs
from torchxb_kernels.native import _native
from torchxb_kernels.native.decoder import _describe
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import Plan, Section, Source, as_bytes
from torchxb_kernels.selection import Index, Selectable

# These make named tuples without running Python, which every sample would notice.
_as_plan, _as_section = partial(tuple.__new__, Plan), partial(tuple.__new__, Section)


def gather(
    table: PageTable, refs: Refs, kinds: int, expand: Expand, page: NDArray[np.uint8], start: int
) -> tuple[Refs, int]:
    gathered = np.empty(len(refs), np.int64)
    return gathered, _native.gather(_describe(table), refs, kinds, expand, page, start, gathered)


def plan(
    columns: list[Selectable],
    index: Index | None,
    sources: list[Source],
    outs: list[int],
    kinds: int,
    origin: int,
    page: NDArray[np.uint8],
    start: int,
) -> Plan:
    fields = [(_describe(table), *rest) for table, *rest in sources]
    made = _native.plan(columns, index, fields, outs, kinds, origin, page, start)
    if made is None:  # the C takes only usual arrays, so NumPy selects, and it plans their bytes
        arrays: list[Selectable] = list(as_bytes(columns, index, sources))
        return plan(arrays, None, sources, outs, kinds, origin, page, start)
    made_plan = _as_plan(made)
    made_plan.sections[:] = map(_as_section, made_plan.sections)
    return made_plan
