"""Random damage is refused or harmless, even with every checksum made good.

The runs are seeded and short. TORCHXB_FUZZ=50 makes them fifty times as long, with other seeds.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from items import steps
from pictures import drawn, filmed, shots
from saved import members_of, rebuild
from torchxb import FormatError, TensorBuffer
from torchxb._cli.summary import inspect_file
from torchxb._core.codecs import expand
from torchxb.sb3 import ReplayBuffer
from torchxb_kernels import native, reference
from toys import image_space, noise, sprite_env, sprite_stacks, transitions

EFFORT = int(os.environ.get("TORCHXB_FUZZ", "1"))
SOURCES = Path(__file__).parents[2] / "kernels/torchxb_kernels/native/csrc"


def tensor_buffer():
    buffer = TensorBuffer(9, streams=2, codec={"copy": "zstd"})
    buffer.extend(steps(12, 2) | {"copy": steps(12)["obs"]})
    buffer.normalize("obs", 0, 255)
    return buffer


def replay_buffer():
    members = {"camera": image_space(1, 20, 20), "keys": spaces.MultiDiscrete([2, 3])}
    env = sprite_env(spaces.Dict(members | {"lights": spaces.MultiBinary(2)}))
    buffer = ReplayBuffer(12, env.observation_space, env.action_space, n_envs=2)
    for step in transitions(env, 4):
        buffer.add(*step)
    return buffer


def use(path):
    """Loads a file and does what a user would. Only the loading may raise."""
    try:
        buffer = inspect_file(path).buffer
    except FormatError:
        return False
    if isinstance(buffer, TensorBuffer):
        if len(buffer):
            buffer.sample(4)
            buffer.extend(buffer._ring.table.read_stored(np.arange(3)))
    else:
        obs = {key: column[0] for key, column in buffer.observations.items()}
        buffer.add(obs, obs, buffer.actions[0], 0, False, [{}, {}])
        buffer.sample(4)
    return True


@pytest.mark.parametrize("make", [tensor_buffer, replay_buffer])
def test_any_changed_byte_and_any_cut_is_refused(make, tmp_path):
    path, rng = tmp_path / "saved", np.random.default_rng(EFFORT)
    make().save(path)
    whole = path.read_bytes()
    places = {*rng.integers(len(whole), size=100 * EFFORT), *range(45), *range(-45, 0)}
    for at in places:
        changed = bytearray(whole)
        changed[at] ^= 1 << rng.integers(8)
        for data in (changed, whole[:at]):
            path.write_bytes(data)
            assert not use(path), at


def variants(node):
    """Copies of a JSON value with one part missing or odd, and where that is."""
    odd = [None, "text", [], {}, -1, 1.5]
    if type(node) is int:
        odd += [0, True, node - 1, node + 1, 1 << 20, 1 << 28, 1 << 40, 1 << 70]
    yield from ((other, repr(other)) for other in odd)
    if isinstance(node, dict):
        for key in node:
            yield {other: node[other] for other in node if other != key}, f"no {key}"
            yield from ((node | {key: part}, f"{key}: {at}") for part, at in variants(node[key]))
    elif isinstance(node, list):
        yield node + node[-1:], "longer"
        for n in range(len(node)):
            yield node[:n] + node[n + 1 :], f"no {n}"
            for part, at in variants(node[n]):
                yield [*node[:n], part, *node[n + 1 :]], f"{n}: {at}"


@pytest.mark.parametrize("make", [tensor_buffer, replay_buffer])
@pytest.mark.parametrize("share", [0.05, pytest.param(1, marks=pytest.mark.slow)])
def test_any_impossible_manifest_is_refused_or_harmless(make, share, tmp_path):
    path, rng = tmp_path / "saved", np.random.default_rng(EFFORT)
    make().save(path)
    members, faults, loads = members_of(path), [], []
    for manifest, where in variants(json.loads(members["manifest.json"])):
        if rng.random() < share and not where.endswith("max_bytes: 1.5"):  # sound, but tight
            rebuild(path, members | {"manifest.json": json.dumps(manifest)})
            try:
                loads.append(use(path))
            except Exception as error:
                faults.append(f"{where}: {error!r}")
    assert not faults, "\n".join(faults)
    assert 0 < np.mean(loads) < 0.2


@pytest.mark.parametrize("make", [tensor_buffer, replay_buffer])
def test_any_changed_array_is_refused_or_harmless(make, tmp_path):
    path, rng = tmp_path / "saved", np.random.default_rng(EFFORT)
    make().save(path)
    members, loads = members_of(path), []
    for name in rng.choice(list(members)[1:], 70 * EFFORT):
        data = np.frombuffer(members[name], np.uint8).copy()
        if len(data):
            data[rng.integers(len(data), size=2)] = rng.choice([0, 1, 128, 255, rng.integers(256)])
        rebuild(path, members | {name: data.tobytes()})
        loads.append(use(path))
    assert 0.1 < np.mean(loads) < 0.9


# Frames of one tile and of several, whole and interleaved, and too noisy to compress.
SCENES = {
    "rle": (sprite_stacks(12, (21, 23)), "rle"),
    "tiles": (sprite_stacks(6, (91, 93), 2), "rle"),
    "channels last": (np.moveaxis(sprite_stacks(12, (20, 20)), 1, -1), "rle"),
    "lz4": (sprite_stacks(12, (21, 23)), "lz4"),
    # A root's digest refuses any damage before its tiles are read, so these end in plain keys.
    "keys": (noise(24, 300, 1).repeat(3, axis=2).reshape(24, -1), "rle"),
    "pixel keys": (
        np.stack([filmed(np.random.default_rng(n), (3, 9, 35)) for n in range(24)]),
        "pixel",
    ),
    "palette": (shots(drawn, (3, 21, 37), 16), "pixel"),
    "residuals": (np.moveaxis(shots(filmed, (3, 21, 37), 16), 1, -1), "pixel"),
    "noise": (noise(4, 2, 150), "auto"),
}


def only_page(scene):
    items, codec = SCENES[scene]
    buffer = TensorBuffer(len(items), codec=codec)
    buffer.extend(items)
    (column,) = buffer._ring.table.columns
    pages = column._field.pages
    return pages.table, column._refs, pages.table.pages[1][: pages.head - pages.page_bytes]


@pytest.mark.parametrize("scene", SCENES)
def test_both_checkers_agree_and_what_they_pass_decodes(scene):
    table, refs, page = only_page(scene)
    rng, out = np.random.default_rng(EFFORT), np.empty((2, len(refs), table.item_bytes), np.uint8)
    table.pages[1][len(page) :] = 0
    for at in rng.integers(len(page), size=60 * EFFORT):
        byte, page[at] = page[at], rng.choice([0, page[at] ^ 1 << rng.integers(8)])
        sound = native.check(table, refs, len(page), expand)
        assert sound == reference.check(table, refs, len(page), expand), at
        for kernels, items in zip((native, reference), out[:, :sound], strict=True):
            kernels.decode(table, [refs[:sound]], [items], expand)
        assert np.array_equal(*out[:, :sound]), at
        page[at] = byte


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzz") / "fuzz-pages"
    flags = ["-std=c11", "-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    kernels = [
        *SOURCES.glob("simd/*.c"),
        *SOURCES.glob("codec/*.c"),
        *SOURCES.glob("pixel/*.c"),
    ]
    source = Path(__file__).parents[1] / "kernels/c/fuzz-pages.c"
    subprocess.run(["gcc", *flags, f"-I{SOURCES}", source, *kernels, "-o", program], check=True)
    return program


@pytest.mark.slow
@pytest.mark.parametrize("scene", SCENES)
def test_the_c_checker_and_decoder_stay_in_bounds(fuzzer, scene):
    table, refs, page = only_page(scene)
    words = [table.shift, table.item_bytes, len(table.shape), *table.shape, len(refs), *refs]
    data, rounds = np.array([*words, len(page)], np.int64).tobytes() + bytes(page), 20_000 * EFFORT
    result = subprocess.run([fuzzer, str(EFFORT), str(rounds)], input=data, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    *instruction_sets, passed = result.stdout.decode().split()
    assert instruction_sets == list(native.instruction_sets())
    assert 0.02 < int(passed) / rounds < 0.9
