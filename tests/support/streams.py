"""Unruly streams of stacked observations, and Hypothesis strategies that describe them."""

import math
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from torchxb_kernels import native

CODECS = ["auto", "none", "rle", "lz4", "lz4/9", "zstd", "zstd/-3", "gzip/1"]
DTYPES = ["uint8", "uint8", "bool", "int8", "uint16", "int64", "float16", "float32", "float64"]
KERNELS = [*native.instruction_sets(), "numpy"]


@contextmanager
def running(kernels):
    """Switches to one of `KERNELS`, and gives the `backend` option that goes with it."""
    fastest = native.instruction_set()
    native.use_instruction_set(fastest if kernels == "numpy" else kernels)
    try:
        yield "numpy" if kernels == "numpy" else "native"
    finally:
        native.use_instruction_set(fastest)


@dataclass(frozen=True)
class Pipeline:
    """How an environment's frames reach `add`."""

    frame: tuple[int, ...]
    dtype: str = "uint8"
    stack: int = 4
    axis: int = 0
    order: tuple[int, ...] | None = None  # the axes in memory, outermost first; 0 is the envs'
    steps: tuple[int, ...] | None = None  # along each axis: 2 leaves gaps and -1 runs backwards

    @property
    def space(self):
        shape = list(self.frame)
        shape[self.axis] *= self.stack
        return spaces.Box(0, 1, shape, np.dtype(self.dtype).type)

    def in_memory(self, batch):
        """An equal array with this pipeline's strides."""
        order, steps = self.order or range(batch.ndim), self.steps or [1] * batch.ndim
        memory = np.empty([batch.shape[at] * abs(steps[at]) for at in order], batch.dtype)
        view = memory.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]
        view[...] = batch
        return view


@st.composite
def pipelines(draw):
    dims = draw(st.integers(1, 3))
    longest = {1: 700, 2: 40, 3: 12}[dims]
    extents = st.sampled_from([longest, 1, 3]) | st.integers(1, longest)
    steps = st.tuples(*[st.sampled_from([1, 1, 2, -1])] * (dims + 1))
    return Pipeline(
        frame=draw(st.tuples(*[extents] * dims)),
        dtype=draw(st.sampled_from(DTYPES)),
        stack=draw(st.sampled_from([4, 1, 2, 3, 7])),
        axis=draw(st.integers(0, dims - 1)),
        order=(*draw(st.permutations(range(dims + 1))),),
        steps=draw(st.none() | steps),
    )


class Streams:
    """Environments that run out of step: they move, stand still, cut to noise, end and break."""

    def __init__(self, pipeline, n_envs, seed):
        self.pipeline = pipeline
        self.rng = np.random.default_rng(seed)
        self.size = math.prod(pipeline.frame) * np.dtype(pipeline.dtype).itemsize
        self.limit = 2 if pipeline.dtype == "bool" else 256
        self.shows_textures = False  # which lz4 stores better than rle does
        self.stacks = [self._restarted() for _ in range(n_envs)]

    def observe(self):
        pipeline = self.pipeline
        stacks = [
            np.concatenate(
                [f.view(pipeline.dtype).reshape(pipeline.frame) for f in s], pipeline.axis
            )
            for s in self.stacks
        ]
        return pipeline.in_memory(np.stack(stacks))

    def step(self):
        """An observation and its successor. What follows may not continue them."""
        before = self.observe()
        self.stacks = [self._advanced(stack) for stack in self.stacks]
        after = self.observe()
        self.stacks = [self._restarted() if self.rng.random() < 0.15 else s for s in self.stacks]
        return before, after

    def _advanced(self, stack):
        chance = self.rng.random()
        if chance < 0.1:
            return stack
        stack = [*stack[1:], self._frame_after(stack[-1])]
        if chance < 0.2:  # all but a shift: one bit of one frame is off
            at = self.rng.integers(len(stack))
            stack[at] = stack[at].copy()
            stack[at][self.rng.choice([0, -1, self.rng.integers(self.size)])] ^= 1
        return stack

    def _restarted(self):
        first = self._frame_after(np.zeros(self.size, np.uint8))
        padding = first if self.rng.random() < 0.5 else np.zeros_like(first)
        return [padding] * (self.pipeline.stack - 1) + [first]

    def _frame_after(self, frame):
        chance, frame = self.rng.random(), frame.copy()
        if self.shows_textures:
            return np.resize(self.rng.integers(self.limit, size=13, dtype=np.uint8), self.size)
        if chance < 0.15:
            return self.rng.integers(self.limit, size=self.size, dtype=np.uint8)
        if chance < 0.25:
            return np.full_like(frame, self.rng.integers(2))
        for start in self.rng.integers(self.size, size=self.rng.integers(4)):
            frame[start : start + self.rng.integers(1, 20)] = self.rng.integers(self.limit)
        return frame
