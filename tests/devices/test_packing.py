"""The packed batch: C and NumPy make the same one, and it needs nothing but itself."""

import pickle
from itertools import product

import numpy as np
import pytest
import torch

from known_batches import CASES, items_of, stored
from oracle import assert_same_bits
from torchxb._core.array import CompressedArray
from torchxb._core.codecs import expand
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._delivery.packed import pack, unpack
from torchxb._store.store import Store
from torchxb_kernels.format import DIGEST, Kind
from torchxb_kernels.native import packer as native
from torchxb_kernels.plan import FIRST_OFFSET, MOST_PLACES, PixelJob, Source, TileJob, kind_bits
from torchxb_kernels.reference import packer as reference
from torchxb_kernels.reference.records import read_record, read_stack

CPU = torch.device("cpu")
KINDS = [kind_bits(*names.split()) for names in ("", "rle", "lz4 zstd", "rle pixel lz4 zstd gzip")]


def new_store(backend="native"):
    return Store(Options(backend=backend), CPU)


def picked(column, rows):
    return CompressedArray(column._field, column._refs[rows])


@pytest.mark.parametrize("case", CASES)
def test_c_and_numpy_gather_and_plan_alike(case):
    column = stored(case, new_store())
    table, refs = column._field.pages.table, np.append(np.tile(column._refs[::-1], 2), 0)
    small, addresses = np.arange(5, dtype=np.float32), table.entries[:, 1].copy()
    ways = [(np.arange(len(addresses)) << 33, True), (addresses, False), (None, False)]
    for kinds, (places, is_resident), origin in product(KINDS, ways, [0, 1 << 20]):
        results, sources = [], [Source(table, [0, 2], places, is_resident)]
        for packer in native, reference:
            page, outs = np.full(1 << 18, 0xA5, np.uint8), [1 << 32, 1 << 21, 1 << 34]
            gathered, end = packer.gather(table, refs, kinds, expand, page, 77)
            plan = packer.plan(
                [refs, small, refs[:2]], None, sources, outs, kinds, origin, page, end
            )
            assert plan.end <= len(page)
            results.append([gathered, end, page[: plan.end], repr(tuple(map(plain, plan)))])
        assert_same_bits(*results)


def plain(value):
    return [plain(part) for part in value] if isinstance(value, (list, tuple)) else int(value)


def planned(column, refs=None):
    """A column's plan with every record staged, and the page that holds it."""
    page, sources = (
        np.zeros(1 << 20, np.uint8),
        [Source(column._field.pages.table, [0], None, False)],
    )
    refs = column._refs if refs is None else refs
    return native.plan([refs], None, sources, [0], KINDS[-1], 0, page, FIRST_OFFSET), page


def jobs_of(column, kind, refs=None):
    job, (plan, page) = PixelJob if kind == Kind.PIXEL_KEY else TileJob, planned(column, refs)
    for section in (section for section in plan.sections if section.kind == kind):
        rows = np.ndarray((section.jobs, len(job._fields)), np.int64, page, section.start)
        yield from ((job(*row), page) for row in rows.tolist())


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
    refs, sources = np.array([1 << 40]), [Source(table, [0], None, False)]
    with pytest.raises(ValueError, match="damaged"):
        packer.gather(table, refs, 0, expand, np.zeros(999, np.uint8), FIRST_OFFSET)
    with pytest.raises(ValueError, match="damaged"):
        packer.plan([refs], None, sources, [0], 0, 0, np.zeros(999, np.uint8), FIRST_OFFSET)


def test_the_cases_have_every_sort_of_tile():
    sorts = set()
    for case in CASES:
        for job, _ in jobs_of(stored(case, new_store()), Kind.KEY):
            sorts.add(
                (*map(bool, (job.raw, job.key, job.first_delta, job.start)), job.stride > job.chunk)
            )
    assert len(sorts - {(False, False, False, True, True)}) == 5 * 2 * 2 - 1


def test_the_cases_have_every_form_of_pixel_tile_in_keys_and_in_deltas():
    forms = set()
    for case in CASES:
        for job, page in jobs_of(stored(case, new_store()), Kind.PIXEL_KEY):
            for link, at in enumerate(job[-3:]):
                forms.add(
                    (
                        link > 0,
                        {0: "colours", 255: "residuals"}.get(page[at], "indices")
                        if at
                        else "empty",
                    )
                )
    assert forms >= {
        *product([False, True], ["indices", "residuals"]),
        (True, "colours"),
        (True, "empty"),
    }


def test_a_frame_is_decoded_once_for_all_its_places():
    column = stored("atari", new_store())
    counts = [job.place_count for job, _ in jobs_of(column, Kind.KEY) if job.key]
    assert sorted(counts) == [1, 2, 3, 3]
    many = [job.place_count for job, _ in jobs_of(column, Kind.KEY, column._refs[-1:].repeat(20))]
    assert sorted(many) == [20 - MOST_PLACES] * 4 + [MOST_PLACES] * 4


@pytest.mark.parametrize(("case", "kind"), [("roots", Kind.KEY), ("pixels", Kind.PIXEL_KEY)])
def test_the_copies_of_a_root_travel_once(case, kind):
    column = stored(case, new_store())
    first_and_copy = column._refs[[0, 6 - CASES[case].stack + 1]]
    jobs = [job for job, _ in jobs_of(column, kind, first_and_copy) if not job.start]
    assert jobs[0].key == jobs[-1].key != 0
    table, page = column._field.pages.table, np.zeros(1 << 18, np.uint8)
    _, end = native.gather(table, first_and_copy, KINDS[-1], expand, page, FIRST_OFFSET)
    digest = read_record(
        table, read_stack(table, column._refs[0]).records[0], column[0].size // CASES[case].stack
    ).digest
    assert page[:end].tobytes().count(DIGEST.pack(digest)) == 1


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
