"""Offline datasets arrive whole and exact, a chunk at a time, and can be normalised."""

import io
import math
import pickle
import sys
import tracemalloc
import warnings

import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from items import assert_same_items, pick
from torchxb import TensorBuffer
from torchxb._core import chunks as _chunks
from toys import image_space, noise, sprite_stacks


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 12_000)


def d4rl(count=20):
    stacks, rows = sprite_stacks(count + 1, (20, 20)), np.arange(count)
    return {
        "observations": stacks[:-1],
        "next_observations": stacks[1:],
        "actions": np.random.randn(count, 2).astype(np.float32),
        "rewards": rows.astype(np.float32),
        "terminals": rows == 6,
        "timeouts": rows == 13,
    }


def without(data, *names):
    return {name: value for name, value in data.items() if name not in names}


def flat(data):
    for name, value in data.items():
        if isinstance(value, dict):
            yield from ((f"{name}/{key}", member) for key, member in value.items())
        else:
            yield name, value


@pytest.fixture(params=["dict", "tensors", "npz", "compressed npz", "fortran npz", "hdf5"])
def as_source(request, tmp_path):
    def convert(data):
        path, form = tmp_path / "dataset", request.param
        if form == "dict":
            return data
        if form == "tensors":
            return torch.utils.data.default_convert(data)
        arrays = dict(flat(data)) | {"infos/note": np.array([b"unused"])}
        if form == "hdf5":
            with h5py.File(path, "w") as file:
                file.update(arrays)
            return path
        if form == "fortran npz":
            arrays = {name: np.asfortranarray(array) for name, array in arrays.items()}
        with path.open("wb") as file:
            (np.savez_compressed if form == "compressed npz" else np.savez)(file, **arrays)
        return str(path)

    return convert


def test_every_source_gives_the_same_transitions(as_source):
    data = d4rl()
    buffer = TensorBuffer.from_d4rl(as_source(data))
    assert (len(buffer), buffer.capacity) == (20, None)
    assert_same_items(buffer[:], data)


@pytest.mark.parametrize("is_nested", [False, True])
def test_successors_come_from_the_next_row_of_the_same_episode(as_source, is_nested):
    data = d4rl()
    if is_nested:
        for name in ("observations", "next_observations"):
            data[name] = {"camera": data[name], "pixel": data[name][:, 0, 0, 0]}
    buffer = TensorBuffer.from_d4rl(as_source(without(data, "next_observations")))
    rows = np.array([row for row in range(20) if row not in (13, 19)])
    expected = pick(data, rows)
    expected["next_observations"] = pick(data["observations"], rows + (rows != 6))
    expected["timeouts"] = np.isin(rows, [12, 18])
    assert_same_items(buffer[:], expected)


def test_terminal_rows_are_kept_even_last_or_at_a_time_limit():
    flags = {"terminals": [0, 1, 0, 0, 1], "timeouts": [0, 1, 1, 0, 0]}
    rows = {name: [0, 1, 2, 3, 4] for name in ("observations", "actions", "rewards")}
    items = TensorBuffer.from_d4rl(rows | flags)[:]
    assert items["observations"].tolist() == [0, 1, 3, 4]
    assert items["next_observations"].tolist() == [1, 1, 4, 4]
    assert items["timeouts"].tolist() == [False, True, False, False]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_flags_and_rewards_come_in_several_forms(dtype):
    data = d4rl()
    given = {name: data[name].astype(dtype)[:, None] for name in ("terminals", "timeouts")}
    given["rewards"] = data["rewards"][:, None]
    assert_same_items(TensorBuffer.from_d4rl(data | given)[:], data)
    assert not data["timeouts"][:13].any()
    unlimited = TensorBuffer.from_d4rl(without(data, "timeouts"), episode_length=math.inf)
    assert not unlimited[:]["timeouts"].any()


def episodes(*lengths, terminal=()):
    """Rows whose observations are (episode, step), with no `timeouts`."""
    rows = np.float32([(e, step) for e, length in enumerate(lengths) for step in range(length)])
    is_last = np.isin(np.arange(len(rows)), np.cumsum(lengths) - 1)
    return {
        "observations": rows,
        "next_observations": rows + np.float32([0, 1]),
        "actions": rows,
        "rewards": rows[:, 1],
        "terminals": is_last & np.isin(rows[:, 0], terminal),
    }


def assert_episodes_stay_apart(buffer):
    windows = buffer.sample_sequences(2000, 2)["actions"][:, :, 0]
    assert torch.equal(windows[:, 0], windows[:, 1])


@pytest.mark.parametrize("form", ["plain", "nested", "with NaN", "wider floats"])
def test_breaks_that_next_observations_show_are_marked(as_source, form, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 25 * 16)  # a break falls on a chunk's edge
    data = episodes(25, 25, 7, 25, 1, 25, terminal=[2])
    for name in ("observations", "next_observations"):
        if form == "nested":
            data[name] = {"still": np.zeros(108), "state": data[name]}
        elif form == "with NaN":
            data[name] = np.pad(data[name], ((0, 0), (0, 1)), constant_values=np.nan)
        elif form == "wider floats":
            data[name] = (data[name] / np.float64([7])).astype("f8" if "next" in name else "f4")
    buffer = TensorBuffer.from_d4rl(as_source(data))
    assert buffer[:]["timeouts"].nonzero().ravel().tolist() == [24, 49, 81, 82]
    assert torch.equal(buffer[:]["actions"], torch.from_numpy(data["actions"]))
    assert_episodes_stay_apart(buffer)


@pytest.mark.parametrize("successors", ["absent", "shifted", "of another shape"])
@pytest.mark.parametrize("terminal", [(), (3,)])
def test_a_dataset_that_does_not_show_its_time_limits_is_refused(successors, terminal):
    data = without(episodes(*[25] * 8, terminal=terminal), "next_observations")
    if successors != "absent":
        following = np.roll(data["observations"], -1, axis=0)
        data["next_observations"] = following if successors == "shifted" else following[:, :1]
    with pytest.raises(ValueError, match=r"`timeouts`.*episode_length="):
        TensorBuffer.from_d4rl(data)
    assert_episodes_stay_apart(TensorBuffer.from_d4rl(data, episode_length=25))


def test_the_time_limit_counts_from_each_episode_s_start():
    data = without(episodes(5, 2, 5, 5, 5, terminal=[1, 3]), "next_observations")
    with pytest.raises(ValueError, match="episode_length="):
        TensorBuffer.from_d4rl(data)
    items = TensorBuffer.from_d4rl(data, episode_length=5)[:]
    assert items["observations"][:, 0].long().bincount().tolist() == [4, 2, 4, 5, 4]
    assert torch.equal(items["observations"][:, 0], items["next_observations"][:, 0])
    assert items["timeouts"].nonzero().ravel().tolist() == [3, 9, 18]

    one_short = TensorBuffer.from_d4rl(episodes(4, 4, 4), episode_length=5)
    assert one_short[:]["timeouts"].nonzero().ravel().tolist() == [3, 7]
    with pytest.raises(ValueError, match="episode_length is at least 1"):
        TensorBuffer.from_d4rl(data, episode_length=0)


def lengths(buffer):
    return [len(ids) for ids in buffer.episodes()]


def assert_true_transitions(items):
    """Each of `episodes`' observations leads to the next step of the same episode."""
    assert torch.equal(items["next_observations"], items["observations"] + torch.tensor([0, 1]))


@pytest.mark.parametrize(
    "names",
    [
        {"terminals": "terminations", "timeouts": "truncations"},
        {"terminals": "termination", "timeouts": "truncation"},
        {"terminals": "dones", "observations": "obs", "next_observations": "next_obs"},
        {"terminals": "terminated", "timeouts": "truncated", "actions": "action"},
    ],
)
def test_synonyms_are_read_under_d4rl_s_names(names):
    data = d4rl()
    renamed = {names.get(name, name): array for name, array in data.items()}
    assert_same_items(TensorBuffer.from_d4rl(renamed)[:], data)


@pytest.mark.parametrize(
    ("name", "beside"), [("dones", "terminals"), ("dones", "timeouts"), ("is_last", "terminals")]
)
def test_flags_that_mark_every_end_are_split_into_terminals_and_time_limits(name, beside):
    data = d4rl()
    source = without(data, "terminals", "timeouts") | {beside: data[beside]}
    source[name] = data["terminals"] | data["timeouts"]
    assert_same_items(TensorBuffer.from_d4rl(source)[:], data)


def test_d3rlpy_s_time_limits_are_no_transitions(as_source):
    data = without(episodes(5, 3, 5, 5, terminal=[1]), "next_observations")
    data["episode_terminals"] = np.float32(np.isin(np.arange(18), [4, 7, 12, 17]))
    data["terminals"][6] = True  # Its CartPole files set the flag on an episode's last two rows.
    buffer = TensorBuffer.from_d4rl(as_source(data))
    items = buffer[:]
    assert (list(items), lengths(buffer)) == (list(d4rl()), [4, 3, 4, 4])
    assert items["timeouts"].nonzero().ravel().tolist() == [3, 10, 14]
    assert torch.equal(items["next_observations"][6], items["observations"][6])
    assert_true_transitions(pick(items, np.arange(15) != 6))


def test_antmaze_s_runs_of_terminals_keep_their_successors(as_source):
    data = without(episodes(8, 8), "next_observations")
    data["terminals"] = np.isin(np.arange(16), [3, 4, 5, 6, 13, 14, 15])
    data["timeouts"] = np.isin(np.arange(16), [7, 15])
    buffer = TensorBuffer.from_d4rl(as_source(data))
    assert_true_transitions(buffer[:-1])
    assert buffer[-1]["next_observations"].tolist() == [1, 7]
    assert lengths(buffer) == [4, 1, 1, 1, 6, 1, 1]
    assert [len(ids) for ids in buffer.episodes("timeouts")] == [7, 8]


def test_ogbench_s_compact_form_gives_only_valid_rows(as_source):
    data = without(episodes(5, 4, 5, terminal=[0, 1, 2]), "next_observations", "rewards")
    data["valids"] = np.float32(~data["terminals"])
    data["terminals"] = data["terminals"] | np.roll(data["terminals"], -1)
    buffer = TensorBuffer.from_d4rl(as_source(data))
    assert_true_transitions(buffer[:])
    assert lengths(buffer) == [4, 3, 4]
    unmarked = TensorBuffer.from_d4rl(data | {"terminals": np.zeros(14)})
    assert_true_transitions(unmarked[:])
    assert lengths(unmarked) == [4, 3, 4]


def test_an_ogbench_download_ends_at_its_terminals(as_source):
    data = without(episodes(5, 4, terminal=[0, 1]), "next_observations", "rewards")
    buffer = TensorBuffer.from_d4rl(as_source(data))
    assert lengths(buffer) == [5, 4]
    assert "rewards" not in buffer[0]


def test_each_other_array_with_a_row_for_each_step_is_a_field(as_source):
    data, rows = without(d4rl(), "next_observations"), np.arange(20)
    others = {"masks": np.float32(rows != 6), "oracle": {"place": np.random.rand(20, 2)}}
    infos = {"infos": {"goal": np.random.rand(20, 2)}}
    unrelated = {"metadata": {"weights": np.ones((20, 3))}, "bounds": np.ones(2)}
    source, kept = as_source(data | others | infos | unrelated), (rows != 13) & (rows != 19)
    assert_same_items(without(TensorBuffer.from_d4rl(source)[:], *d4rl()), pick(others, kept))
    goals = TensorBuffer.from_d4rl(source, infos=True)[:]["infos"]
    assert_same_items(goals, pick(infos["infos"], kept))


@pytest.mark.parametrize("form", ["list", "npz", "hdf5"])
def test_text_with_a_row_for_each_step_is_a_field(form, tmp_path):
    tasks = ["öffne die Tür"] * 7 + ["lift"] * 13
    source = d4rl() | {"task": tasks, "version": "1.1"}
    if form == "npz":
        np.savez(tmp_path / "data.npz", **source)
    elif form == "hdf5":
        with h5py.File(tmp_path / "data.hdf5", "w") as file:
            file.update(source)
    buffer = TensorBuffer.from_d4rl(source if form == "list" else tmp_path / f"data.{form}")
    assert buffer[:]["task"] == tasks


def test_pickled_objects_in_a_file_are_refused_only_if_they_are_wanted(tmp_path):
    np.savez(tmp_path / "data.npz", **d4rl(), infos=np.full(20, {}))
    assert len(TensorBuffer.from_d4rl(tmp_path / "data.npz")) == 20
    with pytest.raises(TypeError, match="'infos' holds pickled objects"):
        TensorBuffer.from_d4rl(tmp_path / "data.npz", infos=True)


def test_an_imported_dataset_loses_nothing_when_it_is_extended(tmp_path):
    data = d4rl()
    TensorBuffer.from_d4rl(data).save(tmp_path / "saved")
    for _ in range(2):
        buffer = TensorBuffer.load(tmp_path / "saved")
        buffer.extend(data)
        buffer.save(tmp_path / "saved")
    assert_same_items(buffer[:], pick(data, np.arange(60) % 20))
    assert lengths(buffer) == [7, 7, 6] * 3


def test_a_dataset_stays_in_order_in_a_buffer_of_several_streams():
    assert lengths(TensorBuffer.from_d4rl(d4rl(), streams=4)) == [7, 7, 6]


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    np.savez(tmp_path / "data.npz", **d4rl())
    assert len(TensorBuffer.from_d4rl("~/data.npz")) == 20


def test_capacity_and_options_are_passed_on():
    buffer = TensorBuffer.from_d4rl(d4rl(), capacity=5, codec="zstd")
    assert buffer[:]["rewards"].tolist() == [15, 16, 17, 18, 19]
    assert buffer.stats().fields["observations"].codec == "zstd"


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (lambda data: without(data, "actions"), ValueError, r"lacks \['actions'\]"),
        (lambda data: data | {"actions": data["actions"][1:]}, ValueError, "'actions' has shape"),
        (lambda data: data | {"rewards": data["actions"]}, ValueError, r"'rewards' must have"),
        (lambda data: data | {"terminals": data["rewards"]}, ValueError, "0 or 1, and has 2.0"),
        (lambda data: data | {"actions": np.full(20, None)}, TypeError, "'actions' must hold"),
        (lambda data: pick(data, slice(0)), ValueError, "no whole transition"),
        (lambda data: list(data), TypeError, "pass a dict"),
    ],
)
def test_a_bad_dataset_is_refused_with_the_cause(change, error, cause):
    with pytest.raises(error, match=cause):
        TensorBuffer.from_d4rl(change(d4rl()))


def test_a_bad_file_is_refused_with_the_cause(tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    np.savez(path, **d4rl() | {"actions": np.full(20, {})})
    with pytest.raises(TypeError, match="'actions' must hold numbers"):
        TensorBuffer.from_d4rl(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match="cut short"):
        TensorBuffer.from_d4rl(path)
    path.write_bytes(pickle.dumps(d4rl()))
    with pytest.raises(ValueError, match=r"neither an \.npz nor an HDF5"):
        TensorBuffer.from_d4rl(path)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"torchxb\[hdf5\]"):
        TensorBuffer.from_d4rl(path)


@pytest.mark.parametrize("as_source", ["compressed npz", "hdf5"], indirect=True)
def test_a_file_is_never_in_memory_whole(as_source, monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_BYTES", 500_000)
    stacks = sprite_stacks(600)
    source = as_source(without(d4rl(600), "next_observations") | {"observations": stacks})
    tracemalloc.start()
    try:
        buffer = TensorBuffer.from_d4rl(source)
        assert tracemalloc.get_traced_memory()[1] < stacks.nbytes / 3
    finally:
        tracemalloc.stop()
    assert buffer.stats().ratio > 100


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (True, 60), (False, 0)])
def test_progress_shows_only_for_long_work_on_a_terminal(is_terminal, quiet, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_chunks, "_QUIET_SECONDS", quiet)
    TensorBuffer.from_d4rl(d4rl())
    assert ("Reading: 100%" in screen.getvalue()) == (is_terminal and not quiet)


@pytest.fixture
def write_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(space, *episodes, **options):
        if not minari.__version__.startswith("0.5."):
            options["jpeg_encoding"] = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Minari would like an author and an environment.
            return minari.create_dataset_from_buffers(
                "toys/sprites-v0",
                [EpisodeBuffer(**episode) for episode in episodes],
                observation_space=space,
                action_space=spaces.Discrete(9),
                **options,
            )

    return write


def episode(observations, rewards, is_terminal):
    count = len(rewards)
    return {
        "observations": observations,
        "actions": list(range(count)),
        "rewards": rewards,
        "terminations": [False] * (count - 1) + [is_terminal],
        "truncations": [False] * count,
    }


def test_a_minari_dataset_comes_by_object_or_by_id(write_minari):
    stacks = sprite_stacks(7, (20, 20))
    episodes = episode(stacks[:3], [0, 0], True), episode(stacks[3:], [0.5, 1, 2], False)
    dataset = write_minari(image_space(4, 20, 20), *episodes)
    expected = {
        "observations": stacks[[0, 1, 3, 4, 5]],
        "next_observations": stacks[[1, 2, 4, 5, 6]],
        "actions": np.array([0, 1, 0, 1, 2]),
        "rewards": np.array([0, 0, 0.5, 1, 2]),
        "terminals": np.arange(5) == 1,
        "timeouts": np.arange(5) == 4,
    }
    for source in (dataset, "toys/sprites-v0"):
        assert_same_items(TensorBuffer.from_minari(source)[:], expected)
    longer = dataset.filter_episodes(lambda each: len(each) > 2)
    assert_same_items(TensorBuffer.from_minari(longer)[:], pick(expected, slice(2, None)))
    with pytest.raises(FileNotFoundError, match="not found locally"):
        TensorBuffer.from_minari("toys/absent-v0")


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_steps_that_minari_s_reader_drops_are_counted(write_minari, data_format):
    pytest.importorskip("pyarrow")
    steps = 40_000 if data_format == "arrow" else 140_000
    short, long = (episode(np.zeros((n + 1, 1), np.float32), [0.0] * n, True) for n in (3, steps))
    dataset = write_minari(spaces.Box(0, 1, (1,)), short, long, data_format=data_format)
    missing = steps + 3 - sum(map(len, dataset.iterate_episodes()))
    if not missing:  # a Minari whose reader has been mended
        assert len(TensorBuffer.from_minari(dataset)) == steps + 3
        return
    with pytest.raises(ValueError, match=f"{missing:,} are missing, first in episode 1"):
        TensorBuffer.from_minari(dataset)


def test_an_episode_that_minari_leaves_out_is_noticed(write_minari, monkeypatch):
    each = episode(np.zeros((4, 1), np.float32), [0.0] * 3, True)
    dataset = write_minari(spaces.Box(0, 1, (1,)), each, each)
    first = next(dataset.iterate_episodes())
    monkeypatch.setattr(dataset, "iterate_episodes", lambda: iter([first]))
    with pytest.raises(ValueError, match="3 are missing"):
        TensorBuffer.from_minari(dataset)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_episode_without_its_last_observation_is_named(write_minari, data_format, is_nested):
    if data_format == "arrow":
        pytest.importorskip("pyarrow")
    space, rows = spaces.Box(0, 1, (1,)), [np.zeros((n, 1), np.float32) for n in (4, 4, 3)]
    if is_nested:
        space, rows = spaces.Dict(x=space), [{"x": each} for each in rows]
    given = [episode(each, [0.0] * 3, True) for each in rows]
    with pytest.raises(ValueError, match=r"episode 2\b.*observation"):
        TensorBuffer.from_minari(write_minari(space, *given, data_format=data_format))


def test_minaris_tuples_nest_and_its_text_is_kept(write_minari):
    pair = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (1,))])
    observations = {"pair": ([1, 2], np.float32([[3], [4]])), "mission": ["go", "on"]}
    space = spaces.Dict(pair=pair, mission=spaces.Text(4))
    item = TensorBuffer.from_minari(write_minari(space, episode(observations, [1.0], True)))[0]
    assert_same_items(item["next_observations"]["pair"], {"0": 2, "1": np.float32([4])})
    assert (item["observations"]["mission"], item["next_observations"]["mission"]) == ("go", "on")


@pytest.mark.parametrize("rows", [3, 4])
def test_minaris_infos_are_fields_on_request(write_minari, rows):
    each = episode(np.zeros((4, 1), np.float32), [0.0] * 3, True)
    dataset = write_minari(spaces.Box(0, 1, (1,)), each | {"infos": {"depth": np.arange(rows)}})
    assert "infos" not in TensorBuffer.from_minari(dataset)[0]
    buffer = TensorBuffer.from_minari(dataset, infos=True)
    assert buffer[:]["infos"]["depth"].tolist() == [0, 1, 2]
    assert ("next_infos" in buffer[0]) == (rows == 4)
    assert rows == 3 or buffer[:]["next_infos"]["depth"].tolist() == [1, 2, 3]
    assert lengths(buffer) == [3]


@pytest.mark.parametrize(
    "values",
    [
        torch.from_numpy(noise(50, 20, 20)),
        torch.from_numpy(noise(5000) > 99),
        torch.from_numpy(1e9 + noise(5000, 3) / 100),  # a sum of squares would cancel
        torch.from_numpy(noise(50, 200)).bfloat16(),
    ],
    ids=lambda values: str(values.dtype),
)
def test_mean_and_std_are_of_the_live_items(values):
    for capacity in (len(values) - 9, len(values) + 9):
        buffer = TensorBuffer(capacity)
        buffer.extend({"x": values})
        live = values[-capacity:].double()
        dtype = values.dtype if values.dtype == torch.float64 else torch.float32
        expected = live.mean(0).to(dtype), live.std(0, correction=0).to(dtype)
        torch.testing.assert_close(buffer.mean_std("x"), expected, rtol=1e-6, atol=0)


def test_normalising_applies_to_both_twins_and_leaves_the_data_alone(tmp_path):
    data = d4rl()
    buffer = TensorBuffer.from_d4rl(data)
    mean, std = buffer.mean_std("observations")
    buffer.normalize("observations", mean, std + 1e-3)
    buffer.normalize("rewards", 10)
    expected = data | {"rewards": data["rewards"] - 10}
    for name in ("observations", "next_observations"):
        expected[name] = (torch.from_numpy(data[name]) - mean) / (std + 1e-3)
    buffer.save(tmp_path / "saved")
    for each in (buffer, TensorBuffer.load(tmp_path / "saved"), buffer.converted(codec="lz4")):
        assert_same_items(each[:], expected)
        assert torch.equal(each.mean_std("observations")[0], mean)
        batch = each.sample_sequences(2, 3, "terminals")
        assert_same_items(batch, pick(expected, (batch["rewards"].long() + 10).numpy()))
    buffer.normalize("next_observations", None)
    buffer.normalize("rewards", None)
    assert_same_items(buffer[:], data)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("action", 0), "no field 'action'"),
        (("actions", [0, 0, 0]), r"mean has shape \(3,\)"),
        (("actions", np.nan), "not finite"),
        (("actions", 0, [1, 0]), "above zero"),
    ],
)
def test_a_bad_scale_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        TensorBuffer.from_d4rl(d4rl()).normalize(*arguments)
