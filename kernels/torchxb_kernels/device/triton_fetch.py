"""Copies from pinned host memory to the device. See Note [Triton kernels take addresses]."""

# Triton gives annotations a meaning of its own, so only the addresses have one.
# ruff: noqa: ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["staging", "staged_bytes", "landing"])
def fetch_records(staging: tl.int64, staged_bytes: tl.int64, landing: tl.int64):
    """The first programs copy 4,096 staged bytes each. The others do the FetchJobs after those."""
    program = tl.program_id(0).to(tl.int64)
    out = program * 4096
    address, size = staging + out, tl.minimum(staged_bytes - out, 4096)
    if size <= 0:
        jobs = (staging + staged_bytes).to(tl.pointer_type(tl.int64))
        job = jobs + (program - (staged_bytes + 4095) // 4096) * 3
        address, out, size = tl.load(job), tl.load(job + 1), tl.load(job + 2)

    # The bus is quick only for wide loads. These hints and this mask let each take 16 bytes.
    source = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of((landing + out).to(tl.pointer_type(tl.int32)), 16)
    word = tl.arange(0, 1024)
    is_inside = word < (size // 16).to(tl.int32) * 4
    tl.store(target + word, tl.load(source + word, mask=is_inside), mask=is_inside)
