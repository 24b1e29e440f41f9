"""The tables of record kinds in C and Python agree, and each reader follows the links in them."""

import numpy as np
import pytest

from torchxb._core.codecs import expand
from torchxb_kernels import native, reference
from torchxb_kernels.format import KINDS, LINK, MAX_CHAIN, RECORD_HEADER, SLACK, STACK_HEADER, Kind
from torchxb_kernels.native import _native
from torchxb_kernels.native import packer as native_packer
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.reference import packer as reference_packer
from torchxb_kernels.reference import rle
from torchxb_kernels.reference.kinds import _READERS


def test_the_tables_in_c_and_python_agree():
    expected = [
        (kind.name.lower(), sum(1 << base for base in KINDS[kind].bases), KINDS[kind].is_tiled)
        for kind in map(Kind, range(len(Kind)))
    ]
    assert _native.record_kinds() == (expected, MAX_CHAIN)


def test_the_reference_reads_every_kind():
    assert set(_READERS) == set(Kind)


SHIFT, LENGTH = 20, 300
EVERY_KIND = (1 << len(Kind)) - 1
HOSTS = pytest.mark.parametrize(
    ("kernels", "packer"),
    [(native, native_packer), (reference, reference_packer)],
    ids=["native", "numpy"],
)


def table_of(page, frames):
    table = PageTable((LENGTH, frames), 1, SHIFT)
    table.insert(1, np.frombuffer(bytes(page) + bytes(SLACK), np.uint8))
    return table


def chained(frames, links, first_kind=Kind.KEY):
    """One channels-last stack, each frame of which ends a chain of its own with so many links."""
    page, ends, expected = bytearray(), [], []
    for number in range(frames):
        frame, at = np.full(LENGTH, number, np.uint8), len(page)
        payload = rle.encode(frame, None)
        page += RECORD_HEADER.pack(first_kind, len(payload)) + payload
        for link in range(links):
            base, frame = frame, frame.copy()
            frame[7 * link] += 100
            payload, at = LINK.pack(len(page) - at) + rle.encode(frame, base), len(page)
            page += RECORD_HEADER.pack(Kind.DELTA, len(payload)) + payload
        ends.append(at)
        expected.append(frame)
    ref = len(page)
    page += STACK_HEADER.pack(frames, 1) + b"".join(LINK.pack(ref - at) for at in ends)
    return table_of(page, frames), np.array([(1 << SHIFT) + ref]), np.stack(expected, axis=1)


def decoded(kernels, table, refs):
    out = np.empty((1, *table.shape), np.uint8)
    kernels.decode(table, [refs], [out], expand)
    return out[0]


@HOSTS
@pytest.mark.parametrize("frames", [1, 4, 64])
@pytest.mark.parametrize("kinds", [0, 1 << Kind.DELTA, EVERY_KIND])
def test_the_longest_chains_are_checked_decoded_and_gathered(kernels, packer, frames, kinds):
    table, refs, expected = chained(frames, MAX_CHAIN - 1)
    span = int(refs[0]) - (1 << SHIFT)
    assert [kernels.check(table, refs, reach, expand) for reach in (span, span - 1)] == [1, 0]
    assert np.array_equal(decoded(kernels, table, refs), expected)
    page = np.zeros(1 << 16, np.uint8)
    gathered, end = packer.gather(table, refs, kinds, expand, page, 64)
    moved = table_of(page[:end], frames)
    assert np.array_equal(decoded(kernels, moved, gathered + (1 << SHIFT)), expected)


@HOSTS
@pytest.mark.parametrize(("links", "first_kind"), [(MAX_CHAIN, Kind.KEY), (1, Kind.LZ4)])
def test_a_longer_chain_or_a_base_of_another_kind_is_refused(kernels, packer, links, first_kind):
    table, refs, _ = chained(1, links, first_kind)
    assert kernels.check(table, refs, 1 << SHIFT, expand) == 0
    with pytest.raises(ValueError, match="damaged"):
        decoded(kernels, table, refs)
    with pytest.raises(ValueError, match="damaged"):
        packer.gather(table, refs, EVERY_KIND, expand, np.zeros(1 << 16, np.uint8), 64)
