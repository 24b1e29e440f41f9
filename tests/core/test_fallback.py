"""The C extension is there; and where it is not, NumPy takes over and says so."""

import pickle
import sys

import pytest

from oracle import assert_same_draws
from torchxb._core import errors as _errors
from torchxb.sb3 import ReplayBuffer, RolloutBuffer
from toys import image_space, sprite_stacks
from twins import ACTIONS, filled

STACKS = sprite_stacks(6, (20, 20))


def test_the_extension_was_built_and_is_the_default():
    # setup.py lets its build fail, so that torchxb installs without a compiler.
    stats = filled(STACKS).stats()
    assert stats.fields["observations"].backend == "native"
    assert stats.instruction_set in {"avx512", "avx2", "neon", "scalar"}


@pytest.fixture
def remove_extension(monkeypatch):
    def remove():
        for name in [name for name in sys.modules if name.startswith("torchxb_kernels.native")]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.delattr("torchxb_kernels.native")
        monkeypatch.setitem(sys.modules, "torchxb_kernels.native._native", None)
        monkeypatch.setattr(_errors, "_warned", set())

    import torchxb_kernels.native  # noqa: F401

    return remove


def test_numpy_takes_over_with_one_warning(remove_extension):
    remove_extension()
    with pytest.warns(RuntimeWarning, match="extension is missing.*C compiler") as caught:
        buffers = [filled(STACKS), RolloutBuffer(1, image_space(20, 20), ACTIONS)]
    assert len(caught) == 1
    for buffer in buffers:
        assert buffer.stats().fields["observations"].backend == "numpy"
        assert buffer.stats().instruction_set is None
    assert (buffers[0].next_observations[:, 0] == STACKS[1:]).all()


def test_asking_for_numpy_needs_no_warning(remove_extension):
    remove_extension()
    assert "by numpy" in repr(filled(STACKS, backend="numpy").stats())


def test_asking_for_the_missing_extension_raises(remove_extension):
    remove_extension()
    with pytest.raises(RuntimeError, match=r"extension is missing.*reinstall"):
        ReplayBuffer(1, image_space(20, 20), ACTIONS, backend="native")


def test_a_buffer_saved_with_the_extension_loads_without_it(remove_extension):
    buffer = filled(STACKS, backend="native")
    saved = pickle.dumps(buffer)
    remove_extension()
    with pytest.warns(RuntimeWarning, match="extension is missing"):
        loaded = pickle.loads(saved)
    pickle.loads(saved)  # and says so only once
    assert_same_draws(loaded, buffer)
