"""Plans a batch in one staging buffer, sends that, and has it decoded. See Note [Plans]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchxb._core.array import by_field, refs_of, stored_arrays
from torchxb._core.backends import packer_of
from torchxb._core.field import Field
from torchxb._core.field_reader import FieldReader
from torchxb._delivery.device.decoders import Backends, Decoders
from torchxb._delivery.device.link import Link, Staging
from torchxb._delivery.device.mirror import Mirror
from torchxb._delivery.device.whole import Span, stage_whole, torch_dtype
from torchxb._delivery.selecting import take
from torchxb_kernels.filters.on_device import Group, find_groups, undo
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import GATHERED_SHIFT, Plan, Source
from torchxb_kernels.selection import Index

_OUTPUT_ALIGNMENT = 512  # that of torch's own tensors on CUDA: see Note [Outputs are aligned]
_RAW, _LIBRARY_KINDS = int(Kind.RAW), {kind for kind in Kind if not KINDS[kind].is_tiled}
_ON_MPS: dict[Any, Any] = {np.float64: np.float32, np.complex128: np.complex64}
_shape_and_dtype = attrgetter("shape", "dtype")

# How a batch's frames reached the device. Note [Plans] has the first three. "pageable" is staged
# with nothing pinned, on CUDA, and "decoded" frames were decoded by the host and went up whole.
Way: TypeAlias = Literal["fetched", "staged", "resident", "pageable", "decoded"]
# An output as rows of bytes, those of its items that share a filter, and where that filter's arrays
# lie in staging.
_StagedFilter: TypeAlias = tuple[Tensor, Group, list[Span]]


@dataclass
class _Part:
    """Columns that share a plan."""

    columns: list[Any]
    rows: Index | None
    fields: dict[FieldReader, list[int]]  # each with the positions of its columns
    tensors: list[Tensor]  # the output of each column
    outs: list[int]  # where each of those lies: an offset in `out`, or with no `out` an address
    out: Tensor | None
    # `Route._plan` sets the rest.
    records: Tensor | None = None  # a mirror's bytes, or None for the landing tensor
    mirrors: Sequence[Mirror] = ()
    filters: Sequence[_StagedFilter] = ()


class Route:
    """The way to one device. Callers hold the store's lock."""

    def __init__(
        self, link: Link, host: HostKernels, backends: Backends, is_resident: bool, in_epochs: bool
    ) -> None:
        self.may_fetch = True  # `torchxb check` turns this off, to try the staged way too
        self.ways_taken: set[Way] = set()  # by all batches so far
        self.bytes_sent = 0  # across the bus, for the last batch
        self._link = link
        self._host, self._packer = host, packer_of(host.NAME)
        self._decoders = Decoders(backends)
        self._templates = lru_cache(maxsize=64)(partial(_templates, link.device))
        self._narrowed = _ON_MPS if link.device.type == "mps" else {}
        self._is_resident = is_resident or in_epochs
        self._will_grow = not in_epochs
        self._has_met_filters = False  # Until then, no batch spends time looking for them.
        self._mirrors: WeakKeyDictionary[PageTable, Mirror] = WeakKeyDictionary()

    def narrows(self, dtype: np.dtype[Any]) -> bool:
        """Whether the device lacks this dtype, so that the host must decode and convert."""
        return dtype.type in self._narrowed

    def tensors(self, columns: list[Any], index: Index | None) -> list[Tensor]:
        """Each `column[index]` on the device. With no index, the columns are the batch."""
        gpu = self._link.gpu
        if gpu is not None and gpu != torch.cuda.current_device():
            with torch.cuda.device(gpu):  # Triton and nvCOMP launch on the current GPU.
                return self.tensors(columns, index)
        fields = by_field(columns)
        copier = self._decoders.copier if fields else None
        if not (copier and copier.reaches_any_tensor):
            batch = take(self._host, columns, index) if index else columns
            return self._field_by_field(batch, fields)
        rows, axes = (index[0].shape, len(index)) if index else ((), 0)
        templates = self._templates(rows, axes, *map(_shape_and_dtype, columns))
        tensors = list(map(torch.empty_like, templates))
        addresses = list(map(Tensor.data_ptr, tensors))
        self._deliver([_Part(columns, index, fields, tensors, addresses, None)], [])
        return tensors

    def _field_by_field(
        self, batch: list[Any], fields: dict[FieldReader, list[int]]
    ) -> list[Tensor]:
        """For back ends that write one tensor a launch, and for the host. Arrays go up whole."""
        tensors: dict[int, Tensor] = {}
        parts = []
        for field, members in fields.items():
            if not self._decodes(field):
                self.ways_taken.add("decoded")
                continue
            columns = [batch[c] for c in members]
            *starts, size = _side_by_side([column.nbytes for column in columns])
            out = self._link.landing.new_empty(size)
            for c, start in zip(members, starts, strict=True):
                # `data` has its own version counter: autograd must not take a column for another.
                tensors[c] = Span(start, batch[c].shape, field.spec.dtype).view_of(out).data
            outputs = [tensors[c] for c in members]
            parts.append(_Part(columns, None, by_field(columns), outputs, starts, out))
        whole = [c for c in range(len(batch)) if c not in tensors]
        for c, span in zip(whole, self._deliver(parts, [batch[c] for c in whole]), strict=True):
            tensors[c] = span.view_of(self._link.landing).clone()
        return [tensors[c] for c in range(len(batch))]

    def _deliver(self, parts: list[_Part], whole: list[Any]) -> list[Span]:
        """Decodes the parts. Returns where the `whole` columns lie in the landing tensor."""
        link = self._link
        staging = link.begin(self._resident_tensors)
        while True:  # Plans depend on the sizes of both buffers, so if one grows they start again.
            needed = size = len(staging.bytes)
            staging.clear()
            spans = stage_whole(whole, staging, self._narrowed) if whole else []
            plans = []
            for part in parts:
                plans.append(plan := self._plan(part, staging))
                needed = max(needed, plan.scratch_end)
            if len(staging.bytes) == size and link.has_room(needed):
                break

        self.bytes_sent = staging.used
        if parts and plan.fetched_bytes:  # Only a batch of one part is fetched.
            link.send(staging, plan, self._decoders.fetch)
            self.bytes_sent += plan.fetched_bytes
            self.ways_taken.add("fetched")
        else:
            link.send(staging)
        for part, plan in zip(parts, plans, strict=True):
            if plan.staged_bytes:
                self.ways_taken.add("pageable" if link.is_pageable(staging) else "staged")
            self._launch(part, plan, link.landing)
        return spans

    def _launch(self, part: _Part, plan: Plan, landing: Tensor) -> None:
        for mirror in part.mirrors:
            mirror.apply(landing)
            self.ways_taken.add("resident")
        records = landing if part.records is None else part.records
        out = landing if part.out is None else part.out
        for section in plan.sections:
            decode = self._decoders.by_kind[section.kind].decode
            if section.kind in _LIBRARY_KINDS:  # from records to scratch
                decode(section, landing, records, landing)
            else:  # from scratch or records to the output
                decode(section, landing, landing if section.kind == _RAW else records, out)
        for items, group, spans in part.filters:
            undo(items, group, [span.view_of(landing) for span in spans])

    def _plan(self, part: _Part, staging: Staging) -> Plan:
        """Writes the part's plan to staging. `Packer.plan` says what `origin` is."""
        origin = self._link.landing.data_ptr() if part.out is None else 0
        sources, part.mirrors = [], ()
        for reader, members in part.fields.items():
            table, places, is_resident = reader.table, None, False
            # Pages that came from another process are read only once, so they get no mirror.
            if self._is_resident and isinstance(reader, Field):
                if (mirror := self._mirrors.get(table)) is None:
                    mirror = self._mirrors[table] = Mirror(self._link, self._will_grow)
                mirror.stage(reader, staging)
                part.mirrors, is_resident = (*part.mirrors, mirror), True
                places = mirror.places if part.out is not None else mirror.addresses()
                # A field of nothing but zeros has no pages, and kernels take no empty tensors.
                part.records = mirror.bytes if part.out is not None and table.pages else None
            elif origin and self._can_fetch(staging):
                places = self._link.page_addresses(table)
            sources.append(Source(table, members, places, is_resident))

        columns, index, decoders = stored_arrays(part.columns), part.rows, self._decoders
        if self._has_met_filters:
            part.filters = self._stage_filters(part, staging)
        while True:
            kinds, page, start = decoders.kinds, staging.bytes, staging.used
            plan = self._packer.plan(columns, index, sources, part.outs, kinds, origin, page, start)
            if plan.has_filters and not self._has_met_filters:
                # Their arrays must lie before the plan, which is therefore made again.
                self._has_met_filters, part.filters = True, self._stage_filters(part, staging)
                continue
            if not any(plan.unknown_kinds):
                staging.extends_to(plan.end)
                return plan
            if decoders.look_for(plan.unknown_kinds):
                continue
            # The host decodes what the device cannot, and the plan then reads that from staging.
            columns = self._host.take(columns, index) if index else columns
            index = part.records = None
            self.ways_taken.add("decoded")
            for s, unknown in enumerate(plan.unknown_kinds):
                if unknown:
                    sources[s] = self._gather(sources[s], columns, staging, origin)

    def _stage_filters(self, part: _Part, staging: Staging) -> list[_StagedFilter]:
        staged = []
        for reader, members in part.fields.items():
            for c in members if reader.spec.dtype.itemsize > 1 else ():
                refs = refs_of(part.columns[c])
                refs = self._host.take([refs], part.rows)[0] if part.rows else refs
                for group in find_groups(self._host, reader.table, refs):
                    items = part.tensors[c].view(-1).view(torch.uint8).view(refs.size, -1)
                    spans = [Span(staging.put(a), a.shape, a.dtype) for a in group.arrays]
                    staged.append((items, group, spans))
        return staged

    def _can_fetch(self, staging: Staging) -> bool:
        """Asks in this order so that nothing is compiled, or asked of CUDA, in vain."""
        copier = self._decoders.copier
        if not (self.may_fetch and copier and copier.fetch and staging.is_readable()):
            return False
        return self._decoders.fetch is not None

    def _gather(self, source: Source, columns: list[Any], staging: Staging, origin: int) -> Source:
        """Copies a field's records to staging, and points its `columns` there."""
        table, members = source.table, source.columns
        refs = np.concatenate([columns[c].ravel() for c in members])
        refs = staging.gather(self._packer, table, refs, self._decoders.kinds)
        for c in members:
            columns[c], refs = np.split(refs, [columns[c].size])
        itemsize = table.item_bytes // math.prod(table.shape)
        gathered = PageTable(table.shape, itemsize, GATHERED_SHIFT)
        gathered.insert(0, staging.bytes)
        return Source(gathered, members, np.full(len(gathered.entries), origin, np.int64), True)

    def _decodes(self, field: FieldReader) -> bool:
        """Whether the device makes this field's tensors."""
        if self.narrows(field.spec.dtype):
            return False
        decoders = self._decoders
        kind = field.codec.kind if isinstance(field, Field) else None
        if decoders.copier or kind is None or kind not in _LIBRARY_KINDS:
            return bool(decoders.copier)
        return bool(decoders.for_codec(KINDS[kind].codec))

    def _resident_tensors(self) -> list[Tensor]:
        return [mirror.bytes for mirror in self._mirrors.values()]


def _side_by_side(sizes: list[int]) -> list[int]:
    """The aligned start of each, and then the end."""
    starts = [0]
    for size in sizes[:-1]:
        starts.append(starts[-1] + size + -size % _OUTPUT_ALIGNMENT)
    return [*starts, starts[-1] + sizes[-1]]


def _templates(
    device: torch.device, rows: tuple[int, ...], axes: int, *columns: tuple[tuple[int, ...], Any]
) -> list[Tensor]:
    """One element spread over each output's shape, as `empty_like` is twice as quick as `empty`.

    An output has the shape `rows` in place of the first `axes` of its column.
    """
    templates = []
    for column_shape, dtype in columns:
        shape = rows + column_shape[axes:]
        # With no more than one element, `empty_like` would keep the strides of 0.
        stored = shape if math.prod(shape) < 2 else ()
        templates.append(torch.empty(stored, dtype=torch_dtype(dtype), device=device).expand(shape))
    return templates
