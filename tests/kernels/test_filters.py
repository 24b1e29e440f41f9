"""Each filter is exact for any bits, and every back end stores and delivers the same bytes."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import wide
from oracle import assert_same_bits
from streams import KERNELS, Streams, pipelines, running
from torchxb._core.codecs import expand
from torchxb_kernels import native, reference
from torchxb_kernels.filters import on_device
from torchxb_kernels.filters.planes import Planes
from torchxb_kernels.filters.table import Table
from torchxb_kernels.format import FILTER_HEADER, NARROW, RECORD_HEADER, SLACK, Kind
from torchxb_kernels.interface import Destination, EncoderConfig, Layout
from torchxb_kernels.native import packer as native_packer
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.plan import kind_bits
from torchxb_kernels.reference import packer as reference_packer
from torchxb_kernels.reference.decoder import decode_frame
from torchxb_kernels.reference.records import read_stack

SHIFT = 24
HEAD = 1 << SHIFT


def encoded(kernels, items, chosen, layout=Layout()):  # noqa: B008
    """A page with the items, and their references."""
    latest = [chosen]

    def extend(frame):
        if extended := latest[-1].extended(np.frombuffer(frame, items.dtype)):
            latest.append(extended)
        return extended and extended.description

    config = EncoderConfig(items.shape[1:], items.itemsize, 1, HEAD, HEAD, Kind.KEY, None, layout)
    config = replace(config, is_auto=True, filter=chosen, extend_filter=extend)
    block = kernels.new_encoder(config).encode([items], np.zeros(len(items), np.int64), HEAD)
    return np.frombuffer(block.data + bytes(SLACK), np.uint8).copy(), np.array(block.refs[0])


def table_of(page, items, number=1):
    table = PageTable(items.shape[1:], items.itemsize, SHIFT)
    table.insert(number, page)
    return table


def decoded(kernels, table, refs, like):
    out = np.empty((len(refs), *like.shape[1:]), like.dtype)
    kernels.decode(table, [refs], [out], expand)
    return out


def as_planned(table, refs):
    """The bytes that a plan leaves on a device."""
    items = np.full((len(refs), table.item_bytes), 0xA5, np.uint8)
    for item, ref in zip(items, refs.tolist(), strict=True):
        stack = read_stack(table, ref)
        frames = [decode_frame(table, at, stack.frame_bytes, expand, {}) for at in stack.records]
        stored = np.stack([frame.reshape(stack.chunks, -1) for frame in frames], 1).ravel()
        item[: len(stored)] = stored
    return torch.from_numpy(items)


@st.composite
def cases(draw):
    """Stacked items of odd values, a few of which hold more than a table can, and a filter."""
    pipeline = replace(draw(pipelines()), dtype="uint8")
    dtype = np.dtype(draw(st.sampled_from(["f2", "f4", "f8", "i2", "u4", "i8", ">f4", "c8"])))
    seed = draw(st.integers(0, 1 << 16))
    rng, streams = np.random.default_rng(seed), Streams(pipeline, 1, seed)
    values = np.frombuffer(rng.bytes(256 * dtype.itemsize), dtype).copy()
    values[:8] = wide.odd_bits(dtype)
    slots = np.concatenate([item for _ in range(6) for item in streams.step()])
    items = wide.with_noise(values[slots], draw(st.sets(st.integers(1, 11), max_size=2)))
    count = math.prod(pipeline.frame)
    channels = draw(st.sampled_from([n for n in (3, 2, 4, 1) if count % n == 0]))
    spans = [n for n in range(1, count + 1) if count % (n * channels) == 0]
    span = draw(st.sampled_from([1, spans[-1], spans[len(spans) // 2]]))
    table = Table(dtype.itemsize, channels, span).extended(np.resize(values[:1], count))
    filters = table, table, Planes(dtype.itemsize, channels, span), Planes(dtype.itemsize)
    layout = Layout(pipeline.stack, pipeline.axis)
    return pipeline.in_memory(items), draw(st.sampled_from(filters)), layout


@given(cases())
def test_any_bits_come_back_everywhere_from_the_same_bytes(case):
    items, chosen, layout = case
    page, refs = encoded(reference, items, chosen, layout)
    table = table_of(page, items)
    for name in KERNELS:
        kernels = reference if name == "numpy" else native
        with running(name):
            if kernels is native:
                assert_same_bits(encoded(kernels, items, chosen, layout), (page, refs), name)
            assert kernels.check(table, refs, HEAD, expand) == len(refs)
            assert_same_bits(decoded(kernels, table, refs, items), items, name)


@settings(max_examples=40)
@given(cases(), st.sampled_from([native, reference]), st.booleans())
def test_torch_undoes_what_a_plan_leaves(case, kernels, has_zeros):
    items, chosen, layout = case
    page, refs = encoded(native, items, chosen, layout)
    table, expected = table_of(page, items), np.array(items, order="C")
    if has_zeros:
        refs[3], expected[3] = 0, 0
    out = as_planned(table, refs)
    for group in on_device.find_groups(kernels, table, refs):
        arrays = [torch.tensor(array) for array in group.arrays]
        on_device.undo(out, group, arrays)
    assert out.numpy().tobytes() == expected.tobytes()


@settings(max_examples=20)
@given(cases())
def test_moved_and_gathered_items_bring_their_filters(case):
    items, chosen, layout = case
    page, refs = encoded(native, items, chosen, layout)
    table, order = table_of(page, items), np.array([9, 2, 3, 11, 2])
    results = []
    for kernels, packer in (native, native_packer), (reference, reference_packer):
        moved, gathered = np.zeros((2, 3 * len(page)), np.uint8)
        to = Destination(HEAD, SHIFT, HEAD)
        moved_refs = kernels.move(table, refs[order], to, [moved]).refs
        kinds = kind_bits("rle", "pixel")
        gathered_refs, _ = packer.gather(table, refs[order], kinds, expand, gathered, 64)
        for copy, number, found in (moved, 1, moved_refs), (gathered, 0, gathered_refs):
            out = decoded(native, table_of(copy, items, number), found, items)
            assert_same_bits(out, items[order])
        results.append([moved, gathered])
    assert_same_bits(*results)


@pytest.mark.parametrize("kernels", [native, reference])
def test_copies_of_a_description_count_as_one(kernels):
    items = wide.tokens(200)
    page, refs = encoded(native, items, Planes(8))
    table = table_of(page, items)
    assert len({read_stack(table, ref).filter_at for ref in refs.tolist()}) > 10
    assert kernels.first_alike(table, np.append(0, refs)).tolist() == [-1] + [1] * len(refs)


@pytest.mark.parametrize("name", KERNELS[:-1])
@pytest.mark.parametrize("scene", ["table", "gradient"])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_a_batch_that_is_written_past_the_cache(name, scene, is_channels_last):
    items = wide.normalised(wide.film(9, (3, 41, 47)))
    items = np.moveaxis(items, 1, -1).copy() if is_channels_last else items
    chosen = Table.candidates(items)[0] if scene == "table" else Planes.candidates(items)[1]
    page, refs = encoded(native, items, chosen)
    rows = np.arange(200) % len(items)  # 4.6 MB
    with running(name):
        assert_same_bits(decoded(native, table_of(page, items), refs[rows], items), items[rows])


@pytest.mark.parametrize("kernels", [native, reference])
@pytest.mark.parametrize(
    ("offset", "byte"),
    [
        (-5, Kind.KEY),
        (-4, 1),
        (0, 0),
        (0, 2),
        (0, 3),
        (1, 0),
        (1, 2),
        (1, 5),
        (2, 0),
        (2, 7),
        (5, 1),
    ],
)
def test_a_damaged_description_is_refused(kernels, offset, byte):
    items = wide.scaled(wide.film(1))
    page, refs = encoded(native, items, Table.candidates(items)[0])
    table = table_of(page, items)
    start = read_stack(table, refs.item()).filter_at - HEAD + RECORD_HEADER.size
    assert FILTER_HEADER.unpack_from(page, start) == (Table.NUMBER, 1, 1)
    page[start + offset] = byte
    assert kernels.check(table, refs, HEAD, expand) == 0


@pytest.mark.parametrize("kernels", [native, reference])
def test_a_stack_whose_flags_do_not_suit_its_filter_is_refused(kernels):
    items = wide.depth(1)
    page, refs = encoded(native, items, Planes(4))
    page[refs.item() - HEAD + 1] ^= NARROW
    assert kernels.check(table_of(page, items), refs, HEAD, expand) == 0
