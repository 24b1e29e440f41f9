"""Plain data comes back from a file with its types, and anything else is refused by name."""

import logging
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torchxb._core import attributes
from torchxb._io import archive

PLAIN = [
    [None, True, 1 << 70, -0.0, float("inf"), 1 - 2j, "text", b"\0\xff"],
    (np.float16(0.5), np.array(3), np.eye(3)[:, ::2], torch.arange(3)),
    {(1, "a"): {2}, 2.5: frozenset("a")},
    OrderedDict(b=1, a=2),
    Counter("aab"),
    defaultdict(list, a=[1]),
    deque([1.5, np.float32(2)], maxlen=7),
]


def through_a_file(value, folder):
    archive.write(folder / "saved", {"own": attributes.dump(None, {"mine": value})})
    owner = SimpleNamespace()
    attributes.restore(owner, archive.read(folder / "saved")["own"], object, torch.device("cpu"))
    return owner.mine


@pytest.mark.parametrize("value", [*PLAIN, PLAIN * 50], ids=lambda value: type(value).__name__)
def test_plain_data_keeps_its_types(value, tmp_path):
    assert repr(through_a_file(value, tmp_path)) == repr(value)
    assert repr(attributes.copied(None, {"mine": value})["mine"]) == repr(value)


def test_a_history_longer_than_a_manifest_is_kept(tmp_path):
    history = deque(np.random.default_rng(0).random(100_000).tolist())
    assert through_a_file(history, tmp_path) == history


def containing_itself():
    members = []
    members.append(members)
    return members


@pytest.mark.parametrize(
    "value",
    [
        logging.getLogger("costs"),
        {"nested": [print]},
        namedtuple("Pair", "a b")(1, 2),
        defaultdict(lambda: 1),
        torch.ones(2, requires_grad=True),
        containing_itself(),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("keep", [attributes.dump, attributes.copied])
def test_anything_else_is_refused_unless_it_is_listed(value, keep):
    class Base:
        not_saved = "mine"  # As when the tuple's comma is forgotten.

    class Derived(Base):
        not_saved = ("other",)

    with pytest.raises(ValueError, match=r"cannot keep 'mine'.*not_saved = \('mine',\)"):
        keep(None, {"mine": value})
    assert keep(Derived(), {"mine": value, "other": value, "m": 1}) == {"m": 1}
