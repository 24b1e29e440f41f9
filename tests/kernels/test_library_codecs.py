"""The C decoder reads lz4 and zstd without calling Python, and agrees with the libraries."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import lz4.block
import numpy as np
import pytest
import zstandard

from torchxb import TensorBuffer
from torchxb._core.codecs import Codec, expand
from torchxb_kernels import native, reference
from torchxb_kernels.format import LINK, RECORD_HEADER, SLACK, STACK_HEADER, Kind
from torchxb_kernels.native import _native, packer
from torchxb_kernels.page_table import PageTable
from toys import sprite_stacks

SHIFT = 24
FRAMES = sprite_stacks(300)[:, -1].reshape(300, -1)


def page_of(kind, payloads, length):
    """A page table that has an item of one frame for each payload, and the items' references."""
    data, refs = bytearray(), []
    for payload in payloads:
        record = RECORD_HEADER.pack(kind, len(payload)) + payload
        refs.append((1 << SHIFT) + len(data) + len(record))
        data += record + STACK_HEADER.pack(1, 0) + LINK.pack(len(record))
    table = PageTable((length,), 1, SHIFT)
    table.insert(1, np.frombuffer(data + bytes(SLACK), np.uint8))
    return table, np.array(refs, np.int64)


def compressed(codec, frames=FRAMES):
    compress = Codec(codec).compressor()
    return page_of(Codec(codec).kind, [compress(f.tobytes()) for f in frames], frames.shape[1])


@pytest.mark.parametrize(("codec", "calls"), [("lz4", 0), ("zstd", 0), ("gzip", len(FRAMES))])
@pytest.mark.parametrize("walker", ["decode", "threads", "check", "gather"])
def test_only_gzip_calls_python(codec, calls, walker):
    (table, refs), out, callers = compressed(codec), np.zeros_like(FRAMES), []

    def counting(*arguments):
        callers.append(threading.get_ident())
        return expand(*arguments)

    if walker == "check":
        assert native.check(table, refs, 1 << SHIFT, counting) == len(refs)
    elif walker == "gather":
        page = np.zeros(2 * FRAMES.size, np.uint8)
        gathered, _ = packer.gather(table, refs, 0, counting, page, 64)
        assert [page[ref - out.shape[1] : ref].tobytes() for ref in gathered] == list(
            map(bytes, FRAMES)
        )
    else:
        field = table.entries, table.shift, table.item_bytes, table.shape
        threads = 3 if walker == "threads" else 1
        _native.read([refs], None, [(field, [0], [out], False, threads)], counting)
        assert np.array_equal(out, FRAMES)
    assert callers == [threading.get_ident()] * calls


@contextmanager
def waiting_thread():
    """Yields a list that gets an entry once this thread has let go of the GIL."""
    ran, gate = [], threading.Lock()
    gate.acquire()
    thread = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Nothing is forced to hand the GIL over.
    try:
        thread.start()
        gate.release()
        yield ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()


needs_gil = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="this Python has no GIL"
)


@needs_gil
@pytest.mark.parametrize("codec", ["rle", "lz4", "zstd"])
def test_a_small_batch_keeps_the_gil(codec):
    buffer = TensorBuffer(100, codec=codec)
    buffer.extend({"obs": sprite_stacks(100)})
    table = buffer._ring.table.columns[0]._field.pages.table
    refs, out = buffer._ring.table.columns[0]._refs[:32], np.empty((32, 4, 84, 84), np.uint8)
    with waiting_thread() as ran:
        for _ in range(100):
            native.decode(table, [refs], [out], expand)
        assert not ran


@needs_gil
def test_a_large_batch_lets_other_threads_run():
    (table, refs), out = compressed("zstd"), np.empty_like(FRAMES)
    with waiting_thread() as ran:
        assert any(native.decode(table, [refs], [out], expand) or ran for _ in range(2000))


@pytest.mark.parametrize("codec", ["lz4", "lz4/-9", "lz4/12", "zstd/-5", "zstd/9"])
def test_repeats_of_every_distance_and_length_decode(codec):
    rng, length = np.random.default_rng(0), 700
    frames = np.zeros((40 * 40, length), np.uint8)
    for frame, (distance, count) in zip(frames, np.ndindex(40, 40), strict=True):
        start, count = rng.integers(40), distance + 1 + count * rng.choice([1, 1, 9])
        frame[: start + count + 20] = rng.integers(256, size=start + count + 20)
        frame[start : start + count] = np.resize(frame[start : start + distance + 1], count)
    (table, refs), out = compressed(codec, frames), np.empty_like(frames)
    assert native.check(table, refs, 1 << SHIFT, expand) == len(refs)
    native.decode(table, [refs], [out], expand)
    assert np.array_equal(out, frames)


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_a_damaged_record_is_refused_or_decodes_as_the_library_does(codec):
    rng, length, verdicts = np.random.default_rng(0), FRAMES.shape[1], []
    whole = Codec(codec).compressor()(FRAMES[0].tobytes())
    for _ in range(300):
        payload = bytearray(whole)
        payload[rng.integers(len(whole))] = rng.choice([0, 15, 255, rng.integers(256)])
        table, refs = page_of(Codec(codec).kind, [payload], length)
        verdicts.append(native.check(table, refs, 1 << SHIFT, expand))
        assert verdicts[-1] == reference.check(table, refs, 1 << SHIFT, expand)
        if verdicts[-1]:
            out = np.empty((1, length), np.uint8)
            native.decode(table, [refs], [out], expand)
            assert out.tobytes() == expand(Codec(codec).kind, bytes(payload), length)
    assert set(verdicts) == {0, 1}


ZEROS = bytes(500)
NOT_ONE_FRAME = {
    "no size": zstandard.ZstdCompressor(write_content_size=False).compress(ZEROS),
    "too short": zstandard.compress(ZEROS[1:]),
    "too long": zstandard.compress(ZEROS * 2),
    "two frames": zstandard.compress(ZEROS) + zstandard.compress(b""),
    "cut": zstandard.compress(ZEROS)[:-1],
}


@pytest.mark.parametrize("kernels", [native, reference])
@pytest.mark.parametrize("fault", NOT_ONE_FRAME)
def test_a_zstd_record_is_one_frame_that_states_its_size(kernels, fault):
    table, refs = page_of(Kind.ZSTD, [zstandard.compress(ZEROS), NOT_ONE_FRAME[fault]], len(ZEROS))
    assert kernels.check(table, refs, 1 << SHIFT, expand) == 1


def test_an_unchecked_record_of_the_wrong_length_raises():
    for kind, payload in (
        (Kind.LZ4, lz4.block.compress(ZEROS * 2, store_size=False)),
        (Kind.ZSTD, NOT_ONE_FRAME["too long"]),
    ):
        table, refs = page_of(kind, [payload], len(ZEROS))
        with pytest.raises(ValueError, match="damaged"):
            native.decode(table, [refs], [np.empty((1, len(ZEROS)), np.uint8)], expand)


def test_without_cffi_zstd_decodes_in_python_and_warns():
    (table, refs), out = compressed("zstd"), np.empty_like(FRAMES)
    _native.link_zstd(0, 0, 0, 0, 0)
    try:
        with pytest.warns(RuntimeWarning, match=r"zstandard\[cffi\]"):
            native.decode(table, [refs], [out], expand)
        with pytest.warns(RuntimeWarning, match=r"zstandard\[cffi\]"):
            assert native.check(table, refs, 1 << SHIFT, expand) == len(refs)
    finally:
        native.link_zstd()
    assert np.array_equal(out, FRAMES)


@pytest.mark.slow
def test_lz4_is_fuzzed_against_liblz4_under_sanitizers(tmp_path):
    sources = Path(__file__).parents[2] / "kernels/torchxb_kernels/native/csrc"
    flags = ["-std=c11", "-O2", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    inputs = Path(__file__).parent / "c/fuzz-lz4.c", sources / "codec/lz4.c", "-llz4"
    subprocess.run(["gcc", *flags, f"-I{sources}", *inputs, "-o", tmp_path / "fuzz"], check=True)
    effort = int(os.environ.get("TORCHXB_FUZZ", "1"))
    output = subprocess.check_output([tmp_path / "fuzz", str(effort), str(10_000 * effort)])
    passed, refused = map(int, output.split())
    assert min(passed, refused) > 10_000 * effort
