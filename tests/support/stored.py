"""Looks at the records that a TensorBuffer's fields are stored as."""

from oracle import assert_same_bits
from torchxb import TensorBuffer
from torchxb_kernels.reference.records import read_chain, read_stack


def filled(items, capacity=None, **options):
    """A buffer that was given the items, and gives the last of them back."""
    buffer = TensorBuffer(capacity or len(items), **options)
    buffer.extend({"obs": items})
    assert_same_bits(buffer[:]["obs"].numpy(), items[-len(buffer) :])
    return buffer


def chains(buffer, position=0):
    """For each row that is not zeros, the records of its newest frame, from its own to its root."""
    column = buffer._ring.table.columns[position]
    table = column._field.pages.table
    stacks = (read_stack(table, ref) for ref in column._refs.reshape(-1).tolist())
    return [
        list(read_chain(table, stack.records[-1], stack.frame_bytes).values())
        for stack in stacks
        if stack.records[-1]
    ]


def written(field):
    """The bytes of each page up to the head, by number."""
    size, pages = field.table.page_bytes, field.table.pages
    return {n: pages[n][: max(field.head - n * size, 0)].copy() for n in sorted(pages)}


def page_bytes(buffer):
    pages = written(buffer._ring.table.columns[0]._field)
    return {number: page.tobytes() for number, page in pages.items()}
