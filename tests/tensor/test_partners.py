"""`next_x`, `next/x`, `x_next` and `new_x` are all the partner of `x`, in every respect."""

import pickle

import pytest
import torch

from items import assert_same_items, steps
from torchxb import FormatError, TensorBuffer
from torchxb._core.options import Options
from torchxb._table.schema import Schema

SPELLINGS = ["next_obs", "next/obs", "obs_next", "new_obs"]
spellings = pytest.mark.parametrize("name", SPELLINGS)


def under(name, value):
    return {"next": {"obs": value}} if name == "next/obs" else {name: value}


def spelled(name, **options):
    data, buffer = steps(50, shape=(40, 40)), TensorBuffer(50, **options)
    batch = {"obs": {"pixels": data["obs"]}} | under(name, {"pixels": data["next_obs"]})
    buffer.extend(batch)
    assert_same_items(buffer[:], batch)
    return buffer


def shares_frames(buffer):
    return len(buffer.__getstate__()["fields"]) == 1


@spellings
def test_a_partner_shares_frames(name, tmp_path):
    buffer = spelled(name)
    assert buffer.stats().held_bytes == spelled("next_obs").stats().held_bytes
    buffer.save(tmp_path / "saved")
    assert shares_frames(TensorBuffer.load(tmp_path / "saved"))


@pytest.mark.parametrize("name", ["obs", *SPELLINGS])
def test_partners_are_normalised_together(name):
    buffer = TensorBuffer(1)
    buffer.add({"obs": 12, "next_obs": 12, "obs_next": 12, "new_obs": 12, "next": {"obs": 12}})
    buffer.normalize(name, 10, 2)
    item = buffer[0]
    assert [item.pop("next")["obs"], *item.values()] == [1] * 5


def test_an_earlier_file_gets_the_scale_that_a_partner_lacked():
    buffer = TensorBuffer(1)
    buffer.add({"obs": 12.0, "obs_next": 14.0})
    buffer.normalize("obs", 10, 2)
    state = buffer.__getstate__()
    del state["scales"]["obs_next"]
    buffer.__setstate__(state)
    assert buffer[0] == {"obs": 1, "obs_next": 2}


@spellings
def test_a_partner_takes_the_fields_codec_unless_it_has_its_own(name):
    shared = spelled(name, codec={"obs/pixels": "zstd"})
    assert shares_frames(shared)
    assert [field.codec for field in shared.stats().fields.values()] == ["zstd", "zstd"]
    apart = pickle.loads(pickle.dumps(spelled(name, codec={f"{name}/pixels": "zstd"})))
    assert [field.codec == "zstd" for field in apart.stats().fields.values()] == [False, True]
    assert shares_frames(spelled(name, codec="zstd"))


@spellings
def test_a_nested_dict_and_its_partner_are_one_pair(name):
    obs = {"a": 0.0, "b": 0.0, "unlike": 0.0}
    item = {"obs": obs, "x": 0, "next_x": 0} | under(name, obs | {"unlike": torch.zeros(2)})
    schema = Schema.infer(item, False, Options())
    assert [[(schema.names[a], schema.names[b]) for a, b in pair] for pair in schema.pairs] == [
        [("obs/a", f"{name}/a"), ("obs/b", f"{name}/b")],
        [("x", "next_x")],
    ]


def test_a_state_that_lists_no_pairs_has_only_those_of_next():
    buffer = spelled("obs_next", codec={"obs_next/pixels": "rle"})
    state = buffer.__getstate__()
    state["options"]["codec"] = "auto"
    for leaf in state["schema"]:
        del leaf["follows"]
    old = TensorBuffer(1)
    old.__setstate__(state)
    old.add(buffer[0])
    assert not shares_frames(old)
    assert_same_items(old[:-1], buffer[1:])


@pytest.mark.parametrize("follows", ["next_obs", "id", "nothing", 3, None])
def test_impossible_pairs_are_refused(follows):
    buffer = TensorBuffer(9)
    buffer.extend(steps(9))
    state = buffer.__getstate__()
    state["schema"][1]["follows"] = follows
    if follows is None:
        state["schema"][0]["follows"] = "done"
    with pytest.raises(FormatError):
        buffer.__setstate__(state)


@spellings
def test_a_codec_for_a_nested_dict_covers_its_fields_and_its_partners(name):
    buffer = spelled(name, codec={"obs": "lz4"})
    assert [field.codec for field in buffer.stats().fields.values()] == ["lz4", "lz4"]
