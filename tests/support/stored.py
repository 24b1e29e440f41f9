"""Looks at the records that a TensorBuffer's field "obs" is stored as."""

from oracle import assert_same_bits
from torchxb import TensorBuffer
from torchxb_kernels.reference.records import read_chain, read_stack


def filled(items, capacity=None, **options):
    """A buffer that was given the items, and gives the last of them back."""
    buffer = TensorBuffer(capacity or len(items), **options)
    buffer.extend({"obs": items})
    assert_same_bits(buffer[:]["obs"].numpy(), items[-len(buffer) :])
    return buffer


def column(buffer):
    return buffer._ring.table.columns[0]


def chains(buffer):
    """For each row that is not zeros, the records of its newest frame, from its own to its root."""
    table = column(buffer)._field.pages.table
    stacks = (read_stack(table, ref) for ref in column(buffer)._refs.reshape(-1).tolist())
    return [
        list(read_chain(table, stack.records[-1], stack.frame_bytes).values())
        for stack in stacks
        if stack.records[-1]
    ]


def page_bytes(buffer):
    pages = column(buffer)._field.pages.state()["pages"]
    return {number: page.tobytes() for number, page in pages.items()}
