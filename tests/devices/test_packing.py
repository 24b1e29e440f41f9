"""The packed batch: C and NumPy make the same one, and it needs nothing but itself."""

import pickle

import numpy as np
import pytest
import torch

from known_batches import CASES, items_of, stored
from oracle import assert_same_bits
from torchxb._core.array import CompressedArray
from torchxb._core.codecs import expand
from torchxb._core.field import FieldSpec
from torchxb._core.options import Options
from torchxb._delivery.packed import pack, unpack
from torchxb._store.store import Store
from torchxb_kernels.device import TILED
from torchxb_kernels.format import Kind
from torchxb_kernels.native import packer as native
from torchxb_kernels.plan import FIRST_OFFSET, TileJob, kind_bits
from torchxb_kernels.reference import packer as reference

CPU = torch.device("cpu")
KINDS = [kind_bits(*kinds) for kinds in ((), TILED, (Kind.LZ4, Kind.ZSTD), Kind)]


def new_store(backend="native"):
    return Store(Options(backend=backend), CPU)


def picked(column, rows):
    return CompressedArray(column._field, column._refs[rows])


@pytest.mark.parametrize("case", CASES)
def test_c_and_numpy_gather_and_plan_alike(case):
    column = stored(case, new_store())
    table, refs = column._field.pages.table, np.append(np.tile(column._refs[::-1], 2), 0)
    places = np.arange(len(table.entries)) << 33
    outs = np.arange(len(refs)) * table.item_bytes + (1 << 32)
    for kinds in KINDS:
        results = []
        for packer in native, reference:
            page = np.full(1 << 18, 0xA5, np.uint8)
            gathered, end = packer.gather(table, refs, kinds, expand, page, 77)
            plan = packer.plan(table, refs, kinds, places, outs, page, end)
            assert plan.end <= len(page)
            results.append([gathered, end, page[: plan.end], plan])
        assert_same_bits(*results)


@pytest.mark.parametrize("packer", [native, reference])
@pytest.mark.parametrize("kinds", KINDS)
def test_a_page_that_is_too_small_is_not_overrun_and_the_right_size_is_named(packer, kinds):
    column = stored("mixed codecs", new_store())
    arguments = column._field.pages.table, column._refs, kinds, expand
    whole = np.zeros(1 << 16, np.uint8)
    _, needed = packer.gather(*arguments, whole, FIRST_OFFSET)
    for size in [*range(0, needed, 97), needed - 1, needed]:
        memory = np.zeros(needed + 200, np.uint8)
        assert packer.gather(*arguments, memory[:size], FIRST_OFFSET)[1] == needed
        assert not memory[size:].any()
    assert_same_bits(memory[:needed], whole[:needed])


@pytest.mark.parametrize("packer", [native, reference])
def test_a_reference_that_leads_nowhere_is_refused(packer):
    table = stored("atari", new_store())._field.pages.table
    refs, places = np.array([1 << 40]), np.zeros(len(table.entries), np.int64)
    with pytest.raises(ValueError, match="damaged"):
        packer.gather(table, refs, 0, expand, np.zeros(999, np.uint8), FIRST_OFFSET)
    with pytest.raises(ValueError, match="damaged"):
        packer.plan(table, refs, 0, places, refs, np.zeros(999, np.uint8), FIRST_OFFSET)


def test_the_cases_have_every_sort_of_tile():
    sorts = set()
    for case in CASES:
        column = stored(case, new_store())
        table = column._field.pages.table
        places = np.zeros(len(table.entries), np.int64)
        page = np.zeros(1 << 16, np.uint8)
        tiles = native.plan(table, column._refs, KINDS[-1], places, column._refs, page, 1).tiles
        shape = tiles.jobs, len(TileJob._fields)
        for row in np.ndarray(shape, np.int64, page, tiles.start).tolist():
            job = TileJob(*row)
            sorts.add(
                (*map(bool, (job.raw, job.key, job.delta, job.start)), job.stride > job.chunk)
            )
    assert len(sorts - {(False, False, False, True, True)}) == 5 * 2 * 2 - 1


def test_each_record_is_packed_once_even_among_thousands():
    store = new_store()
    items = np.random.default_rng(0).integers(0, 256, (5000, 300), np.uint8)
    column = stored_items(store, items)
    once, twice = (len(pack([picked(column, np.arange(n * 5000) % 5000)]).data) for n in (1, 2))
    assert twice - once < 5000 * 16  # a stack and a reference more for each
    assert_same_bits(store.decode(unpack([pack([column])], store.kernels)), [items])


def stored_items(store, items):
    spec = FieldSpec("x", items.shape[1:], items.dtype, len(items), 1)
    (column,) = store.new_columns(spec, (len(items),), 1)
    block = column._field.encode([items], np.zeros(len(items), np.int64))
    column._field.commit(block)
    return CompressedArray(column._field, np.array(block.refs[0]))


@pytest.mark.parametrize("reader", ["native", "numpy", "torch"])
def test_packs_from_elsewhere_join_into_one_batch_in_any_order(backend, reader):
    names = "mixed codecs", "channels last"
    packs, parts = [], []
    for rows in [1, 0, 1], [], [0]:
        store, rows = new_store(backend), np.array(rows, np.int64)
        first, second = (stored(name, store) for name in names)
        zeros = CompressedArray(first._field, np.zeros((len(rows), 2), np.int64))
        packs.append(pack([picked(first, rows), rows > 0, picked(second, rows), zeros]))
        parts.append([items_of(names[0])[rows], rows > 0, items_of(names[1])[rows]])
        parts[-1].append(np.zeros(zeros.shape, np.uint8))
    packs = pickle.loads(pickle.dumps(packs))
    for packed in packs:
        packed.data.flags.writeable = False

    store, order = Store(Options(backend=reader, storage="device"), CPU), np.array([3, 1, 0, 2])
    tensors = store.tensors(unpack(packs, store.kernels, order), CPU)
    expected = [np.concatenate(column)[order] for column in zip(*parts, strict=True)]
    assert_same_bits([tensor.numpy() for tensor in tensors], expected)


def test_packs_with_other_columns_are_not_joined():
    store = new_store()
    packs = [pack([stored(name, store)]) for name in ("atari", "noise")]
    for unjoinable in packs, []:
        with pytest.raises(ValueError, match="same columns"):
            unpack(unjoinable, store.kernels)
