"""The native short cut for an add leaves just what the two steps in Python leave."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest

import torchxb
from oracle import assert_same_bits
from stored import written
from streams import Pipeline, Streams
from torchxb._core.field import Field
from torchxb.sb3 import ReplayBuffer
from torchxb_kernels.interface import Outcome
from twins import ACTIONS, replay_step

PIPELINES = {
    "as Atari arrives": Pipeline((1, 84, 84), order=(0, 2, 3, 1)),
    "unstacked floats": Pipeline((30, 30), "float32", stack=1),
}


def books(columns):
    """A field's pages, once its counts are found to be those of its rows."""
    field = columns[0]._field
    refs = np.concatenate([column._refs.ravel() for column in columns])
    table = field.pages.table
    uses = Counter({number: table.uses(number) for number in table.pages})
    assert +uses == Counter(refs[refs != 0] >> table.shift)
    return written(field), field.items_written, refs


def replay(pipeline, options):
    buffer, streams = (
        ReplayBuffer(90, pipeline.space, ACTIONS, "cpu", 3, **options),
        Streams(pipeline, 3, 0),
    )
    for _ in range(400):
        buffer.add(*replay_step(*streams.step()))
    return buffer.observations, buffer.next_observations


def items(pipeline, options):
    buffer, streams = torchxb.TensorBuffer(91, **options), Streams(pipeline, 1, 0)
    for step in range(1200):
        obs, next_obs = streams.step()
        if step % 2:
            buffer.add({"x": obs[0], "n": np.array(step), "next_x": next_obs[0]})
        else:
            buffer.extend({"x": obs, "n": np.array([step]), "next_x": next_obs})
    return buffer._ring.table.columns[:2]


@pytest.mark.parametrize("fill", [replay, items])
@pytest.mark.parametrize("pipeline", PIPELINES.values(), ids=PIPELINES)
def test_the_same_pages_counts_and_rows(fill, pipeline):
    commits, results = [], []
    for append in Field.append_to_all, lambda *_: (Outcome.DECLINED, {}):
        with (
            mock.patch.object(Field, "stage", autospec=True, side_effect=Field.stage) as commit,
            mock.patch.object(Field, "append_to_all", append),
        ):
            results.append(books(fill(pipeline, {})))
        commits.append(commit.call_count)
    assert_same_bits(*results)
    assert min(results[0][0]) > 1, "no page was dropped"
    assert commits[0] < commits[1] / 4
