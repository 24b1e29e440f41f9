"""What `CompressedStorage` has of its own: shared frames, files, budgets and refusals."""

import copy
import multiprocessing
import pickle
import subprocess
import sys

import pytest
import torch
import torchrl.data as rl
from tensordict import TensorDict, lazy_stack

from torchxb import FormatError, TensorBuffer
from torchxb._io import archive
from torchxb.torchrl import CompressedStorage
from trajectories import Pair, rollout

ENVS, STEPS = 6, 48
# Each takes the batch axes (envs, steps), and gives the storage's `ndim` and `dim_extend`.
LAYOUTS = {
    "environment by environment": (lambda batch: [batch.reshape(-1)], 1, 0),
    "step by step": (lambda batch: [batch.transpose(0, 1).reshape(-1)], 1, 0),
    "one worker at a time": (lambda batch: [batch[e] for e in torch.randperm(ENVS)], 1, 0),
    "trajectories as items": (lambda batch: [batch], 1, 0),
    "two axes": (lambda batch: [batch], 2, 1),
    "two axes, time last": (lambda batch: [batch], 2, 0),
}


def encoded_bytes(storage):
    field = storage._contents.table.named_columns()["pixels"]._field
    return field.bytes_encoded - field.pages.page_bytes  # There is no page 0.


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_are_shared_in_every_layout(layout, length, has_ids):
    arrange, ndim, dim_extend = LAYOUTS[layout]
    steps = rollout(ENVS, STEPS, episode=40)
    storage = CompressedStorage(ENVS * STEPS, ndim=ndim, codec="none")
    buffer = rl.ReplayBuffer(storage=storage, dim_extend=dim_extend)
    for batch in (steps if has_ids else steps.exclude("collector")).split(length, 1):
        for piece in arrange(batch):
            buffer.extend(piece)
    assert storage.stats().items == ENVS * STEPS
    # A step has eight frames of 256 bytes, of which one is new.
    assert encoded_bytes(storage) / (ENVS * STEPS) < 1.35 * 256


@pytest.mark.parametrize("evidence", ["traj_ids", "episode", "axis"])
def test_frames_are_shared_without_next_observations(evidence):
    steps = rollout(ENVS, STEPS, episode=40).exclude(("next", "pixels"))
    if evidence != "traj_ids":
        ids = steps.pop("collector")["traj_ids"]
        steps.update({"episode": ids} if evidence == "episode" else {})
    storage = CompressedStorage(ENVS * STEPS, ndim=1 + (evidence == "axis"), codec="none")
    buffer = rl.ReplayBuffer(storage=storage)
    for batch in steps.split(2, 1):
        buffer.extend(batch if evidence == "axis" else batch.reshape(-1))
    assert encoded_bytes(storage) / (ENVS * STEPS) < 1.35 * 256


def test_more_trajectories_than_streams():
    steps, pair = rollout(100, 3), Pair(400)
    for step in range(3):
        for env in steps[:, step].split(10):
            pair.extend(env)
    pair.check()


def slices():
    return {"sampler": rl.SliceSampler(slice_len=4, end_key=("next", "done"))}


def through_dumps(buffer, new, folder):
    buffer.dumps(folder)
    new.loads(folder)
    return new


def through_a_state_dict(buffer, new, folder):
    torch.save(buffer.storage.state_dict(), folder / "state")
    new.load_state_dict(buffer.state_dict() | {"_storage": torch.load(folder / "state")})
    return new


def through_pickle(buffer, *_):
    return pickle.loads(pickle.dumps(buffer))


def through_deepcopy(buffer, *_):
    return copy.deepcopy(buffer)


@pytest.mark.parametrize("steps", [0, 10, 40])
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize(
    "clone", [through_dumps, through_a_state_dict, through_pickle, through_deepcopy]
)
def test_a_copy_goes_on_as_the_original_would(clone, ndim, steps, tmp_path):
    pair, data = Pair(89, ndim, slices), rollout(steps=60)
    batches = [b if ndim == 2 else b.reshape(-1) for b in data.split(10, 1)]
    for batch in batches[: steps // 10]:
        pair.extend(batch)
    original = pair.ours
    pair.ours = clone(original, Pair(89, ndim, slices).ours, tmp_path)
    if steps:
        pair.check()
    pair.extend(batches[-1])
    pair.check()
    assert len(original) == min(3 * steps, original.storage.max_size)


def saved(folder, size=50, ndim=1):
    storage = CompressedStorage(size, ndim=ndim)
    storage.set(range(10), rollout(10, 2) if ndim == 2 else rollout(1, 10)[0])
    storage.dumps(folder)
    return storage


def test_loads_keeps_the_new_storages_budget(tmp_path):
    saved(tmp_path)
    storage = CompressedStorage(50, max_bytes=10**8)
    storage.loads(tmp_path)
    assert storage.max_bytes == 10**8


def test_a_storage_in_a_directory_stays_on_the_disk_after_loads(tmp_path):
    pair = Pair(directory=tmp_path)
    for _ in range(2):
        pair.extend(rollout(steps=20).reshape(-1))
        pair.check()
        pair.ours.dumps(tmp_path / "saved")
        pair.ours.loads(tmp_path / "saved")
        stats = pair.ours.storage.stats()
        assert stats.disk_bytes > stats.held_bytes
    pair.extend(rollout(steps=30).reshape(-1))
    pair.check()
    assert pair.ours.storage.stats().disk_bytes > 0


@pytest.mark.parametrize("arguments", [{"max_size": 60}, {"max_size": 50, "ndim": 2}])
def test_loads_refuses_another_size(arguments, tmp_path):
    saved(tmp_path)
    with pytest.raises(ValueError, match="saved storage has max_size=50 and ndim=1"):
        CompressedStorage(**arguments).loads(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        {"kind": "TensorBuffer"},
        {"length": 51},
        {"cursor": 50},
        {"used": -1},
        {"ndim": 2},
        {"shape": [51]},
        {"names": ["time"]},
        {"outline": None},
        {"outline": {"type": "os:system"}},
        {"outline": {"batch": [3]}},
        {"outline": {"members": {"pixels": None}}},
    ],
    ids=str,
)
def test_a_damaged_file_is_refused_and_changes_nothing(damage, tmp_path):
    storage, state = saved(tmp_path), archive.read(tmp_path / "storage.zip")
    for key, value in damage.items():
        state[key] = state[key] | value if isinstance(value, dict) else value
    archive.write(tmp_path / "storage.zip", state)
    with pytest.raises(FormatError):
        storage.loads(tmp_path)
    assert torch.equal(storage[:]["pixels"], rollout(1, 10)[0]["pixels"])


def test_a_file_names_its_class(tmp_path):
    saved(tmp_path)
    with pytest.raises(FormatError, match="holds a CompressedStorage"):
        TensorBuffer.load(tmp_path / "storage.zip")


@pytest.mark.parametrize("cls", [rl.LazyTensorStorage, rl.LazyMemmapStorage])
def test_a_checkpoint_of_torchrls_storage_is_named(cls, tmp_path):
    theirs, ours = cls(50), CompressedStorage(50)
    theirs.set(range(4), GOOD)
    theirs.dumps(tmp_path)
    with pytest.raises(ValueError, match="of one of TorchRL's own storages") as caught:
        ours.loads(tmp_path)
    assert not isinstance(caught.value, FormatError)
    with pytest.raises(ValueError, match="of one of TorchRL's own storages"):
        ours.load_state_dict(theirs.state_dict())


GOOD = rollout(1, 4)[0]


@pytest.mark.parametrize(
    ("index", "data", "error", "message"),
    [
        (range(4), GOOD.clone().set("pixels", GOOD["pixels"][:, :1]), ValueError, "'pixels' has"),
        (range(3), GOOD, ValueError, r"an index of shape \(3,\)"),
        (range(4), GOOD.clone().set("action", torch.full([4], 0.5)), ValueError, "cannot hold"),
        (range(4), GOOD.clone().set_non_tensor("task", b"stack"), TypeError, "cannot store 'task'"),
        (range(4), GOOD.clone().set("next", torch.ones(4)), ValueError, "does not fit the stored"),
        (range(3), GOOD.clone().set("new", torch.ones(4)), ValueError, "an index of shape"),
        (range(4), GOOD["pixels"], ValueError, "does not fit the stored"),
        (range(4), {"action": GOOD["action"].numpy()}, TypeError, "ndarray"),
        (range(48, 52), GOOD, IndexError, "out of bounds"),
    ],
)
def test_a_refused_write_changes_nothing(index, data, error, message):
    pair = Pair(50)
    pair.extend(rollout(1, 10, episode=4)[0].apply(lambda x: x.flip(0)))
    with pytest.raises(error, match=message):
        pair.ours.storage.set(index, data)
    pair.check()


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("is_new", [True, False])
def test_one_step_is_not_stored_in_place_of_several(ndim, is_new):
    pair = Pair(60, ndim, lambda: {"dim_extend": 0}, rl.ReplayBuffer)
    pair.extend(rollout(2, 6))
    for index, data in (1, rollout(1, 1)[0]), (range(2), rollout(2, 1)), (range(2), rollout(1, 6)):
        with pytest.raises(ValueError, match="an index of shape"):
            pair.ours.storage.set(index, data, set_cursor=is_new)
    pair.check()


def test_a_lazy_stack_of_unlike_agents_is_refused_by_name():
    def step(**second):
        agents = TensorDict(x=torch.ones(2)), TensorDict({"x": torch.ones(2)} | second)
        return TensorDict(agents=lazy_stack(agents), reward=torch.ones(()))

    buffer = rl.ReplayBuffer(storage=CompressedStorage(9))
    with pytest.raises(ValueError, match="'agents/lidar': only some"):
        buffer.extend(lazy_stack([step(lidar=torch.ones(3))] * 2))
    with pytest.raises(ValueError, match="'agents/x': it has the shapes"):
        buffer.add(step(x=torch.ones(3)))
    buffer.add(step())
    assert buffer[:]["agents", "x"].shape == (1, 2, 2)


def interrupted(call, line):
    """Raises KeyboardInterrupt at that line of torchxb's. Returns whether the call got so far."""
    lines = iter(range(line, -1, -1))

    def trace(frame, event, _):
        if event == "line" and next(lines, None) == 0:
            raise KeyboardInterrupt
        return trace if "/torchxb/torchrl/" in frame.f_code.co_filename else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@pytest.mark.parametrize("case", ["first", "filling", "a new key"])
def test_it_goes_on_after_ctrl_c_anywhere_in_a_write(case):
    steps = rollout(1, 6)[0].select("pixels", "action")
    before = 0 if case == "first" else 2
    more = steps.clone().set("value", torch.ones(6)) if case == "a new key" else steps
    for line in range(1, 10_000, 7):
        buffer = rl.ReplayBuffer(storage=CompressedStorage(9))
        if before:
            buffer.extend(steps[:before])
        if not interrupted(lambda: buffer.extend(more[before:4]), line):  # noqa: B023
            break
        assert len(buffer) in (before, 4)
        buffer.extend(more[len(buffer) :])
        assert torch.equal(buffer[:]["pixels"], steps["pixels"])
        assert buffer.sample(2).keys() == more.keys()
    assert line > 50


def test_unused_capacity_takes_no_memory():
    buffer = rl.ReplayBuffer(storage=CompressedStorage(100_000_000), **slices())
    with torch.profiler.profile(profile_memory=True) as profile:
        buffer.extend(GOOD.select("pixels", ("next", "done")))
        buffer[2:4] = buffer[[0, -3]]
        assert torch.equal(buffer.sample(4)["pixels"], GOOD["pixels"][[0, 1, 0, 1]])
    assert max(event.cpu_memory_usage for event in profile.events()) < 10**6
    assert buffer.storage.stats().held_bytes < 10**7


def test_a_state_dict_is_on_the_cpu_whatever_the_default_device():
    storage, other = CompressedStorage(9), CompressedStorage(9)
    with torch.device("meta"):
        storage.set(range(4), GOOD)
        other.load_state_dict(storage.state_dict())
    assert torch.equal(other[:]["pixels"], GOOD["pixels"])


def test_a_refused_first_write_fixes_nothing():
    storage = CompressedStorage(50, ndim=2, max_bytes=100)
    with pytest.raises(ValueError, match="needs 2 batch axes"):
        storage.set(range(4), GOOD)
    with pytest.raises(ValueError, match="no tensor"):
        storage.set(range(4), TensorDict(batch_size=[4, 2]))
    with pytest.raises(MemoryError):
        storage.set(range(4), rollout(4, 2))
    with pytest.raises(RuntimeError, match="non-initialized"):
        storage[0]
    assert (len(storage), storage.stats().items) == (0, 0)
    storage.max_bytes = None
    storage.set(range(2), rollout(2, 5))
    assert storage.shape == (2, 5)


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_size"):
        CompressedStorage(0)
    with pytest.raises(ValueError, match="ndim"):
        CompressedStorage(9, ndim=0)
    with pytest.raises(TypeError, match="compilable"):
        CompressedStorage(9, compilable=True)
    with pytest.raises(ValueError, match="codec names the field 'image'"):
        CompressedStorage(9, codec={"image": "lz4"}).set(range(4), GOOD)
    with pytest.raises(TypeError, match="takes no hooks"):
        CompressedStorage(9).register_save_hook(print)
    assert CompressedStorage(1e6).max_size == 1_000_000


def worker(storage, pipe):
    def attempt(call):
        try:
            pipe.send(call())
        except RuntimeError as error:
            pipe.send(str(error))

    attempt(lambda: storage[1]["pixels"].tolist())
    attempt(lambda: storage.set(range(4), GOOD))
    pipe.recv()
    attempt(lambda: storage[1]["pixels"].tolist())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_another_process_reads_a_current_copy_and_never_writes(method):
    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"there is no {method} here")
    context, earlier = multiprocessing.get_context(method), multiprocessing.get_start_method(True)
    multiprocessing.set_start_method(method, force=True)  # TorchRL's locks use the default.
    try:
        storage = CompressedStorage(9)
    finally:
        multiprocessing.set_start_method(earlier, force=True)
    storage.set(range(4), GOOD)
    ours, theirs = context.Pipe()
    process = context.Process(target=worker, args=(storage, theirs), daemon=True)
    process.start()
    theirs.close()
    assert ours.recv() == GOOD[1]["pixels"].tolist()
    assert "written only by the process that made it" in ours.recv()
    storage.set(range(4, 8), GOOD)
    ours.send(None)
    assert "has since been written to" in ours.recv()
    process.join()


@pytest.mark.slow
def test_without_torchrl_the_import_names_the_extra():
    code = "import sys; sys.modules['torchrl'] = None; import torchxb.torchrl"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'torchxb[torchrl]'" in result.stderr


@pytest.mark.parametrize("is_changed", [False, True])
def test_writing_a_batch_back_encodes_frames_only_if_they_changed(is_changed):
    steps = rollout(2, 50).reshape(-1)
    buffer = rl.TensorDictReplayBuffer(storage=CompressedStorage(100), batch_size=64)
    buffer.extend(steps.clone())
    before = encoded_bytes(buffer.storage)
    for _ in range(5):
        batch = buffer.sample()
        batch["action"] += 1
        batch["pixels"][0] += is_changed
        buffer[batch["index"]] = batch
    assert (encoded_bytes(buffer.storage) > before) == is_changed
    assert buffer[:]["action"].sum() > steps["action"].sum()
