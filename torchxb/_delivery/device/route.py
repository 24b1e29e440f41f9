"""Plans a batch in one staging buffer, sends that, and has it decoded. See Note [Plans]."""

import math
from functools import cache
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchxb._core.array import by_field
from torchxb._core.backends import packer_of
from torchxb._core.field import Field
from torchxb._delivery.device.link import Link, Staging
from torchxb._delivery.device.mirror import Mirror, Update
from torchxb._delivery.packed import GatheredField
from torchxb._delivery.selecting import selected_shapes, stored_columns, take
from torchxb_kernels.device import Fetch, Kernels, selected, torch_backend
from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import HostKernels
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import GATHERED_SHIFT, Plan, Source, kind_bits
from torchxb_kernels.selection import Index

_OUTPUT_ALIGNMENT = 512  # that of torch's own tensors on CUDA: see Note [Outputs are aligned]
_ON_MPS: dict[Any, Any] = {np.float64: np.float32, np.complex128: np.complex64}


class Backends(Protocol):
    """What a route asks of `choice.Choice`, and only when a batch needs it."""

    def kernels(self, codec: str, /) -> Kernels | None: ...

    def fetch(self) -> Fetch | None: ...


class _Part(NamedTuple):
    """Columns that share a plan."""

    columns: list[Any]
    rows: Index | None
    fields: dict[Field, list[int]]  # each with the positions of its columns
    outs: list[int]  # where each column goes: an offset in `out`, or with no `out` an address
    out: Tensor | None


class _Planned(NamedTuple):
    plan: Plan
    source: Tensor | None  # a mirror's bytes, unless the jobs count from the landing tensor
    updates: list[tuple[Mirror, Update]]


class Route:
    """The way to one device. Callers hold the store's lock."""

    def __init__(
        self, link: Link, host: HostKernels, backends: Backends, is_resident: bool, in_epochs: bool
    ) -> None:
        self.may_fetch = True  # `torchxb check` turns this off, to try the staged way too
        self.bytes_sent = 0  # across the bus, for the last batch
        self._link = link
        self._host, self._packer = host, packer_of(host.NAME)
        self._backends = backends
        self._kernels: dict[str, Kernels | None] = {}  # by codec, once it has been met
        self._by_kind: dict[int, Kernels] = {}
        self._kinds = 0
        self._fetch: list[Fetch | None] = []  # empty until it is first needed
        self._narrowed = _ON_MPS if link.device.type == "mps" else {}
        self._is_resident = is_resident or in_epochs
        self._will_grow = not in_epochs
        self._mirrors: WeakKeyDictionary[PageTable, Mirror] = WeakKeyDictionary()

    def narrows(self, dtype: np.dtype[Any]) -> bool:
        """Whether the device lacks this dtype, so that the host must decode and convert."""
        return dtype.type in self._narrowed

    def tensors(self, columns: list[Any], index: Index | None) -> list[Tensor]:
        """Each `column[index]` on the device. With no index, the columns are the batch."""
        fields, link = by_field(columns), self._link
        with selected(link.device):
            copier = self._kernels_for("none") if fields else None
            if not (copier and copier.reaches_any_tensor):
                batch = take(self._host, columns, index) if index else columns
                return self._field_by_field(batch, fields)
            empty, shapes = link.landing.new_empty, selected_shapes(columns, index)
            tensors = [
                empty(shape, dtype=_torch_dtype(column.dtype))
                for column, shape in zip(columns, shapes, strict=True)
            ]
            self._deliver([_Part(columns, index, fields, [t.data_ptr() for t in tensors], None)])
        return tensors

    def _field_by_field(self, batch: list[Any], fields: dict[Field, list[int]]) -> list[Tensor]:
        """For back ends that write one tensor a launch, and for the host. Arrays go up whole."""
        tensors: dict[int, Tensor] = {}
        parts = []
        for field, members in fields.items():
            if not self._decodes(field):
                continue
            columns = [batch[c] for c in members]
            *starts, size = _side_by_side([column.nbytes for column in columns])
            out = self._link.landing.new_empty(size)
            parts.append(_Part(columns, None, by_field(columns), starts, out))
            for c, start in zip(members, starts, strict=True):
                own = out[start : start + batch[c].nbytes].view(_torch_dtype(field.spec.dtype))
                # `data` has its own version counter: autograd must not take a column for another.
                tensors[c] = own.view(batch[c].shape).data
        whole = [c for c in range(len(batch)) if c not in tensors]
        staged = self._deliver(parts, [batch[c] for c in whole])
        for c, (start, shape, dtype) in zip(whole, staged, strict=True):
            own = self._link.landing[start : start + math.prod(shape) * dtype.itemsize]
            tensors[c] = own.view(_torch_dtype(dtype)).view(shape).clone()
        return [tensors[c] for c in range(len(batch))]

    def _deliver(self, parts: list[_Part], whole: list[Any] | None = None) -> list["_Array"]:
        """Decodes the parts. Returns where the `whole` columns lie in the landing tensor."""
        link = self._link
        staging = link.begin(mirror.bytes for mirror in self._mirrors.values())
        while True:  # plans depend on the sizes of both buffers, so if one grows they start again
            size = len(staging.bytes)
            staging.clear()
            arrays = self._stage_whole(whole, staging) if whole else []
            planned = [self._plan(part, staging) for part in parts]
            needed = max([size, *[each.plan.scratch_end for each in planned]])
            if len(staging.bytes) == size and link.has_room(needed):
                break

        landing, self.bytes_sent = link.landing, staging.used
        if planned and (plan := planned[0].plan).fetches_start < plan.end:
            link.send(staging, plan, self._fetch[0])
            self.bytes_sent += plan.fetched_bytes
        else:
            link.send(staging)
        for part, (plan, source, updates) in zip(parts, planned, strict=True):
            for mirror, update in updates:
                mirror.apply(update, landing)
            records = landing if source is None else source
            out = landing if part.out is None else part.out
            for section in plan.sections:
                decode = self._by_kind[section.kind].decode
                if not KINDS[section.kind].is_tiled:  # type: ignore[index]
                    decode(section, landing, records, landing)
                else:
                    decode(section, landing, records if section.kind else landing, out)
        return arrays

    def _plan(self, part: _Part, staging: Staging) -> _Planned:
        origin = self._link.landing.data_ptr() if part.out is None else 0
        sources, updates, source = [], [], None
        for field, members in part.fields.items():
            table, places = field.pages.table, None
            if is_resident := self._is_resident and type(field) is not GatheredField:
                mirror = self._mirror_of(table)
                updates.append((mirror, mirror.stage(field, staging)))
                places = mirror.places if part.out is not None else mirror.addresses()
                # A field of nothing but zeros has no pages, and kernels take no empty tensors.
                source = mirror.bytes if part.out is not None and len(table.pages) else None
            elif part.out is None and self._can_fetch(staging):
                places = self._link.page_addresses(table)
            sources.append(Source(table, members, places, is_resident))

        columns, index = stored_columns(part.columns), part.rows
        while True:
            plan = self._packer.plan(
                columns, index, sources, part.outs, self._kinds, origin, staging.bytes, staging.used
            )
            if not any(plan.unknown_kinds):
                staging.extends_to(plan.end)
                return _Planned(plan, source, updates)
            if self._meet(plan.unknown_kinds):
                continue
            # The host decodes what the device cannot, and the plan then reads that from staging.
            columns = self._host.take(columns, index) if index else columns
            index = source = None
            for s, kinds in enumerate(plan.unknown_kinds):
                if kinds:
                    sources[s] = self._gather(sources[s], columns, staging, origin)

    def _gather(self, source: Source, columns: list[Any], staging: Staging, origin: int) -> Source:
        """Copies a field's records to staging, and points its `columns` there."""
        table, members = source.table, source.columns
        refs = np.concatenate([columns[c].ravel() for c in members])
        refs = staging.gather(self._packer, table, refs, self._kinds)
        for c in members:
            columns[c], refs = np.split(refs, [columns[c].size])
        itemsize = table.item_bytes // math.prod(table.shape)
        gathered = PageTable(table.shape, itemsize, GATHERED_SHIFT)
        gathered.insert(0, staging.bytes)
        return Source(gathered, members, np.full(len(gathered.entries), origin, np.int64), True)

    def _stage_whole(self, columns: list[Any], staging: Staging) -> list["_Array"]:
        """Puts arrays in staging, and has the host decode compressed columns straight into it."""
        arrays = {}
        for field, members in by_field(columns).items():
            if not self.narrows(field.spec.dtype):
                for c in members:
                    start = staging.claim(columns[c].nbytes)
                    arrays[c] = _Array(start, columns[c].shape, field.spec.dtype)
                places = (arrays[c] for c in members)
                outs = [np.ndarray(a.shape, a.dtype, staging.bytes, a.start) for a in places]
                field.decode([columns[c]._refs for c in members], outs)
        for c, column in enumerate(columns):
            if c not in arrays:
                array = np.asarray(column, self._narrowed.get(column.dtype.type))
                arrays[c] = _Array(staging.put(array), array.shape, array.dtype)
        return [arrays[c] for c in range(len(columns))]

    def _decodes(self, field: Field) -> bool:
        """Whether the device makes this field's tensors."""
        if self.narrows(field.spec.dtype):
            return False
        info = KINDS[field.codec.kind]
        return bool(
            self._kernels_for("none") or (not info.is_tiled and self._kernels_for(info.codec))
        )

    def _meet(self, unknown_kinds: list[int]) -> bool:
        """Looks for the decoders of these kinds. Returns whether the device now decodes more."""
        before = self._kinds
        for kind in Kind:
            if any(kinds >> kind & 1 for kinds in unknown_kinds):
                self._kernels_for(KINDS[kind].codec)
        return self._kinds != before

    def _kernels_for(self, codec: str) -> Kernels | None:
        if codec not in self._kernels:
            kernels = self._backends.kernels(codec)
            if codec == "none":  # its kernel also runs the tile jobs of rle, if the device has any
                copier = kernels or Kernels(torch_backend.decode)
                self._by_kind |= {Kind.RAW: copier, Kind.KEY: copier}
            elif kernels:
                self._by_kind |= {kind: kernels for kind in Kind if KINDS[kind].codec == codec}
                self._kinds |= kind_bits(codec)
            self._kernels[codec] = kernels
        return self._kernels[codec]

    def _can_fetch(self, staging: Staging) -> bool:
        copier = self._by_kind[Kind.RAW]
        if not (self.may_fetch and copier.fetch and staging.device_address):
            return False
        if not self._fetch:
            self._fetch.append(self._backends.fetch())
        return self._fetch[0] is not None

    def _mirror_of(self, table: PageTable) -> Mirror:
        mirror = self._mirrors.get(table)
        if mirror is None:
            mirror = self._mirrors[table] = Mirror(self._link, self._will_grow)
        return mirror


class _Array(NamedTuple):
    """Where an array lies in staging, and then in the landing tensor."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def _side_by_side(sizes: list[int]) -> list[int]:
    """The aligned start of each, and then the end."""
    starts = [0]
    for size in sizes[:-1]:
        starts.append(starts[-1] + size + -size % _OUTPUT_ALIGNMENT)
    return [*starts, starts[-1] + sizes[-1]]


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
