"""A saved buffer comes back exactly, or not at all. "SB3 n" names an SB3 issue."""

import errno
import json
import os
import pickle
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from gymnasium import spaces

from items import assert_same_items, pick, steps
from oracle import assert_same_contents, assert_same_draws
from saved import members_of, rebuild
from torchxb import FormatError, TensorBuffer
from torchxb._cli.summary import inspect_file
from torchxb._io import archive as _archive
from torchxb.sb3 import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from torchxb_kernels.format import RECORD_HEADER, Kind
from toys import TOYS, noise, sprite_env, toy_env, transitions

DATA = steps(60, streams=2)
MB = 1_000_000


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


def filled(count=50, capacity=31, **options):
    buffer = TensorBuffer(capacity, streams=2, seed=0, **options)
    buffer.extend(pick(DATA, slice(count)))
    return buffer


def played(env, steps, our_class=ReplayBuffer, **options):
    buffer = our_class(20, env.observation_space, env.action_space, "cpu", env.num_envs, **options)
    for step in transitions(env, steps):
        buffer.add(*step)
    return buffer


@contextmanager
def peak_under(most):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("codec", ["auto", "none", "lz4", "zstd/1", "gzip"])
@pytest.mark.parametrize("count", [0, 7, 50])
def test_a_tensor_buffer_goes_on_as_if_never_saved(codec, count, backend, path):
    buffer = filled(count, codec=codec, backend=backend)
    buffer.save(path)
    loaded = TensorBuffer.load(str(path))
    assert os.listdir(path.parent) == [path.name]
    assert (loaded.capacity, loaded.streams, len(loaded)) == (31, 2, len(buffer))
    assert loaded.stats().fields == buffer.stats().fields
    for each in (buffer, loaded):
        each.extend(pick(DATA, slice(count, count + 9)))
    assert_same_items(loaded[:], buffer[:])
    assert_same_items(loaded.sample(9), buffer.sample(9))


def test_a_buffer_with_no_fields_yet_can_be_saved(path):
    TensorBuffer(3).save(path)
    loaded = TensorBuffer.load(path)
    loaded.add(5)
    assert loaded[0] == 5


@pytest.mark.parametrize("toy", TOYS)
@pytest.mark.parametrize("count", [0, 4, 13])
def test_a_replay_buffer_goes_on_as_if_never_saved(toy, count, path):
    env = toy_env(toy, continuous=count == 4)
    buffer = played(env, count, optimize_memory_usage=True, handle_timeout_termination=count > 4)
    buffer.save(path)
    loaded = (DictReplayBuffer if "dict" in toy else ReplayBuffer).load(path)
    assert loaded.observation_space == env.observation_space
    assert loaded.action_space == env.action_space
    assert vars(loaded).keys() == vars(buffer).keys()
    for step in transitions(env, 5):
        buffer.add(*step)
        loaded.add(*step)
    assert_same_contents(loaded, buffer)
    assert_same_draws(loaded, buffer)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, np.inf, (2, 3)),
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([0, np.inf])),
        spaces.Box(-0.1, 1 / 3, (), np.float64),
        spaces.Box(-(2**62) - 1, 2**62 + 1, (2,), np.int64),
        spaces.Box(0, 1, (3,), np.bool_),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 5], np.int32, start=[1, 0]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Dict([("z", spaces.Discrete(2)), ("a/b", spaces.Box(0, 1, (70,)))]),
    ],
    ids=str,
)
def test_every_space_comes_back(space, path):
    ReplayBuffer(4, space, spaces.MultiDiscrete([2, 2])).save(path)
    loaded = ReplayBuffer.load(path).observation_space
    assert (loaded, repr(loaded)) == (space, repr(space))


def test_the_device_is_the_loaders_choice(path):  # SB3 1561
    for buffer in (filled(), played(toy_env("grey"), 3)):
        buffer.device = torch.device("cuda")
        buffer.save(path)
        loaded = type(buffer).load(path)
        assert loaded.device == torch.device("cpu")
        loaded.sample(2)
        assert type(buffer).load(path, device="meta").device == torch.device("meta")


def test_a_file_holds_only_live_data(path):  # SB3 238
    roomy = filled(capacity=10_000_000)
    roomy.save(path)
    assert path.stat().st_size < roomy.stats().held_bytes + 4000
    ring = TensorBuffer(100)
    for seed in range(20):
        ring.extend(noise(100, 10_000, seed=seed))
    ring.save(path)
    assert path.stat().st_size < 1.7 * MB  # of the 20 that were added


@pytest.mark.parametrize("item_bytes", [100_000, 200], ids=["compressed", "plain"])
def test_saving_and_loading_copy_nothing(item_bytes, path):  # tianshou 260
    items = noise(40 * MB // item_bytes, item_bytes)
    buffer = TensorBuffer(len(items), codec="none")
    buffer.extend(items)
    with peak_under(5 * MB):
        buffer.save(path)
    with peak_under(path.stat().st_size + 5 * MB):
        loaded = TensorBuffer.load(path)
    assert np.array_equal(loaded[::7], items[::7])


@pytest.mark.slow
def test_a_file_can_pass_4_gib(path):
    block, count = noise(16, 1 << 20), 260 * 16
    buffer = TensorBuffer(count, codec="none")
    for first in range(0, count, 16):
        block[:, :8].view(np.int64)[:, 0] = np.arange(first, first + 16)
        buffer.extend({"image": block, "id": np.arange(first, first + 16)})
    try:
        buffer.save(path)
        del buffer
        assert path.stat().st_size > 1 << 32
        items = TensorBuffer.load(path)[15::1036]
    finally:
        path.unlink(missing_ok=True)
    assert items["id"].tolist() == [15, 1051, 2087, 3123, 4159]
    assert torch.equal(items["image"][:, :8].view(torch.int64)[:, 0], items["id"])
    assert np.array_equal(items["image"][:, 8:], block[items["id"] % 16, 8:])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(error, path, monkeypatch):  # muzero-general 181
    filled(7).save(path)
    old, chunks, calls = path.read_bytes(), _archive._chunks, []

    def failing(array):
        calls.append(array)
        if len(calls) == 3:
            raise error
        return chunks(array)

    monkeypatch.setattr(_archive, "_chunks", failing)
    with pytest.raises(type(error)):
        filled().save(path)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], old)


posix = pytest.mark.skipif(os.name != "posix", reason="Windows has other modes and errors")


@posix
def test_saving_again_keeps_links_and_permissions(path):
    link = path.with_name("latest")
    path.touch(0o600)
    link.symlink_to(path)
    filled().save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert len(TensorBuffer.load(path)) == 31


@posix
def test_a_bad_path_is_an_os_error_that_names_it(path):
    for call in (filled().save, TensorBuffer.load):
        with pytest.raises(FileNotFoundError, match="buffer/inside"):
            call(path / "inside")
        with pytest.raises(IsADirectoryError, match=path.parent.name):
            call(path.parent)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("our_class", [TensorBuffer, ReplayBuffer])
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda trap, path: path.write_bytes(pickle.dumps(trap)), "a pickle"),  # SB3 2281
        (lambda trap, path: path.write_bytes(pickle.dumps(trap, 0)), "not a zip"),
        (torch.save, "no manifest.json"),
        (lambda _, path: path.touch(), "cut short"),
        (lambda _, path: rebuild(path, {"manifest.json": "{}"}), "no format version"),
    ],
)
def test_other_files_are_refused_and_never_run(our_class, write, cause, path):
    write(Trap(path.with_name("sprung")), path)
    with pytest.raises(FormatError, match=cause):
        our_class.load(path)
    assert os.listdir(path.parent) == [path.name]


def test_another_class_is_named(path):
    played(sprite_env(spaces.Discrete(3)), 2, NStepReplayBuffer).save(path)
    for other in (TensorBuffer, ReplayBuffer):
        with pytest.raises(FormatError, match=f"NStepReplayBuffer, not a {other.__name__}"):
            other.load(path)


def test_the_cause_of_damage_is_named(path):
    filled().save(path)
    whole, members = path.read_bytes(), members_of(path)
    page = whole.index(members["arrays/1"])
    for data, cause in (
        (whole[:-300], "cut short"),
        (whole[:page] + b"\xff" + whole[page + 1 :], "arrays/1 fails its checksum"),
        (whole + b"more", "directory fails its checksum"),
    ):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=cause):
            TensorBuffer.load(path)
    rebuild(path, members, zipfile.ZIP_DEFLATED)
    with pytest.raises(FormatError, match="compressed a second time"):
        TensorBuffer.load(path)
    rebuild(path, members)
    assert_same_items(TensorBuffer.load(path)[:], filled()[:])


def with_manifest(text):
    return lambda members: members | {"manifest.json": text}


def with_array(**entry):
    def change(members):
        manifest = json.loads(members["manifest.json"])
        manifest["arrays"][1] |= entry
        return members | {"manifest.json": json.dumps(manifest)}

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_manifest('{"torchxb": 99}'), "newer format 99.*upgrade torchxb"),
        (with_manifest(" " * 30 * MB), "manifest takes 30.0 MB"),
        (with_array(shape=[1 << 40]), "do not fit its shape"),
        (with_array(dtype="|O"), "impossible dtype"),
        (with_array(piece=1), "impossible pieces"),
        (lambda members: members | {f"{n:060000}": "" for n in range(100)}, "directory"),
    ],
)
def test_impossible_files_are_refused_in_little_memory(change, cause, path):
    filled().save(path)
    rebuild(path, change(members_of(path)))
    with peak_under(5 * MB), pytest.raises(FormatError, match=cause):
        TensorBuffer.load(path)


def test_a_manifest_that_nests_without_end_is_refused(path):
    filled().save(path)
    rebuild(path, with_manifest("[" * MB)(members_of(path)))
    # Python 3.14 builds lists until the C stack is full, which takes 4 MB of them.
    with peak_under(10 * MB), pytest.raises(FormatError, match=r"recursion|Stack overflow"):
        TensorBuffer.load(path)


@pytest.mark.parametrize("part", ["observation_space", "action_space", "n_envs", "numbers"])
def test_sizes_that_the_data_does_not_bear_out_allocate_nothing(part, path):
    env = toy_env("grey", continuous=True)
    buffer = ReplayBuffer(1000, env.observation_space, env.action_space, n_envs=2, codec="none")
    for step in transitions(env, 400):
        buffer.add(*step)
    buffer.save(path)
    state = _archive.read(path)
    if part == "numbers":  # two pages that only a table of 2 ** 30 rows keeps apart
        field = state["fields"]["observations"]
        field["numbers"][-1] += (1 << 29) - 1
        field["head"] += (1 << 29) - 1 << field["shift"]
    elif part == "n_envs":
        state[part] = 1 << 29
    else:
        state[part]["shape"] = [1 << 29]
    _archive.write(path, state)
    with peak_under(5 * MB), pytest.raises(FormatError, match=r"impossible|do not fit"):
        ReplayBuffer.load(path)


def first_payload(state, kind):
    page = state["fields"]["obs"]["pages"][0]
    stored_kind, size = RECORD_HEADER.unpack_from(page)
    assert stored_kind == kind
    return page[RECORD_HEADER.size :][:size]


@pytest.mark.parametrize("kind", [Kind.ROOT, Kind.LZ4, Kind.ZSTD, Kind.GZIP], ids=lambda k: k.name)
def test_a_damaged_record_is_refused_at_load_not_at_sample(kind, backend, path):
    filled(9, codec={Kind.ROOT: "rle"}.get(kind, kind.name.lower()), backend=backend).save(path)
    state = _archive.read(path)
    payload = first_payload(state, kind)
    payload[len(payload) // 10 :] = 255
    _archive.write(path, state)
    with pytest.raises(FormatError, match="'obs' is damaged"):
        TensorBuffer.load(path)


def test_an_lz4_match_at_distance_zero_is_refused(backend, path):
    filled(9, codec="lz4", backend=backend).save(path)
    state = _archive.read(path)
    payload = first_payload(state, Kind.LZ4)
    literals = payload[0] >> 4
    assert literals < 15
    payload[1 + literals : 3 + literals] = 0
    _archive.write(path, state)
    with pytest.raises(FormatError, match="'obs' is damaged"):
        TensorBuffer.load(path)


def test_a_file_describes_itself(path):
    filled(codec="zstd").save(path)
    saved = inspect_file(path)
    assert (saved.kind, saved.format, saved.stats.items) == ("TensorBuffer", 3, 31)
    assert saved.fields["obs"][:4] == ((4, 20, 20), "uint8", "zstd", 31 * 1600)
    assert saved.fields["id"][:5] == ((), "int64", "plain", 31 * 8, 31 * 8)
    assert sum(field.held_bytes for field in saved.fields.values()) == saved.stats.held_bytes
    assert np.array_equal(saved.items("obs", [0, 30]), DATA["obs"][[19, 49]])
    replay = played(toy_env("dict"), 13)
    replay.save(path)
    oldest = inspect_file(path).items("observations/camera", [0, 1])
    assert np.array_equal(oldest, replay.observations["camera"][3])


@pytest.mark.parametrize(
    ("name", "value"), [("buffer_size", 2), ("pos", 5), ("rewards", np.zeros((5, 1)))]
)
def test_a_buffer_that_could_not_be_loaded_is_not_saved_over_a_file(path, name, value):
    buffer = ReplayBuffer(5, spaces.Box(0, 1, (100,)), spaces.Discrete(2))
    buffer.save(path)
    setattr(buffer, name, value)
    with pytest.raises(ValueError, match="could not be loaded again"):
        buffer.save(path)
    assert ReplayBuffer.load(path).buffer_size == 5


def test_a_subclass_with_its_own_arguments_is_not_told_of_damage(path):
    class Small(ReplayBuffer):
        def __init__(self):
            super().__init__(5, spaces.Box(0, 1, (100,)), spaces.Discrete(2))

    Small().save(path)
    with pytest.raises(TypeError, match=r"cannot construct Small.*its base class"):
        Small.load(path)
    assert ReplayBuffer.load(path).buffer_size == 5


def test_the_folders_that_a_zip_tool_adds_do_no_harm(path):
    filled().save(path)
    rebuild(path, {"arrays/": b"", **members_of(path)})
    assert_same_items(TensorBuffer.load(path)[:], filled()[:])
