"""What torchxb hands to a host back end, and what each of them provides."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.filters import Filter
from torchxb_kernels.format import Kind
from torchxb_kernels.image import Image, find_image
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.selection import Decoding, Index, Selectable

Array: TypeAlias = NDArray[Any]
Refs: TypeAlias = NDArray[np.int64]  # offsets of stacks; 0 is an observation of zeros
Rows: TypeAlias = int | slice | NDArray[np.int64]  # an array names no row twice
# (target, key, value): a string key sets an attribute of the target, and any other sets an item.
Assignment: TypeAlias = tuple[Any, Any, Any]
Compress: TypeAlias = Callable[[bytes], bytes]
Expand: TypeAlias = Callable[[int, bytes, int], bytes]  # kind, payload, frame bytes


class Layout(NamedTuple):
    """An observation is `frames` equal slices along `axis`, the newest last."""

    frames: int = 1
    axis: int = 0


@dataclass(frozen=True)
class EncoderConfig:
    shape: tuple[int, ...]
    itemsize: int
    streams: int
    page_bytes: int
    reach: int  # how far back from the cursor an observation may refer
    kind: Kind  # RAW, KEY for rle, PIXEL_KEY for pixel, or the kind that `compress` makes
    compress: Compress | None
    layout: Layout
    is_auto: bool = False  # whether each stream chooses between rle and pixel; `kind` is then KEY
    # True if a column and its `next_` partner are several steps apart. Each is then compared only
    # with its own earlier items, as if it had streams of its own.
    columns_apart: bool = False
    filter: Filter | None = None  # only for rle and pixel; see Note [Filters]
    # Gets a frame that the filter cannot hold. It returns the description of `Filter.extended`, or
    # None to have that item stored with no filter.
    extend_filter: Callable[[bytes], bytes | None] = lambda frame: None

    @property
    def item_bytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def frame_shape(self) -> tuple[int, ...]:
        frames, axis = self.layout
        return tuple(extent // (frames if a == axis else 1) for a, extent in enumerate(self.shape))

    @property
    def stored_form(self) -> tuple[tuple[int, ...], int]:
        """The shape and item size of a frame as the codecs see it, which is after the filter."""
        shape = self.frame_shape
        return (self.filter.stored_shape(shape), 1) if self.filter else (shape, self.itemsize)

    @cached_property
    def image(self) -> Image | None:
        """How a frame is read as pixels. A frame with no rows and columns is left to rle."""
        return find_image(*self.stored_form)

    @property
    def compares_codecs(self) -> bool:
        return self.is_auto and self.image is not None

    @property
    def preferred_kind(self) -> Kind:
        """The kind of key that each stream starts with. For `auto`, colour images prefer pixel."""
        if self.image is None:
            return Kind.KEY if self.kind == Kind.PIXEL_KEY else self.kind
        is_colour = self.stored_form[1] == 1 and self.image.channels > 1
        prefers_pixel = is_colour or (self.filter and self.filter.prefers_pixel)
        return Kind.PIXEL_KEY if self.is_auto and prefers_pixel else self.kind

    def can_resume(self, key: "StoredKey") -> bool:
        """Whether the key's frame was stored in the form that this encoder stores frames in."""
        return (key.filter and key.filter.header) == (self.filter and self.filter.header)


class Block(NamedTuple):
    """Bytes to append to the pages, and a row of references for each array encoded."""

    data: bytes | bytearray
    refs: list[list[int]]
    shifted: int  # how many observations were their stream's last one with one new frame
    unrelated: int  # how many were neither that nor an exact repeat of it
    oldest: int = 0  # no stack in the block leads to an offset before this


class Outcome(enum.IntEnum):
    """How far `HostKernels.append` got. append.c has the same numbers."""

    DECLINED = 0  # It did nothing.
    ENCODED = 1  # It made a block, which is yet to be committed.
    WRITTEN = 2  # It did the whole write.


# An Outcome, and for each field `Block.shifted`, `Block.unrelated`, and the Block if ENCODED.
Appended: TypeAlias = tuple[int, list[tuple[int, int, Any]]]


class Destination(NamedTuple):
    """Where `move` lays its copies out."""

    head: int
    shift: int  # of the page size
    reach: int  # how far back from the cursor an item may refer; beyond that it is copied again
    known: Refs = np.zeros((0, 3), np.int64)  # `Moved.copies` of earlier calls, to link to


class Moved(NamedTuple):
    refs: Refs
    # A row for each stack or record: its old offset, its new one, and the oldest that it leads to.
    copies: Refs
    end: int


class StoredKey(NamedTuple):
    """A record in the pages, against which a stream that starts afresh may write its deltas."""

    stream: int
    frame: bytes
    at: int
    needs: int  # the oldest offset that decoding it reads
    is_pixel: bool
    standalone_bytes: int  # about what it takes with no base
    filter: Filter | None = None  # that of the item which it was found under


class Encoder(Protocol):
    def encode(
        self, arrays: list[Array], streams: Refs, head: int, keys: Sequence[StoredKey] = ()
    ) -> Block:
        """Encodes item 0 of each array, then item 1 of each, and so on, for offset `head`.

        If the last block does not end at `head` it was not committed, and is not referred to.
        Each of `keys` starts its stream afresh.
        """

    def describe(self, table: PageTable, members: int) -> Any:
        """This field's entry in the `fields` of `HostKernels.append`, or None to decline it.

        `members` has a bit for each column that holds references into `table`.
        """

    def forget_before(self, floor: int) -> None:
        """Never again refers to an offset before `floor`, since those pages are about to go."""

    def relocate(self, copies: Refs, head: int, end: int) -> None:
        """Goes on at `end`, after bytes that something else is about to append at `head`.

        A stream whose records are all among these sorted `Moved.copies` links to the copies from
        now on. The other streams keep their links.
        """


class HostKernels(Protocol):
    """The modules `native` and `reference`."""

    NAME: str

    def new_encoder(self, config: EncoderConfig, /) -> Encoder: ...

    def decode(
        self, table: PageTable, refs: list[Refs], outs: list[Array], expand: Expand, /
    ) -> None:
        """Decodes one or two equally long arrays of references, each into its own output."""

    def take(self, columns: list[Selectable], index: Index, /) -> list[Array]:
        """Every `column[index]`, in a new array."""

    def read(
        self,
        columns: list[Selectable],
        index: Index | None,
        decodings: list[Decoding],
        expand: Expand,
        /,
    ) -> list[Array]:
        """`take` and then `decode`, in one call. The outputs replace their references."""

    def check(self, table: PageTable, refs: Refs, span: int, expand: Expand, /) -> int:
        """Counts the leading references that are safe to decode and read at most `span` back."""

    def first_alike(self, table: PageTable, refs: Refs, /) -> Refs:
        """For each stack, the position of one with an equal filter and layout; -1 if unfiltered.

        That is the first such stack, or at least one whose own entry is its own position.
        """

    def move(self, table: PageTable, refs: Refs, to: Destination, outs: list[Array], /) -> Moved:
        """Copies these stacks and all that they lead to, in order and with their sharing kept.

        `outs` has an array for each page from `to.head` on. With none, it only counts.
        """

    def draw(self, bits: np.random.BitGenerator, bound: int, count: int, /) -> Refs:
        """`RandomState(bits).randint(0, bound, count)`."""

    def tree_set(self, levels: list[Array], leaves: Refs, values: Array, /) -> None:
        """Sets leaves of a sum tree, and the sums above them."""

    def tree_find(self, levels: list[Array], leaves: Refs, points: Array, /) -> None:
        """Fills `leaves` with the leaf that each point falls in."""

    # The rest are fast paths, which may decline: torchxb then does the same with NumPy.

    def fits(
        self, columns: list[Any], values: list[Any], at: Rows, any_shape: int, skipped: int, /
    ) -> bool:
        """Whether `put` would take these, ignoring column `c` if bit `c` of `skipped` is set."""

    def append(
        self,
        fields: list[Any],
        columns: list[Array],
        values: list[Any],
        at: Rows,
        any_shape: int,
        streams: Refs,
        cursor_updates: Sequence[Assignment],
        /,
    ) -> Appended:
        """Tries a whole write in one call: `put`, with the values of the `fields` encoded.

        It stops at ENCODED if a block needs a new page. A page that loses its last reference is
        added to its table's `idle`.
        """

    def put(
        self,
        columns: list[Any],
        values: list[Any],
        at: Rows,
        any_shape: int,
        cursor_updates: Sequence[Assignment],
        /,
    ) -> bool:
        """Does every `column[at] = value` and the `cursor_updates`, all at once.

        Bit `c` of `any_shape` lets `values[c]` have any shape of the right size.
        """

    def gae(self, *arguments: Any) -> bool:
        """Takes rewards, values, episode starts, last values, last dones, gamma and lambda, and
        fills the advantages and returns that follow them."""

    def is_aligned(self, array: Array, /) -> bool:
        """Whether an array is writable, contiguous and starts on a multiple of 64 bytes."""

    def instruction_set(self) -> str | None: ...
