"""The one suite that every back end passes, on real devices and on stand-ins for them."""

import os
from contextlib import ExitStack
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from known_batches import CASES, items_of, stored
from oracle import assert_same_bits
from stand_ins import triton_bounds_checked
from torchxb._core.array import CompressedArray
from torchxb._core.options import Options
from torchxb._delivery.device import self_check
from torchxb._store.store import Store

_ON_MPS = {np.float64: np.float32, np.complex128: np.complex64}


def _target(*words, slow=False):
    return pytest.param(words, id="-".join(words), marks=[pytest.mark.slow] * slow)


# Where it runs, the back end, the device and the storage.
TARGETS = [
    *(_target("real", "torch", "cpu", storage) for storage in ("host", "device")),
    *(
        _target("real", backend, device, storage)
        for device, backends in [
            ("cuda", "native torch triton nvcomp auto"),
            ("mps", "native torch metal"),
        ]
        for backend in backends.split()
        for storage in ("host", "device")
        if (backend, storage) != ("native", "device")  # only a device back end reads a mirror
    ),
    _target("simulated", "native", "cuda:1", "host"),
    _target("simulated", "numpy", "cuda:1", "host"),
    _target("simulated", "nvcomp", "cuda:1", "host"),
    _target("simulated", "auto", "cuda:1", "device"),
    _target("simulated", "torch", "mps", "host"),
    _target("address,undefined", "metal", "mps", "host", slow=True),
    _target("thread", "metal", "mps", "host", slow=True),
]
if os.environ.get("TRITON_INTERPRET") == "1":  # as test_triton.py runs this file
    TARGETS = [_target("interpreted", "triton", "cpu", "host")]


@pytest.fixture(params=TARGETS)
def target(request, monkeypatch, need):
    """An empty store and its device."""
    where, backend, name, storage = request.param
    device = torch.device(name)
    with ExitStack() as stack:
        if where == "real":
            need(name)
            library = {"triton": "triton", "nvcomp": "nvidia.libnvcomp"}.get(backend)
            need(backend, not library or all(map(find_spec, [library.split(".")[0], library])))
            need(backend, backend != "nvcomp" or not torch.version.hip)
        elif where == "interpreted":
            stack.enter_context(triton_bounds_checked())
        else:
            request.getfixturevalue("machine")
            monkeypatch.setattr(self_check, "check", lambda *_: None)  # it would run for each test
            if backend == "metal":
                compiler = request.getfixturevalue("metal_stand_in")(where)
                monkeypatch.setattr(torch.mps, "compile_shader", compiler)
        yield Store(Options(backend=backend, storage=storage), device), device


@pytest.mark.parametrize("case", CASES)
def test_every_byte_is_the_one_stored(target, case):
    store, device = target
    column, items = stored(case, store), items_of(case)
    order = np.random.permutation(len(items))
    # The second column has other axes, repeats an item, and has one that was never written.
    again = np.array([[column._refs[-1]], [0]])[: len(items)]
    batch = [CompressedArray(column._field, column._refs[order]), order]
    batch += [CompressedArray(column._field, again)] if len(items) > 1 else []
    expected = [items[order], order, np.stack([items[-1:], np.zeros_like(items[-1:])])]

    with np.errstate(all="ignore"):  # random bits make NaNs and numbers too large for float32
        tensors = store.tensors(batch, device)
        if device.type == "mps":
            expected = [a.astype(_ON_MPS.get(a.dtype.type, a.dtype)) for a in expected]
    assert all(t.device.type == device.type and t.is_contiguous() for t in tensors)
    assert_same_bits([tensor.cpu().numpy() for tensor in tensors], expected[: len(batch)])


def test_an_empty_batch_has_its_shape_and_dtype(target):
    store, device = target
    column = stored("side by side", store)
    batch = [CompressedArray(column._field, column._refs[:0]), np.zeros((0, 3), np.float32)]
    tensors = [tensor.cpu().numpy() for tensor in store.tensors(batch, device)]
    assert_same_bits(tensors, [items_of("side by side")[:0], batch[1]])
