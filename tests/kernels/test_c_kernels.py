"""Builds the programs in c/ with sanitizers, for this processor and for Arm, and runs them.

On Debian they need gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user, clang and
libclang-rt-dev. A missing tool is a failure: a skipped test would say nothing about NEON.
"""

import itertools
import struct
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pictures
from torchxb_kernels import native
from torchxb_kernels.format import TILE_BYTES
from torchxb_kernels.reference import pixel, rle

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).parent / "c"
SOURCES = Path(__file__).parents[2] / "kernels/torchxb_kernels/native/csrc"
KERNELS = [path for part in ("simd", "codec", "pixel") for path in SOURCES.glob(f"{part}/*.c")]

STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
SANITIZED = ["-O2", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM_GCC, ARM_CLANG = ["aarch64-linux-gnu-gcc"], ["clang", "--target=aarch64-linux-gnu"]
# LeakSanitizer needs ptrace, which QEMU lacks.
QEMU = ["env", "ASAN_OPTIONS=detect_leaks=0", "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]

# The compiler, what runs its programs, and the instruction sets that they must have tried.
TOOLCHAINS = {
    "gcc": (["gcc", *SANITIZED], [], native.instruction_sets()),
    "clang": (["clang", *SANITIZED], [], native.instruction_sets()),
    "arm-gcc": ([*ARM_GCC, *SANITIZED], QEMU, ("neon", "scalar")),
    "arm-clang": ([*ARM_CLANG, "-O3"], QEMU, ("neon", "scalar")),  # as for Apple silicon
}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=TOOLCHAINS)
def run_program(request, tmp_path_factory):
    """Builds a program and runs it. Returns how many cases it checked."""
    compiler, launcher, instruction_sets = TOOLCHAINS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    run(*compiler, *STRICT, "-c", *KERNELS, cwd=folder)

    def build_and_run(name, stdin=None):
        inputs = PROGRAMS / f"{name}.c", *folder.glob("*.o")
        run(*compiler, *STRICT, *inputs, "-o", folder / name)
        tried, cases = run(*launcher, folder / name, stdin=stdin).splitlines()
        assert tried.split() == list(instruction_sets)
        return int(cases)

    return build_and_run


def counted(data):
    return struct.pack("<I", len(data)) + bytes(data)


def patchy(rng, length, densities):
    """Marks in stretches of any length, each with one of the densities."""
    stretches = np.repeat(rng.choice(densities, length), rng.choice([3, 20, 100, 700], length))
    return rng.random(length) < stretches[:length]


@pytest.fixture(scope="module")
def rle_cases(tmp_path_factory):
    """The input of test-rle.c, and how many cases it has."""
    rng, region = np.random.default_rng(0), 4 * TILE_BYTES
    marks = [
        np.concatenate([patchy(rng, region, [0, 0, 0.01, 0.3, 1]), np.arange(2 * region) >= region])
        for _ in range(2)
    ]  # a region of mixed marks, one of none and one of all
    frame = np.cumsum(marks[0] * rng.integers(1, 256, 3 * region)).astype(np.uint8)
    key = frame ^ (marks[1] * rng.integers(1, 256, 3 * region)).astype(np.uint8)

    # Every length of a tile, alone and after others; then the extremes around each boundary.
    lengths = [*range(1, TILE_BYTES + 600), *range(3 * TILE_BYTES - 70, 3 * TILE_BYTES + 70)]
    windows = [(rng.integers(1, region - length), length) for length in lengths]
    edges = [at + extra for at in (66, 512, 4096, TILE_BYTES) for extra in range(-65, 66)]
    windows += [(start, length) for start in (region, 2 * region) for length in edges]

    path = tmp_path_factory.mktemp("rle") / "cases"
    with path.open("wb") as file:
        file.write(counted(key) + counted(frame))
        for start, length in windows:
            window = slice(start, start + length)
            file.write(struct.pack("<II", start, length))
            file.writelines(
                counted(rle.encode(frame[window], base)) for base in (None, key[window])
            )
    yield path, len(windows)
    path.unlink()


def test_rle_gives_the_references_bytes_at_every_length(run_program, rle_cases):
    path, count = rle_cases
    with path.open("rb") as cases:
        assert run_program("test-rle", cases) == count


def damaged(rng, payload):
    """The payload cut short, or with a byte changed. Its start has most of the headers."""
    data = np.frombuffer(payload, np.uint8).copy()
    at = rng.integers(min(len(data), rng.choice([24, 200, len(data)])))
    data[at] ^= rng.choice([1, 2, 16, 128, rng.integers(1, 256)])
    return data[: at + 1] if rng.random() < 0.1 else data


@pytest.fixture(scope="module")
def pixel_cases(tmp_path_factory):
    """The input of test-pixel.c, and how many cases it has."""
    rng, cases, accepted = np.random.default_rng(0), [], []
    kinds = [
        *(partial(pictures.drawn, colours=n) for n in (1, 5, 40, 300)),
        *(partial(pictures.textured, colours=n) for n in (2, 16, 17, 256, 257)),
        *(partial(pictures.filmed, noise=level) for level in (0, 1, 20)),
        pictures.noise,
        lambda rng, shape: np.zeros(shape, np.uint8),
    ]
    sizes = [(1, 1), (3, 7), (2, 33), (17, 31), (84, 84), (127, 40), (128, 32), (131, 65)]
    for kind, size, channels in itertools.product(kinds, sizes, range(1, 5)):
        image, shape = pixel.Image(channels, rng.integers(2), *size), (channels, *size)
        before = [kind(rng, shape) for _ in range(rng.choice([1, 1, 2]))]
        after = [pictures.with_patch(rng, old, rng.choice(kinds)(rng, shape)) for old in before]
        order = (0, 2, 3, 1) if image.interleaved else (0, 1, 2, 3)
        key, frame = (np.transpose(images, order).ravel() for images in (before, after))
        for source, base in (key, None), (frame, None), (frame, key):
            payload = pixel.encode(source, base, image)
            parts = [source, b"" if base is None else base, payload]
            for data in (damaged(rng, payload) for _ in range(4)):
                try:
                    parts += [data, pixel.decode(data, base, len(source))]
                except ValueError:
                    parts += [data, b""]
                accepted.append(len(parts[-1]) > 0)
            cases.append(b"".join(map(counted, [*parts, b""])))
    assert 0.1 < np.mean(accepted) < 0.9
    path = tmp_path_factory.mktemp("pixel") / "cases"
    path.write_bytes(b"".join(cases))
    yield path, len(cases)
    path.unlink()


def test_pixel_gives_the_references_bytes_and_refuses_what_it_does(run_program, pixel_cases):
    path, count = pixel_cases
    with path.open("rb") as cases:
        assert run_program("test-pixel", cases) == count


def test_stacks_of_every_layout_come_back(run_program):
    assert run_program("test-stacks") > 900


def test_filters_are_undone_at_every_length_and_alignment(run_program):
    assert run_program("test-filters") > 1000


@pytest.mark.parametrize("compiler", [["gcc"], ["clang"], ARM_GCC, ARM_CLANG], ids=" ".join)
def test_all_sources_compile_without_warnings(compiler):
    sources = [path for path in SOURCES.rglob("*.c") if path.parent.name != "python"]
    run(*compiler, *STRICT, "-fsyntax-only", *sources)
    if compiler not in (ARM_GCC, ARM_CLANG):  # Python's headers describe this machine
        python = "-DPy_LIMITED_API=0x030A0000", "-isystem", sysconfig.get_paths()["include"]
        unused = "-Wno-unused-parameter"  # Python dictates the signatures
        run(*compiler, *STRICT, unused, *python, "-fsyntax-only", *SOURCES.glob("python/*.c"))
