"""Memory, files and budgets follow the items that are stored now, not those that once were."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from oracle import assert_same_bits
from stored import written
from torchxb import TensorBuffer
from torchxb._core.field import Field
from torchxb._core.options import Options
from torchxb._table.schema import Schema
from torchxb.sb3 import ReplayBuffer
from toys import image_space, noise, sprite_stacks
from twins import ACTIONS, replay_step

MB = 1_000_000


def still_scene(streams, side, sprite):
    """Gives each step's frames: a background for each stream, with a corner of noise."""
    backgrounds = (
        noise(streams, 1, side, side) if side < 100 else np.full((streams, 1, side, side), 9)
    )

    def frames(step):
        result = backgrounds.astype(np.uint8)
        result[..., :sprite, :sprite] = noise(streams, 1, sprite, sprite, seed=step + 1)
        return result

    return frames


def ring(frames, rows, steps, **options):
    streams, *shape = frames(0).shape
    buffer = ReplayBuffer(rows * streams, image_space(*shape), ACTIONS, "cpu", streams, **options)
    for step in steps:
        buffer.add(*replay_step(frames(step), frames(step + 1)))
    return buffer


SCENES = {"many streams": ((1024, 48, 14), 8), "large frames": ((1, 1400, 200), 20)}


@pytest.mark.parametrize(("scene", "rows"), SCENES.values(), ids=SCENES)
def test_memory_and_files_follow_the_live_items(scene, rows, tmp_path):
    frames, end = still_scene(*scene), 12 * rows
    fresh = ring(frames, rows, range(end - rows, end)).stats()
    buffer, most = ring(frames, rows, []), 0
    for step in range(end):
        buffer.add(*replay_step(frames(step), frames(step + 1)))
        most = max(most, buffer.stats().held_bytes)
    buffer.save(tmp_path / "saved")
    assert max(most, (tmp_path / "saved").stat().st_size) < 1.6 * fresh.held_bytes + 2 * MB
    assert fresh.projected_bytes < most < fresh.projected_bytes + 2 * MB
    expected = np.stack([frames(step) for step in range(end - rows, end)])
    for same in buffer, ReplayBuffer.load(tmp_path / "saved"):
        assert_same_bits(np.asarray(same.observations), expected)


@pytest.mark.parametrize(
    ("scene", "rows", "codec"),
    [((128, 64, 30), 100, "rle"), ((2, 520, 8), 16, "none"), ((4, 64, 64), 400, "auto")],
    ids=["old keys", "large pages", "nothing shared"],
)
def test_the_projection_foresees_the_peak_of_later_laps(scene, rows, codec):
    frames, history = still_scene(*scene), []
    buffer = ring(frames, rows, [], codec=codec)
    for step in range(4 * rows):
        buffer.add(*replay_step(frames(step), frames(step + 1)))
        history.append(buffer.stats())
    peak = max(stats.held_bytes for stats in history)
    projections = [stats.projected_bytes for stats in history[rows - 1 :]]
    assert peak - 2 * MB < min(projections) <= max(projections) < 1.1 * peak


@pytest.mark.parametrize("scene", [(64, 48, 14), (1, 600, 60)], ids=SCENES)
def test_a_budget_with_room_for_the_content_never_wedges(scene):
    frames = still_scene(*scene)
    budget = round(1.5 * ring(frames, 8, range(8)).stats().held_bytes)
    buffer = ring(frames, 8, range(120), max_bytes=budget)
    assert buffer.stats().held_bytes <= budget
    assert_same_bits(buffer.next_observations[-1], frames(120))


def restarted(buffer, how, too_much):
    """The buffer, once its encoder has forgotten every stream."""
    if how == "pickled":
        return pickle.loads(pickle.dumps(buffer))
    with pytest.raises(MemoryError):
        buffer.extend(too_much)
    return buffer


@pytest.mark.parametrize("how", ["pickled", "refused"])
@pytest.mark.parametrize("codec", ["rle", "pixel"])
@pytest.mark.parametrize("stack", [1, 3])
@pytest.mark.parametrize("chunk", [1, 12])
def test_a_budget_does_not_wedge_once_streams_start_afresh(how, codec, stack, chunk):
    frames, states = still_scene(12, 48, 4), []

    def step(at):
        return np.concatenate([frames(at + f) >> 3 for f in range(stack)], axis=1)

    for backend in "native", "numpy":
        buffer = TensorBuffer(4 * 12, streams=12, codec=codec, backend=backend)
        buffer.extend(np.concatenate([step(at) for at in range(8)]))
        buffer.max_bytes = budget = round(1.3 * buffer.stats().held_bytes)
        buffer = restarted(buffer, how, noise(24, stack, 48, 48))
        items = np.concatenate([step(at) for at in range(8, 14)])
        for at in range(0, len(items), chunk):
            buffer.extend(items[at : at + chunk])
            assert buffer.stats().held_bytes <= budget
        assert_same_bits(pickle.loads(pickle.dumps(buffer))[:].numpy(), items[-48:])
        states.append(written(buffer._ring.table.columns[0]._field))
    assert_same_bits(*states)


def test_a_loaded_sb3_ring_goes_on_within_its_budget(tmp_path):
    frames = still_scene(64, 48, 4)
    budget = round(1.5 * ring(frames, 8, range(8)).stats().held_bytes)
    ring(frames, 8, range(12), max_bytes=budget).save(tmp_path / "saved")
    buffer = ReplayBuffer.load(tmp_path / "saved")
    for step in range(12, 24):
        buffer.add(*replay_step(frames(step), frames(step + 1)))
    assert buffer.stats().held_bytes <= budget
    assert_same_bits(np.asarray(buffer.observations), np.stack([*map(frames, range(16, 24))]))


def test_memory_follows_rewrites_that_make_items_smaller():
    buffer = TensorBuffer(2000)
    buffer.extend(noise(2000, 84, 84))
    for at in range(2000):
        if at % 20:
            buffer[at] = np.zeros((84, 84), np.uint8)
    assert buffer.stats().held_bytes < 2 * buffer.converted().stats().held_bytes + 4 * MB


def test_an_extend_may_replace_all_that_fills_the_budget(backend):
    buffer = TensorBuffer(50, max_bytes=60_000, backend=backend)
    for seed in range(4):
        buffer.extend(items := noise(50, 1000, seed=seed))
    assert_same_bits(buffer[:].numpy(), items)


def test_mostly_dead_pages_are_cleaned_as_after_loading_an_old_file():
    frames = still_scene(512, 48, 16)
    with mock.patch.object(Field, "clean"):
        buffer = ring(frames, 2, range(25))
    before = buffer.stats().held_bytes
    buffer._store.clean([buffer.observations, buffer.next_observations])
    assert buffer.stats().held_bytes < 0.6 * before
    buffer.add(*replay_step(frames(25), frames(26)))
    assert_same_bits(np.asarray(buffer.observations), np.stack([frames(24), frames(25)]))


@pytest.mark.parametrize("codec", ["auto", "none", "lz4"])
def test_both_back_ends_compact_to_the_same_bytes_and_go_on_sharing(codec):
    stacks, states = sprite_stacks(61, (32, 32)), []
    for backend in "native", "numpy":
        buffer = ReplayBuffer(10, image_space(4, 32, 32), ACTIONS, codec=codec, backend=backend)
        field = buffer.observations._field
        columns = [buffer.observations._refs, buffer.next_observations._refs]
        for step in range(60):
            buffer.add(*replay_step(stacks[step][None], stacks[step + 1][None]))
            if step % 14 == 13:
                field.free_bytes([column.reshape(-1) for column in columns], field.held_bytes)
        assert_same_bits(buffer.observations[:, 0], stacks[50:60])
        assert columns[0][1:].tolist() == columns[1][:-1].tolist()
        assert len(field.pages.table.pages) == 1
        states.append(written(field))
    assert_same_bits(*states)


@pytest.mark.parametrize("ahead", [1, 2, 3, 40])
@pytest.mark.parametrize("stack", [1, 3, 4, 6])
@pytest.mark.parametrize("chunk", [1, 300])
def test_a_next_field_never_costs_more_than_an_unrelated_one(ahead, stack, chunk):
    film = sprite_stacks(300 + ahead + stack, (3, 32 * 32), 1)[:, 0].reshape(-1, 3, 32, 32)
    obs = np.concatenate([film[at : at + 300 + ahead] for at in range(stack)], axis=1)
    held = {}
    for name in "next_obs", "other":
        buffer = TensorBuffer(300)
        for at in range(0, 300, chunk):
            buffer.extend({"obs": obs[at : at + chunk], name: obs[ahead + at :][:chunk]})
        assert_same_bits(buffer[:][name].numpy(), obs[ahead:])
        held[name] = buffer.stats().held_bytes
    assert held["next_obs"] <= (0.6 if ahead == 1 else 1.05) * held["other"]


def test_stats_say_when_auto_stores_frames_raw():
    buffer = TensorBuffer(20)
    buffer.extend({"x": noise(20, 40, 40)})
    assert buffer.stats().fields["x"].codec == "none"


OVERSIZED = {
    "array": np.broadcast_to(np.uint8(0), (1 << 28) + 8),
    "big-endian": np.broadcast_to(np.zeros((), ">f8"), (1 << 25) + 1),
    "bfloat16": torch.zeros((), dtype=torch.bfloat16).expand((1 << 27) + 4),
    "lists": [[0.0] * 8283] * 4051,
    "list of arrays": [np.zeros(8283)] * 4051,
    "list of tensors": [torch.zeros(8283, dtype=torch.int64)] * 4051,
}


@pytest.mark.parametrize("item", OVERSIZED.values(), ids=OVERSIZED)
def test_an_item_over_the_size_limit_is_refused_before_it_is_converted(item):
    message = "'x' takes 268,435,464 bytes, and the most is 268,435,456"
    with mock.patch("torchxb._table.leaf.as_array", side_effect=AssertionError):
        with pytest.raises(ValueError, match=message):
            TensorBuffer(1).add({"n": [1], "x": item})
        with pytest.raises(ValueError, match=message):
            TensorBuffer(1).extend({"x": [item] * 3})


def test_a_plain_field_and_its_partner_have_no_size_limit():
    item = OVERSIZED["array"]
    schema = Schema.infer({"x": item, "next_x": item}, False, Options({"x": "plain"}))
    assert schema.groups == [[0, 1]]
