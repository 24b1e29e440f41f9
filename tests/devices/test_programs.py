"""The device path inside real programs: compiled, captured, forked, or with tensors to add."""

import torch

from oracle import assert_same_bits
from torchxb._delivery.download import on_host


def test_nested_tensors_come_to_the_host_with_one_wait(machine):
    item = {"obs": torch.rand(3, 4), "more": ({"a": torch.arange(3)}, [torch.ones(2), 5]), "b": "c"}
    there = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("cuda:1"), item)
    machine.count_afresh()
    here = on_host(there)
    assert machine.syncs == 1
    assert here.pop("b") == item.pop("b")
    assert here["more"][1].pop() == item["more"][1].pop()
    assert_same_bits(here, item)
    assert machine.syncs == 1
