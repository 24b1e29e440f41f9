"""Filters are undone on the device, so that only compressed bytes cross the bus."""

import numpy as np
import pytest

import torchxb
import wide
from oracle import assert_same_bits
from torchxb._cli.check.scenes import observations
from torchxb._core.array import reader_of, refs_of
from torchxb._tensor.buffer import ring_of
from torchxb_kernels import native
from torchxb_kernels.filters.on_device import find_groups

SCENES = wide.SCENES | {"table": lambda count: observations("floats")[:count, :24]}


def holding(items, capacity, **options):
    buffer = torchxb.TensorBuffer(capacity, **options)
    buffer.extend(items)
    return buffer


def filters_of(buffer):
    column = ring_of(buffer).table.columns[0]
    return find_groups(native, reader_of(column).table, refs_of(column))


@pytest.mark.parametrize("storage", ["host", "device"])
@pytest.mark.parametrize("scene", SCENES)
def test_a_batch_of_filtered_and_unfiltered_items_is_exact(device, scene, storage):
    items = wide.with_noise(SCENES[scene](24), [20])
    buffer = holding(
        {"x": items[:-1], "next_x": items[1:], "n": np.arange(23)},
        23,
        device=device,
        storage=storage,
    )
    assert filters_of(buffer)
    for rows in np.array([[22, 20], [3, 22]]), np.arange(8, 12), np.arange(0):
        batch = {name: tensor.cpu().numpy() for name, tensor in buffer[rows].items()}
        assert_same_bits(batch, {"x": items[rows], "next_x": items[rows + 1], "n": rows})


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("scene", ["floats", "depth"])
def test_the_checks_wide_scenes_go_up_small_in_one_upload_with_no_wait(machine, scene, backend):
    items = observations(scene)[:40]
    buffer = holding(items, 40, device="cuda", backend=backend)
    assert filters_of(buffer)
    buffer.sample(1)
    machine.count_afresh()
    batch = buffer[24:]
    assert (len(machine.uploads), machine.syncs) == (1, 0)
    assert machine.uploads[0] < batch.nbytes * {"floats": 0.1, "depth": 0.7}[scene]
    assert_same_bits(batch.cpu().numpy(), items[24:])


@pytest.mark.parametrize("scene", SCENES)
def test_undoing_a_filter_reads_no_value_back(scene):
    items = SCENES[scene](24)
    assert holding(items, 24, device="meta")[:].shape == items.shape
