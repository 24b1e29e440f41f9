"""The C and Python tables of record kinds describe the same format."""

from torchxb_kernels.format import KINDS, MAX_CHAIN, Kind
from torchxb_kernels.native import _native
from torchxb_kernels.reference.kinds import _READERS


def test_the_tables_in_c_and_python_agree():
    expected = [
        (kind.name.lower(), sum(1 << base for base in KINDS[kind].bases), KINDS[kind].is_tiled)
        for kind in map(Kind, range(len(Kind)))
    ]
    assert _native.record_kinds() == (expected, MAX_CHAIN)


def test_the_reference_reads_every_kind():
    assert set(_READERS) == set(Kind)
