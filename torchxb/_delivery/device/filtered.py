"""The filters of a batch: found on the host, sent up with its plan, and undone on the device."""

from typing import NamedTuple

from torch import Tensor, uint8

from torchxb._delivery.device.whole import Span
from torchxb._delivery.packed import Arena
from torchxb_kernels.filters.on_device import Group, find_groups, undo
from torchxb_kernels.interface import HostKernels, Refs
from torchxb_kernels.page_table import PageTable


class StagedFilter(NamedTuple):
    """Some items of one output tensor, which hold stored bytes until their filter is undone."""

    out: Tensor
    item_bytes: int
    group: Group
    spans: list[Span]  # where the group's arrays lie in staging

    def undo(self, landing: Tensor) -> None:
        items = self.out.view(-1).view(uint8).view(-1, self.item_bytes)
        undo(items, self.group, [span.view_of(landing) for span in self.spans])


def stage_filters(
    host: HostKernels, table: PageTable, refs: Refs, out: Tensor, staging: Arena
) -> list[StagedFilter]:
    """For the items `refs`, which a plan decodes into `out`."""
    staged = []
    for group in find_groups(host, table, refs):
        spans = [Span(staging.put(array), array.shape, array.dtype) for array in group.arrays]
        staged.append(StagedFilter(out, table.item_bytes, group, spans))
    return staged
