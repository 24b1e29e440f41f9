"""Pickles are small, plain and independent of their buffer, and damaged ones are refused."""

import copy
import enum
import io
import pickle
from contextlib import suppress

import numpy as np
import pytest
from gymnasium import spaces

from oracle import assert_same_bits, assert_same_contents, assert_same_draws, contents
from torchxb import FormatError
from torchxb.sb3 import DictReplayBuffer, DictRolloutBuffer, ReplayBuffer, RolloutBuffer
from toys import noise, sprite_stacks, toy_env, transitions
from twins import ACTIONS, Twins, add_each, filled, replay_step, rollout_step


def played(our_class=ReplayBuffer, toy="dict", **options):
    env = toy_env(toy)
    is_rollout = issubclass(our_class, RolloutBuffer)
    buffer = our_class(6, env.observation_space, ACTIONS, "cpu", n_envs=2, **options)
    steps = [rollout_step(step[0]) if is_rollout else step for step in transitions(env, 6)]
    for step in steps[:5]:
        buffer.add(*step)
    return buffer, steps[5]


def loaded(our_class, state):
    buffer = our_class.__new__(our_class)
    buffer.__setstate__(state)
    return buffer


@pytest.mark.parametrize(
    "our_class", [ReplayBuffer, RolloutBuffer, DictReplayBuffer, DictRolloutBuffer]
)
def test_a_pickle_names_nothing_private(our_class):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    names, (buffer, _) = set(), played(our_class)
    Recorder(io.BytesIO(pickle.dumps([buffer, buffer.observations, buffer.stats()]))).load()
    others = ("numpy", "gymnasium.spaces", "torch.device", "collections.OrderedDict")
    assert {name for name in names if not name.startswith(others)} == {
        f"torchxb.sb3.{our_class.__name__}",
        "torchxb.Stats",
        "torchxb.FieldStats",
    }
    assert not [name for name in buffer.__getstate__()["attributes"] if name.startswith("_")]


def out_of_band(buffer):
    parts = []
    data = pickle.dumps(buffer, protocol=5, buffer_callback=parts.append)
    return pickle.loads(data, buffers=[bytes(part) for part in parts])  # read-only, as Ray's are


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, out_of_band, lambda buffer: pickle.loads(pickle.dumps(buffer, 2))],
)
def test_a_copy_and_its_original_go_their_own_ways(duplicate):
    images = noise(3, 61, 4, 42, 42)
    original = filled(images[0], rows=90)
    twin = duplicate(original)
    assert_same_draws(twin, original)
    for buffer, more in ((original, images[1]), (twin, images[2])):
        add_each(buffer, more[:31])
    for buffer, more in ((original, images[1]), (twin, images[2])):
        assert_same_bits(buffer.observations[:, 0], np.concatenate([images[0, :60], more[:30]]))


def test_a_state_is_a_snapshot():
    buffer = filled(noise(61, 4, 42, 42))
    state, before = buffer.__getstate__(), contents(buffer)
    add_each(buffer, noise(300, 4, 42, 42, seed=1))
    assert_same_bits(contents(loaded(ReplayBuffer, state)), before)


def test_a_pickle_holds_compressed_bytes_and_no_unused_capacity():
    stacks = sprite_stacks(200)
    empty = len(pickle.dumps(filled(stacks[:1], rows=1)))
    buffer = filled(stacks, rows=1_000_000)
    assert len(pickle.dumps(buffer)) - empty < 1.1 * buffer.stats().held_bytes


def test_options_and_a_users_attributes_survive():
    buffer, step = played(codec={"camera": "zstd/1"}, backend="numpy")
    buffer.note = "mine"
    twin = pickle.loads(pickle.dumps(buffer))
    assert (twin.note, twin.stats().fields) == ("mine", buffer.stats().fields)
    for each in (buffer, twin):
        each.add(*step)
    assert_same_contents(twin, buffer)


def test_a_flattened_rollout_of_scalars_loads():
    twins = Twins(RolloutBuffer, 1, spaces.Box(0, 1, ()), n_envs=2)
    twins.add(*rollout_step(np.random.rand(2)))
    twins.check()
    twins.reload()
    twins.check()


def test_a_buffer_that_someone_cut_short_loads():
    buffer = filled(noise(6, 20, 20), rows=10)
    buffer.buffer_size, buffer.pos, buffer.full = 5, 0, True
    assert_same_draws(pickle.loads(pickle.dumps(buffer)), buffer)


def test_a_column_taken_from_another_buffer_keeps_its_values():
    buffer, other = (filled(noise(5, 20, 20, seed=seed)) for seed in (0, 1))
    buffer.next_observations = other.next_observations
    assert_same_contents(pickle.loads(pickle.dumps(buffer)), buffer)


def test_a_newer_format_asks_for_an_upgrade():
    state = played()[0].__getstate__()
    with pytest.raises(FormatError, match=r"format 99.*upgrade torchxb"):
        loaded(ReplayBuffer, state | {"format": 99})


def use(buffer, step):
    contents(buffer)
    buffer.stats()
    buffer.sample(8)
    buffer.add(*step)
    pickle.loads(pickle.dumps(buffer)).sample(8)


def damaged(value):
    """Copies with one part missing, of another type or of another size; and where that is."""
    yield from ((other, repr(other)) for other in (None, "text"))
    if isinstance(value, dict):
        for key in value:
            yield {other: value[other] for other in value if other != key}, f"no {key!r}"
            for part, where in damaged(value[key]):
                yield value | {key: part}, f"{key!r}: {where}"
    elif isinstance(value, (tuple, list)):
        yield value[1:], "shorter"
        for part, where in damaged(value[0]) if value else ():
            yield type(value)([part, *value[1:]]), f"first: {where}"
    elif isinstance(value, np.ndarray):
        yield from ((value[:-1], "shorter"), (value[None], "nested"))
        if value.dtype == np.int64:
            yield from ((value + by, f"plus {by}") for by in (1, 1 << 40, -(1 << 40)))
    elif type(value) is int:
        yield from ((other, repr(other)) for other in (0, -1, value - 1, value + 1, 1 << 70))


def test_damage_to_any_part_of_a_state_is_refused_or_harmless(backend):
    buffer, step = played(backend=backend)
    state, faults, refusals = buffer.__getstate__(), [], 0
    # The attributes are anyone's to set, and are pickled as they are.
    parts = {key: part for key, part in state.items() if key != "attributes"}
    states = [
        (part | {"attributes": state["attributes"]} if isinstance(part, dict) else part, where)
        for part, where in damaged(parts)
    ]
    for broken, where in [*states, (parts, "no attributes"), (parts | {"attributes": {}}, "empty")]:
        try:
            use(loaded(ReplayBuffer, broken), step)
        except FormatError:
            refusals += 1
        except Exception as error:
            faults.append(f"{where}: {error!r}")
    assert not faults, "\n".join(faults)
    assert refusals > len(states) / 2


@pytest.mark.parametrize("codec", ["rle", "lz4", "zstd", "gzip"])
def test_a_changed_byte_in_a_page_is_refused_or_decodes_safely(codec, backend):
    # A pickle has no checksum, so a changed literal is only a changed pixel.
    buffer, _ = played(toy="grey", codec=codec, backend=backend)
    state, refusals = buffer.__getstate__(), 0
    (page,) = state["fields"]["observations"]["pages"]
    for at in np.random.choice(len(page), 60, replace=False):
        flip = np.uint8(1 << at % 8)
        page[at] ^= flip
        refusals += 1
        with suppress(FormatError):
            contents(loaded(ReplayBuffer, state))
            refusals -= 1
        page[at] ^= flip
    assert refusals > 5


class Key(str, enum.Enum):
    CAMERA = "camera"


@pytest.mark.parametrize("key", [np.str_("camera"), Key.CAMERA, 7])
def test_a_dict_key_need_not_be_a_plain_string(key):
    space = spaces.Dict({key: spaces.Box(0, 255, (300,), np.uint8)})
    buffer = ReplayBuffer(3, space, ACTIONS)
    buffer.add(*replay_step({key: noise(1, 300)}, {key: noise(1, 300, seed=1)}))
    assert_same_contents(pickle.loads(pickle.dumps(buffer)), buffer)
