"""What a packer makes of a batch, and what a device back end does with that.

Note [Plans]
A plan lists the jobs that decode a batch on a device. The host follows every link and steps over
every tile, so that no kernel follows a pointer and no job waits for another. A frame that the batch
holds several times is decoded once and stored in each of its places.

The plan is written to a staging buffer, which is copied to the start of the *landing* tensor on the
device. Each record that the jobs read gets there in one of three ways:

- It is *resident*: the device has a copy of its page already.
- It is *fetched*: its page is pinned, and a kernel copies it to the part of the landing tensor that
  lies past the staging buffer's size, which is called scratch.
- It is *staged*: the host copies it into the staging buffer.

Jobs hold offsets. A back end that can reach any tensor from any other counts them all from the
landing tensor, so one launch serves every field. The others get one source and one output a launch.

Note [Gathered pages]
`gather` copies the stacks and records of a batch into one page of the usual format, each record
once. That page stands alone: any host decoder reads it, in any process, and it can be planned.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from torchxb_kernels.format import KINDS, Kind
from torchxb_kernels.interface import Array, Expand, Refs
from torchxb_kernels.page_table import PageTable
from torchxb_kernels.selection import Index, Selectable, take

# pack.h and plan.h have the same constants.
FIRST_OFFSET = 64  # offset 0 means "nothing", so nothing is put there
MOST_LINK = 1 << 31  # a record further back than this is gathered again
ALIGNMENT = 64  # of sections, and of the frames that a library decodes
GATHERED_SHIFT = 44  # a gathered page may be of any size below this power of two
MOST_PLACES = 16  # for one job; a still scene would otherwise be stored by a single block
SECTOR_BYTES = 32  # a GPU reads host memory in aligned pieces of this size
MOST_FETCH_BYTES = 4096  # for one job
MOST_PLAIN_BYTES = 1 << 30  # a plain column is copied in frames of at most this size


class TileJob(NamedTuple):
    """One tile of a raw or rle frame. plan.h and the kernels have the same fields.

    Byte `p` of the frame goes to `place + p // chunk * stride + p % chunk`, for each of its places.
    The last four fields are offsets in the source, or 0. The tile is `raw`, `key` or zeros, with
    the deltas applied in order.
    """

    places: int  # the offset in the plan of this many int64 offsets in the output
    place_count: int
    chunk: int
    stride: int  # equal to `chunk` if the frame is contiguous
    start: int  # the tile's first byte in the frame
    length: int
    raw: int
    key: int
    first_delta: int
    second_delta: int


class PixelJob(NamedTuple):
    """One tile of a pixel frame. The first five fields and the last three are as in TileJob.

    The steps are in bytes of the frame. A tile in which every pixel is its prediction has offset 0.
    """

    places: int
    place_count: int
    chunk: int
    stride: int
    start: int
    rows: int
    columns: int
    channels: int
    row_step: int
    column_step: int
    channel_step: int
    key: int
    first_delta: int
    second_delta: int


class RecordJob(NamedTuple):
    """One record for a library to decode, from the source to scratch."""

    source: int
    size: int
    out: int
    length: int


class FetchJob(NamedTuple):
    """Whole sectors to copy from a pinned page to scratch."""

    address: int
    out: int
    size: int


class Section(NamedTuple):
    """The jobs of one launch, which lie in a row in the plan. There is at least one."""

    kind: int  # KEY for TileJobs, RAW for those that read scratch, PIXEL_KEY, or a library's
    start: int
    jobs: int
    longest: int  # the greatest `length`, or `rows`, among them
    most_places: int
    most_records: int  # that one job decodes; 0 if all only copy


class Plan(NamedTuple):
    end: int  # if this is past the staging buffer, the plan must be made again in a larger one
    scratch_end: int
    fetches_start: int  # FetchJobs lie from here to the end
    fetched_bytes: int  # by those jobs
    staged_bytes: int  # of records that the host copied
    has_filters: bool  # whether some items' filters must be undone after the jobs
    sections: list[Section]  # in the order to launch them
    # For each field, a bit for each kind that it has and the device does not decode. Unless these
    # are all zero, nothing else was planned.
    unknown_kinds: list[int]


class Source(NamedTuple):
    """One field of a batch, and how its records reach the device."""

    table: PageTable
    columns: list[int]  # the positions of its references among the batch's columns
    # For each row of the table's entries: where a resident page starts in the source, or else the
    # address at which the device can read the page. If that is not the host's, it is staged.
    places: Refs | None
    is_resident: bool


class Packer(Protocol):
    """The modules `native.packer` and `reference.packer`. `kinds` has a bit for each Kind.

    Both functions write to `page` from `start` on, and say where they ended. If that is past the
    end of `page`, it is the size to try again with.
    """

    def gather(
        self,
        table: PageTable,
        refs: Refs,
        kinds: int,
        expand: Expand,
        page: NDArray[np.uint8],
        start: int,
        /,
    ) -> tuple[Refs, int]:
        """Returns the new references and the end. Records of other kinds are made raw."""

    def plan(
        self,
        columns: list[Selectable],
        index: Index | None,
        sources: list[Source],
        outs: list[int],
        kinds: int,
        origin: int,
        page: NDArray[np.uint8],
        start: int,
        /,
    ) -> Plan:
        """Plans that `columns[c][index]` be written at `outs[c]`. See Note [Plans].

        `origin` is the landing tensor's address, if `outs` and resident places are addresses too.
        If it is 0 they are offsets in their own tensors.
        """


def as_bytes(columns: list[Selectable], index: Index | None, sources: list[Source]) -> list[Array]:
    """The selected rows of each column, flat: int64 references, or a plain column's bytes."""
    compressed = {c for source in sources for c in source.columns}
    arrays = columns if index is None else take(columns, index)
    flat = [np.ascontiguousarray(array).ravel() for array in arrays]
    return [
        np.array(a, np.int64) if c in compressed else a.view(np.uint8) for c, a in enumerate(flat)
    ]


def kind_bits(*codecs: str) -> int:
    """A bit for each kind of record that these codecs write."""
    return sum(1 << kind for kind in Kind if KINDS[kind].codec in codecs)
