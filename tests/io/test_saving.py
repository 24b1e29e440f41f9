"""Saving survives signals, kills, busy targets and odd paths, and costs what the content does."""

import copy
import errno
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
import zipfile

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from oracle import assert_same_bits, assert_same_contents
from torchxb import PrioritizedSampler, TensorBuffer
from torchxb._io import archive, atomic, frozen_rows, snapshot
from torchxb.sb3 import HerReplayBuffer, ReplayBuffer
from toys import noise
from twins import filled

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals and locks")
linux = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "buffer"


def holding(count):
    buffer = TensorBuffer(count, codec="none")
    buffer.extend({f"field {n}": noise(count, 300, seed=n) for n in range(8)})
    return buffer


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@posix
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The signal may come just before a close.
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("make", [holding, lambda n: filled(noise(n + 1, 20, 20), rows=n)])
def test_a_signal_at_any_moment_comes_out_and_leaves_one_whole_file(error, make, path):
    def interrupt(_, frame):
        # NumPy 1.24 drops whatever is raised inside `issubdtype`, which Gymnasium's Box calls.
        if any(f.f_code.co_name == "issubdtype" for f, _ in traceback.walk_stack(frame)):
            signal.setitimer(signal.ITIMER_REAL, 1e-4)
            return
        raise raised

    old, new = make(3), make(5)
    old.save(path)
    start = time.perf_counter()
    new.save(path)
    seconds, whole, interruptions = time.perf_counter() - start, {path.read_bytes()}, 0
    old.save(path)
    whole.add(path.read_bytes())
    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.uniform(1e-5, seconds, 60):
            raised = error("from the handler")
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                new.save(path)
                time.sleep(5)
            except BaseException as caught:
                interruptions += caught is raised
            assert path.read_bytes() in whole
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert interruptions == 60
    new.save(path)
    assert os.listdir(path.parent) == [path.name]


@posix
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in finalizers
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(
    "make", [lambda: PrioritizedSampler(holding(3)), lambda: filled(noise(4, 20, 20), rows=3)]
)
def test_ctrl_c_during_a_load_is_not_taken_for_damage(error, make, path):
    def interrupt(*_):
        raise error

    saved = make()
    saved.save(path)
    saved.load(path)
    start = time.perf_counter()
    saved.load(path)
    seconds, caught = time.perf_counter() - start, []
    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        for delay in np.random.uniform(1e-5, seconds, 300):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                saved.load(path)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except BaseException as any_error:
                caught.append(type(any_error))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert set(caught) == {error}


KILLED = """
import os, runpy, signal, sys
def write(file):
    file.write(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
runpy.run_path(sys.argv[1])["replace_file"](sys.argv[2], write)
"""


@posix
@pytest.mark.parametrize("name", ["buffer", "run [1]*"])
def test_the_next_save_removes_what_killed_ones_left(name, tmp_path):
    path = tmp_path / name
    for _ in range(2):
        assert python(KILLED, atomic.__file__, path).returncode == -signal.SIGKILL
        assert len(os.listdir(path.parent)) == 1
    others = [".notes.0123abcd.partial", "buffer.partial"]
    for other in others:
        path.with_name(other).touch()
    holding(3).save(path)
    assert sorted(os.listdir(path.parent)) == sorted([path.name, *others])


def test_a_save_in_progress_is_not_taken_for_a_dead_one(path):
    def write(file):
        file.write(b"slow")
        other = threading.Thread(target=holding(3).save, args=[path])
        other.start()
        other.join()
        assert len(TensorBuffer.load(path)) == 3

    atomic.replace_file(path, write)
    assert (os.listdir(path.parent), path.read_bytes()) == ([path.name], b"slow")


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_the_partial_file_is_never_more_open_than_its_target(mode, path):
    def write(file):
        assert os.fstat(file.fileno()).st_mode & 0o077 == 0

    path.touch(mode)
    atomic.replace_file(path, write)
    assert path.stat().st_mode & 0o777 == mode


@posix
@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="it gives a file away")
@pytest.mark.parametrize("is_member", [True, False])
def test_a_groups_rights_go_to_no_other_group(is_member, path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    path.touch(0o640)
    os.chown(path, -1, 4321)
    if not is_member:
        monkeypatch.setattr(os, "chown", refuse)
    holding(3).save(path)
    expected = (4321, 0o640) if is_member else (os.getegid(), 0o600)
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == expected


def refuse_to_replace(monkeypatch, times):
    """As Windows does while another process has the target open."""
    replace, refusals = os.replace, iter(range(times))

    def refusing(source, target):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(time, "sleep", lambda _: None)


def test_a_target_that_is_open_for_a_moment_is_tried_again(path, monkeypatch):
    holding(3).save(path)
    refuse_to_replace(monkeypatch, 3)
    holding(5).save(path)
    assert (os.listdir(path.parent), len(TensorBuffer.load(path))) == ([path.name], 5)


def test_a_finished_save_that_cannot_replace_its_target_is_kept(path, monkeypatch):
    holding(3).save(path)
    refuse_to_replace(monkeypatch, 100)
    with pytest.raises(PermissionError, match="The new save is whole") as raised:
        holding(5).save(path)
    assert len(TensorBuffer.load(path)) == 3
    monkeypatch.undo()
    holding(4).save(path)
    assert len(TensorBuffer.load(str(raised.value).rpartition(", in ")[2])) == 5


@posix
@pytest.mark.parametrize("is_supported", [True, False])
def test_macos_flushes_the_drives_cache_before_the_rename(is_supported, path, monkeypatch):
    def control(descriptor, request):
        if not is_supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        calls.append((request, os.fstat(descriptor).st_size, path.stat().st_size))

    holding(1).save(path)
    calls, old_bytes = [], path.stat().st_size
    monkeypatch.setattr(atomic.fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(atomic.fcntl, "fcntl", control)
    monkeypatch.setattr(
        os, "fsync", lambda at: calls.append(("fsync", os.fstat(at).st_size, path.stat().st_size))
    )
    holding(3).save(path)
    how = 51 if is_supported else "fsync"
    new_bytes, folder_bytes = path.stat().st_size, path.parent.stat().st_size
    assert calls == [(how, new_bytes, old_bytes), (how, folder_bytes, new_bytes)]


def test_zip_tools_read_a_saved_file(path):
    holding(3).save(path)
    with zipfile.ZipFile(path) as saved:
        assert (saved.testzip(), saved.namelist()[0]) == (None, "manifest.json")


@pytest.mark.parametrize("ending", ["/", "/.", "/..", os.sep])
def test_a_path_that_names_a_folder_is_refused(ending, path):
    with pytest.raises(IsADirectoryError, match="names a folder"):
        holding(3).save(f"{path}{ending}")
    assert not os.listdir(path.parent)


def test_a_tilde_is_the_home_folder(path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(path.parent))
    for buffer in holding(3), filled(noise(4, 20, 20)):
        buffer.save("~/buffer")
        assert type(buffer).load("~/buffer").stats().items == 3
        path.unlink()


@pytest.mark.parametrize("axes", [31, 32, 33, 62])
@pytest.mark.parametrize("size", [3, 400], ids=["plain", "compressed"])
def test_an_item_with_many_axes_loads(axes, size, path):
    if axes > 31 and np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("NumPy 1 has at most 32 axes")
    items = noise(2, size).reshape(2, *[1] * (axes - 1), size)
    buffer = TensorBuffer(4)
    buffer.extend(items)
    buffer.save(path)
    for each in TensorBuffer.load(path), pickle.loads(pickle.dumps(buffer)):
        assert_same_bits(each[:].numpy(), items)


def roomy(kind):
    """One item, at a capacity of ten million."""
    frame, box = noise(1, 20, 20), spaces.Box(0, 255, (20, 20), np.uint8)
    if kind is TensorBuffer:
        buffer = TensorBuffer(10_000_000)
        buffer.add({"obs": frame[0], "reward": 1.0, "zero": 0})
        return buffer
    arguments = {}
    if kind is HerReplayBuffer:
        keys = "observation", "achieved_goal", "desired_goal"
        frame, box = dict.fromkeys(keys, frame), spaces.Dict(dict.fromkeys(keys, box))
        arguments = {"env": None}
    buffer = kind(10_000_000, box, spaces.Discrete(2), device="cpu", **arguments)
    buffer.add(frame, frame, np.array([1]), 1.0, False, [{}])
    return buffer


def test_a_tensor_buffer_s_save_reads_none_of_the_unused_capacity(path, monkeypatch):
    def counting(array):
        searched.append(array.nbytes)
        return rows_in_use(array)

    buffer, searched, rows_in_use = roomy(TensorBuffer), [], frozen_rows.rows_in_use
    for module in frozen_rows, snapshot:
        monkeypatch.setattr(module, "rows_in_use", counting)
    buffer.save(path)
    pickle.dumps(buffer)
    assert 0 < sum(searched) < 3_000_000  # The columns take 120 MB and more.
    assert TensorBuffer.load(path).stats().items == 1


@linux
@pytest.mark.parametrize("kind", [ReplayBuffer, HerReplayBuffer])
def test_unused_capacity_is_not_saved_and_does_not_become_resident(kind, path):
    buffer, process = roomy(kind), psutil.Process()
    before = process.memory_info().rss
    buffer.save(path)
    assert len(pickle.dumps(buffer)) + path.stat().st_size < 100_000
    assert process.memory_info().rss - before < 20_000_000  # The columns take 300 MB and more.
    assert kind.load(path).stats().items == 1


def test_a_row_far_past_the_cursor_is_saved(path):
    buffer = filled(noise(9, 20, 20), rows=1_000_000)
    buffer.counts = np.zeros(buffer.buffer_size)
    buffer.rewards[700_000], buffer.counts[[3, 600_000]] = 5, 1
    buffer.save(path)
    for each in ReplayBuffer.load(path), pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer):
        assert each.rewards[700_000] == 5
        assert np.flatnonzero(each.counts).tolist() == [3, 600_000]


@pytest.mark.parametrize("change", ["reset", "last row", "next row"])
def test_rows_past_the_cursor_are_saved_too(change, path):
    buffer = filled(noise(9, 20, 20), rows=100_000)
    if change == "reset":
        buffer.reset()
    else:
        buffer.rewards[-1 if change == "last row" else 8] = 7
    buffer.save(path)
    for each in ReplayBuffer.load(path), pickle.loads(pickle.dumps(buffer)):
        assert_same_bits(each.rewards, buffer.rewards)
        assert_same_bits(each.observations[:9], buffer.observations[:9])


def test_a_long_run_of_zeros_among_the_items_hides_none(path):
    buffer = ReplayBuffer(200_000, spaces.Box(0, 1, (8,)), spaces.Discrete(2), "cpu")
    buffer.rewards[150_000], buffer.pos = 7, 150_001
    buffer.save(path)
    assert_same_contents(ReplayBuffer.load(path), buffer)


def test_a_capacity_that_this_machine_cannot_hold_is_not_damage(path):
    holding(3).save(path)
    state = archive.read(path)
    state["capacity"] = 1 << 56
    for column in state["columns"].values():
        rows = column["rows"].array
        column["rows"] = archive.Padded(np.lib.stride_tricks.as_strided(rows, [1 << 56]), 3)
    archive.write(path, state)
    with pytest.raises(MemoryError):
        TensorBuffer.load(path)


WITHOUT_MEMORY = """
import pickle, resource, sys
import numpy as np, psutil, torchxb

small = torchxb.TensorBuffer(4)
small.add(np.ones(1 << 20, np.uint8))
small.sample(1)
large = torchxb.TensorBuffer(100, codec="none")
large.extend(np.random.randint(256, size=(100, 1 << 20), dtype=np.uint8))
large.save(sys.argv[1])
roomy = torchxb.TensorBuffer(100_000_000)
roomy.add(1.0)
roomy.save(sys.argv[2])
pickled = pickle.dumps(roomy)

limit = psutil.Process().memory_info().vms + (40 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
load = torchxb.TensorBuffer.load
for call, argument in [(load, sys.argv[1]), (load, sys.argv[2]), (pickle.loads, pickled),
                       (small.sample, 200), (small.sample, 2000)]:
    try:
        call(argument)
    except Exception as error:
        print(isinstance(error, MemoryError) or repr(error))
"""


@linux
@pytest.mark.slow
def test_a_file_or_a_batch_that_does_not_fit_raises_memory_error(tmp_path):
    result = python(WITHOUT_MEMORY, tmp_path / "large", tmp_path / "roomy")
    assert result.stdout.splitlines() == ["True"] * 5, result.stderr
