"""Stages a batch in one buffer, uploads that, and has back ends decode it."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from torchxb._core.array import Column, by_field
from torchxb._core.backends import packer_of
from torchxb._core.field import Field
from torchxb._delivery.device.link import Link, Staging
from torchxb._delivery.device.mirror import Mirror, Update
from torchxb._delivery.packed import UnpackedField
from torchxb_kernels.device import TILED, Decode, Jobs, torch_rle
from torchxb_kernels.format import Kind
from torchxb_kernels.interface import Refs
from torchxb_kernels.plan import Plan, RecordJob, Section, TileJob, kind_bits

_OUTPUT_ALIGNMENT = 512  # that of torch's own tensors on CUDA: see Note [Outputs are aligned]
_ON_MPS: dict[Any, Any] = {np.float64: np.float32, np.complex128: np.complex64}
_INT64 = np.dtype(np.int64)


class Decoder(NamedTuple):
    name: str
    decode: Decode


class _Span(NamedTuple):
    """An array inside a tensor of bytes."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def bytes_in(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.start + math.prod(self.shape) * self.dtype.itemsize]

    def typed(self, own_bytes: Tensor) -> Tensor:
        return own_bytes.view(_torch_dtype(self.dtype)).view(self.shape)


class _StagedField(NamedTuple):
    size: int  # of the one output that its columns share
    columns: dict[int, _Span]
    plans: list[tuple[Plan, Mirror | None]]  # each with its source; None for the upload itself


class Staged(NamedTuple):
    """All that the host has to do for a batch, done."""

    staging: Staging
    updates: list[tuple[Mirror, Update]]
    fields: list[_StagedField]
    plain: dict[int, _Span]


class Route:
    """With no `decoders`, the host decodes whole batches straight into staging."""

    def __init__(
        self, link: Link, decoders: Mapping[Kind, Decoder], is_resident: bool, in_epochs: bool
    ) -> None:
        self.decoders = decoders
        self._link = link
        self._kinds = kind_bits(*decoders)
        self._decode = {Kind.RAW: torch_rle.decode} | {k: d.decode for k, d in decoders.items()}
        self._narrowed = _ON_MPS if link.device.type == "mps" else {}
        self._is_resident = is_resident or in_epochs
        self._will_grow = not in_epochs
        self._mirrors: WeakKeyDictionary[Field, Mirror] = WeakKeyDictionary()

    def takes(self, field: Field) -> bool:
        """Whether the device makes this field's tensors."""
        return bool(self.decoders) and field.spec.dtype.type not in self._narrowed

    def tensors(self, batch: list[Column]) -> list[Tensor]:
        staged = self.stage(batch)
        upload = self._link.send(staged.staging)
        for mirror, update in staged.updates:
            mirror.apply(update, upload)
        # Views would keep the whole upload alive, and torch.save refuses views of mixed dtypes.
        tensors = {c: s.typed(s.bytes_in(upload).clone()) for c, s in staged.plain.items()}
        for size, columns, plans in staged.fields:
            out = upload.new_empty(size)
            for plan, source in plans:
                # A field of nothing but zeros has no pages, and kernels take no empty tensors.
                pages = source.bytes if source and len(source.bytes) else upload
                self._run(plan, pages, upload, out)
            # `data` has its own version counter: autograd must not take one column for the other.
            tensors |= {c: span.typed(span.bytes_in(out)).data for c, span in columns.items()}
        return [tensors[c] for c in range(len(batch))]

    def stage(self, batch: list[Any]) -> Staged:
        staged = Staged(self._link.staging(), [], [], {})
        if self._is_resident:
            self._link.follow(mirror.bytes for mirror in self._mirrors.values())
        done: set[int] = set()
        for field, members in by_field(batch).items():
            refs = {c: batch[c]._refs for c in members}
            if self.takes(field):
                self._stage_field(field, refs, staged)
            elif field.spec.dtype.type not in self._narrowed:
                _decode_into_staging(field, refs, staged)
            else:
                continue
            done.update(members)
        for c, column in enumerate(batch):
            if c not in done:
                array = np.asarray(column, self._narrowed.get(column.dtype.type))
                staged.plain[c] = _Span(staged.staging.put(array), array.shape, array.dtype)
        return staged

    def _stage_field(self, field: Field, picked: dict[int, Refs], staged: Staged) -> None:
        spec, table, staging = field.spec, field.pages.table, staged.staging
        size, columns = 0, {}
        for c, rows in picked.items():
            size += -size % _OUTPUT_ALIGNMENT
            columns[c] = _Span(size, rows.shape + spec.shape, spec.dtype)
            size += rows.size * table.item_bytes
        refs = _side_by_side(list(picked.values()))
        outs = _starts(table.item_bytes, *[(columns[c].start, picked[c].size) for c in picked])

        packer, kinds = packer_of(field.kernels.NAME), self._kinds
        plans: list[tuple[Plan, Mirror | None]] = []
        if self._is_resident and not isinstance(field, UnpackedField):
            mirror = self._mirrors.get(field)
            if mirror is None:
                mirror = self._mirrors[field] = Mirror(self._link, self._will_grow)
            staged.updates.append((mirror, mirror.stage(field, staging)))
            plan = staging.plan(packer, table, refs, kinds, mirror.places, outs)
            plans.append((plan, mirror))
            refs, outs = refs[plan.declined], outs[plan.declined]
        if len(refs):
            refs = staging.gather(packer, table, refs, kinds)
            table = staging.table_for(spec.shape, spec.dtype.itemsize)
            places = np.zeros(len(table.entries), np.int64)
            plans.append((staging.plan(packer, table, refs, kinds, places, outs), None))
        staged.fields.append(_StagedField(size, columns, plans))

    def _run(self, plan: Plan, pages: Tensor, upload: Tensor, out: Tensor) -> None:
        def launch(kind: Kind, section: Section, source: Tensor, target: Tensor) -> None:
            job = TileJob if kind in TILED else RecordJob
            span = _Span(section.start, (section.jobs, len(job._fields)), _INT64)
            rows = span.typed(span.bytes_in(upload))
            self._decode[kind](Jobs(kind, rows, section.longest), source, target)

        if plan.tiles.jobs:
            launch(Kind.KEY if Kind.KEY in self.decoders else Kind.RAW, plan.tiles, pages, out)
        if plan.copies.jobs:
            frames = upload.new_empty(plan.scratch_bytes)
            for kind, section in plan.records.items():
                launch(kind, section, pages, frames)
            launch(Kind.RAW, plan.copies, frames, out)


def _decode_into_staging(field: Field, picked: dict[int, Refs], staged: Staged) -> None:
    spec, staging = field.spec, staged.staging
    for c, refs in picked.items():
        start = staging.claim(refs.size * spec.item_bytes)
        staged.plain[c] = _Span(start, refs.shape + spec.shape, spec.dtype)
    spans = [staged.plain[c] for c in picked]
    outs = [np.ndarray(span.shape, span.dtype, staging.bytes, span.start) for span in spans]
    field.decode(list(picked.values()), outs)


def _side_by_side(columns: list[Refs]) -> Refs:
    """One list, in which an observation is next to its successor, whose records it shares."""
    if len(columns) != 2 or columns[0].size != columns[1].size:
        return np.concatenate([column.ravel() for column in columns])
    both = np.empty(2 * columns[0].size, np.int64)
    both[::2], both[1::2] = columns[0].ravel(), columns[1].ravel()
    return both


@lru_cache(maxsize=16)
def _starts(item_bytes: int, *columns: tuple[int, int]) -> Refs:
    """Where each item goes in the output, for columns of a (start, items) each."""
    return _side_by_side(
        [start + item_bytes * np.arange(n, dtype=np.int64) for start, n in columns]
    )


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
