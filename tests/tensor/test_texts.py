"""Text and None are stored, once for each distinct value that is still in use."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torchxb import PrioritizedSampler, TensorBuffer

TASKS = ["lift", "", None, "lift", "naïve \U0001f916\x00", "\ud800"]


def filled(capacity=6, **options):
    buffer = TensorBuffer(capacity, seed=0, **options)
    buffer.extend({"n": np.arange(6), "task": TASKS, "done": np.arange(6) == 5})
    return buffer


def kept_texts(buffer):
    return bytes(buffer.__getstate__()["texts"]["data"])


def test_every_way_to_read_gives_text():
    buffer = filled()
    assert (buffer[:]["task"], buffer[0]["task"], buffer[2]["task"]) == (TASKS, "lift", None)
    assert buffer.get([[0], [2]], "task") == {"task": [["lift"], [None]]}
    sampled = PrioritizedSampler(buffer).sample(9)[0]
    for batch in buffer.sample(9), next(buffer.minibatches(4)), sampled:
        assert batch["task"] == [TASKS[n] for n in batch["n"]]
    windows = buffer.sample_sequences(4, 3, "done")
    assert windows["task"] == [[TASKS[n] for n in window] for window in windows["n"]]
    batch, is_pad = buffer.get_around([0], {"task": [-1, 2]}, "done")
    assert (batch["task"], is_pad["task"].tolist()) == ([["lift", None]], [[True, False]])
    assert next(iter(DataLoader(buffer, batch_size=2)))["task"] == TASKS[:2]


def test_every_copy_keeps_it(tmp_path):
    buffer = filled()
    buffer.save(tmp_path / "saved")
    loaded = [TensorBuffer.load(tmp_path / "saved", mmap=mmap) for mmap in (False, True)]
    for other in *loaded, pickle.loads(pickle.dumps(buffer)), buffer.converted(codec="lz4"):
        other.add({"n": 6, "task": "push", "done": False})
        assert other[:]["task"] == [*TASKS[1:], "push"]


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda x: np.array(x, object)])
def test_a_field_may_have_several_texts(form):
    words = [[f"word {n}" for n in range(40)], ["x"] * 40]
    buffer = TensorBuffer(3)
    buffer.extend({"words": form(words), "next_words": form(words), "n": [0, 1]})
    assert buffer[:]["words"] == buffer[:]["next_words"] == words
    assert type(buffer[0]["words"][0]) is str


@given(st.lists(st.tuples(st.integers(-1, 3), st.sampled_from([None, "a", "b", "c", "d"]))))
def test_only_what_is_in_use_is_kept(writes):
    buffer, model = TensorBuffer(3), [None]
    buffer.add(None)
    for at, text in writes:
        if 0 <= at < len(model):
            buffer[at] = model[at] = text
        else:
            buffer.extend([text, text])
            model = [*model, text, text][-3:]
        assert buffer[:] == model
    assert sorted(kept_texts(buffer).decode()) == sorted(set(model) - {None})


def test_a_long_text_is_stored_once_and_counted():
    buffer = TensorBuffer(1000, max_bytes=300_000)
    buffer.extend({"task": ["x" * 100_000] * 1000})
    assert 100_000 < buffer.stats().held_bytes < 110_000
    with pytest.raises(MemoryError):
        buffer.add({"task": "y" * 300_000})
    assert kept_texts(buffer) == b"x" * 100_000
    buffer.clear()
    assert kept_texts(buffer) == b""


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"task": 3}, "'task'.* field of text, and was given 3"),
        ({"task": torch.tensor(3)}, "'task'.* field of text"),
        ({"task": np.array(3)}, "'task'.* field of text"),
        ({"n": None}, "'n'.* field of numbers, and was given None"),
        ({"n": "7"}, "'n'.* field of numbers"),
    ],
)
def test_text_and_numbers_do_not_mix(item, cause):
    buffer = filled()
    with pytest.raises(TypeError, match=cause):
        buffer.add({"n": 6, "task": "push", "done": False} | item)
    assert buffer[:]["task"] == TASKS


def test_text_cannot_be_normalised():
    with pytest.raises(TypeError, match="'task' is text"):
        filled().normalize("task", 0)
