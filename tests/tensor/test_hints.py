"""Slips with streams get one warning, and sound use gets none, which pytest would raise."""

import pickle

import numpy as np
import pytest

from items import assert_same_items, pick, steps
from torchxb import TensorBuffer
from toys import noise

FORMS = {
    "pairs": lambda data: {"obs": data["obs"][:, 0], "next_obs": data["next_obs"][:, 0]},
    "stacks": lambda data: {"obs": data["obs"]},
    "stacks last": lambda data: {"obs": data["obs"].permute(0, 2, 3, 1).float()},
}


def fill(buffer, data, at_a_time, **more):
    for at in range(0, len(data["obs"]), at_a_time):
        if at_a_time == 1:
            buffer.add(pick(data, at), **more)
        else:
            buffer.extend(pick(data, slice(at, at + at_a_time)), **more)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("true", "given", "at_a_time"), [(4, 1, 4), (1, 3, 1), (8, 4, 600), (50, 1, 50)]
)
def test_a_wrong_number_of_streams_gets_one_warning(form, true, given, at_a_time):
    data, buffer = FORMS[form](steps(600, true)), TensorBuffer(500, streams=given)
    with pytest.warns(RuntimeWarning, match=f"has streams={given}.*with streams={true},") as given_:
        fill(buffer, data, at_a_time)
    assert [warning.filename for warning in given_] == [__file__]
    assert_same_items(buffer[:], pick(data, slice(100, None)))
    fill(pickle.loads(pickle.dumps(buffer)), data, 600)
    buffer.converted()


@pytest.mark.parametrize("form", FORMS)
def test_sound_streams_get_no_warning(form):
    data = FORMS[form](steps(600, 5))
    twins = pick(FORMS[form](steps(150)), np.arange(600) // 4)  # four identical environments
    unrelated = {name: noise(*value.shape, seed=len(name)) for name, value in data.items()}
    for items, streams in (data, 5), (twins, 4), (unrelated, 2), (pick(data, [0] * 600), 3):
        buffer = TensorBuffer(600, streams=streams)
        fill(buffer, items, 10)
        assert len(buffer) == 600
    fill(TensorBuffer(600, streams=5), FORMS[form](steps(600)), 10, stream=2)


@pytest.mark.parametrize("frames", [slice(None), 0], ids=["stacks", "single frames"])
def test_partners_that_lie_several_steps_ahead_get_no_warning(frames):
    observations, buffer = steps(603, shape=(40, 40))["obs"][:, frames], TensorBuffer(600)
    fill(buffer, {"obs": observations[:-3], "next_obs": observations[3:]}, 10)
    assert len(buffer) == 600


def flags(count):
    return {"done": np.zeros(count, bool)}


@pytest.mark.parametrize(
    "sizes", [(4, 3, 4), (40, 39, 40), (4, 1, 4, 3, 4), (39, 38, 37), (3, 3, 3)]
)
def test_sequences_from_ragged_turns_get_one_warning(sizes):
    buffer = TensorBuffer(200, streams=4)
    for size in sizes:
        buffer.extend(flags(size))
    buffer.sample(1)
    for copy in pickle.loads(pickle.dumps(buffer)), buffer.converted(), buffer:
        with pytest.warns(RuntimeWarning, match="may mix environments.*stream="):
            copy.sample_sequences(1, 2)
        copy.extend(flags(6))
        copy.extend(flags(4))
        copy.sample_sequences(1, 2)


@pytest.mark.parametrize("sizes", [(4, 8, 4), (2, 2, 1, 3, 4), (1,) * 9, (8, 7), (3, 4, 1, 40)])
def test_whole_turns_get_no_warning_nor_do_ragged_ones_that_are_gone(sizes):
    buffer = TensorBuffer(40, streams=4)
    for size in sizes:
        buffer.extend(flags(size))
    assert buffer.sample_sequences(3, 2)["done"].shape == (3, 2)


def after_an_episode(length, one_by_one):
    buffer = TensorBuffer(200, streams=4)
    if one_by_one:
        for _ in range(length):
            buffer.add({"done": False}, stream=2)
    else:
        buffer.extend(flags(length), stream=2)
    return buffer


@pytest.mark.parametrize("length", [4, 6, 7])
def test_ragged_turns_after_a_named_episode_get_a_warning(length):
    buffer = after_an_episode(length, False)
    for size in 4, 3, 4, 3, 4:
        buffer.extend(flags(size))
    with pytest.warns(RuntimeWarning, match="may mix environments"):
        buffer.sample_sequences(1, 2)


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("length", [4, 5, 6, 7])
def test_whole_turns_after_a_named_episode_get_no_warning(length, one_by_one):
    buffer, cleared = (after_an_episode(length, one_by_one) for _ in range(2))
    buffer.extend(flags(2))
    cleared.extend(flags(1))
    cleared.clear()
    cleared.extend(flags(2))
    for each in pickle.loads(pickle.dumps(buffer)), buffer.converted(5), buffer, cleared:
        for size in 2, 4, 8, 4:
            each.extend(flags(size))
            each.get_around(each.ids, {"done": 1})


@pytest.mark.parametrize(("streams", "chunk"), [(6, 256), (3, 100), (7, 10)])
def test_a_dataset_cut_into_even_chunks_gets_no_warning(streams, chunk):
    buffer, done = TensorBuffer(2000, streams=streams), flags(150 * streams)["done"]
    for start in range(0, len(done), chunk):
        buffer.extend({"done": done[start : start + chunk]})
    assert buffer.sample_sequences(3, 2)["done"].shape == (3, 2)
