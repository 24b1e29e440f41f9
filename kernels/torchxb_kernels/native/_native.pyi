from collections.abc import Callable, Sequence
from typing import Any

from torchxb_kernels.interface import (
    Appended,
    Array,
    Assignment,
    Expand,
    Refs,
    Rows,
)
from torchxb_kernels.selection import Index

# The Split of encoder.h: frames, axis, run, chunk, extents, strides.
_Split = tuple[int, int, int, int, tuple[int, ...], tuple[int, ...]]
# The Field of records.h: page entries, page shift, item bytes, item shape.
_Field = tuple[Refs, int, int, tuple[int, ...]]

def new_encoder(
    streams: int,
    item_bytes: int,
    page_bytes: int,
    reach: int,
    kind: int,
    compares_codecs: bool,
    image: tuple[int, int, int, int],
    compress_or_extend_filter: Callable[[bytes], bytes | None] | None,
    split: _Split,
    columns_apart: bool,
    filter_description: bytes | None,
    itemsize: int,
    count_threads: Callable[[], int],
    /,
) -> object: ...
def encode(
    encoder: object, arrays: list[Array], streams: Refs, head: int, /
) -> tuple[bytes, list[list[int]], int, int, int]: ...
def forget_before(encoder: object, floor: int, /) -> None: ...
def resume(encoder: object, head: int, key: tuple[Any, ...], /) -> None: ...
def relocate(encoder: object, copies: Refs, head: int, end: int, /) -> None: ...
def read(
    columns: list[Any],
    index: Index | None,
    fields: list[tuple[_Field, list[int], list[Array], bool, int]],
    expand: Expand,
    /,
) -> list[Array] | None: ...
def first_alike(field: _Field, refs: Refs, /) -> Refs: ...
def first_kind(field: _Field, refs: Any, /) -> int: ...
def forget_threads() -> None: ...
def link_zstd(*addresses: int) -> None: ...
def record_kinds() -> tuple[list[tuple[str, int, int]], int]: ...
def check(field: _Field, refs: Refs, span: int, expand: Expand, /) -> int: ...
def append(
    fields: list[Any],
    columns: list[Array],
    values: list[Any],
    at: Rows,
    any_shape: int,
    streams: Refs,
    cursor_updates: Sequence[Assignment],
    /,
) -> Appended: ...
def move(
    field: _Field, refs: Refs, head: int, shift: int, reach: int, outs: list[Array], known: Refs, /
) -> tuple[int, bytes]: ...
def fits(
    columns: list[Any], values: list[Any], at: Rows, any_shape: int, skipped: int, /
) -> bool: ...
def put(
    columns: list[Any],
    values: list[Any],
    at: Rows,
    any_shape: int,
    cursor_updates: Sequence[Assignment],
    /,
) -> bool: ...
def take(columns: list[Any], index: Index, /) -> list[Array] | None: ...
def draw(bit_generator: object, bound: int, count: int, /) -> Refs | None: ...
def gae(*arguments: Any) -> bool: ...
def is_aligned(array: Array, /) -> bool: ...
def instruction_sets() -> tuple[str, ...]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def gather(
    field: _Field,
    refs: Refs,
    kinds: int,
    expand: Expand,
    page: Array,
    start: int,
    gathered: Refs,
    /,
) -> int: ...
def plan(
    columns: list[Any],
    index: Index | None,
    sources: list[tuple[Any, ...]],
    outs: list[int],
    kinds: int,
    origin: int,
    page: Array,
    start: int,
    /,
) -> tuple[Any, ...] | None: ...
def tree_set(levels: list[Array], leaves: Refs, values: Array, /) -> None: ...
def tree_find(levels: list[Array], leaves: Refs, points: Array, /) -> None: ...
