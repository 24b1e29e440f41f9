"""A tree of JSON values and arrays as a zip file. docs/format.md has the bytes.

Arrays go from their own memory to the file and back with no copy in between. A file is not trusted:
every size is compared with the file's own before anything is allocated for it.
"""

import io
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from torchxb._core.errors import FormatError
from torchxb._core.stats import format_bytes
from torchxb._io.atomic import FilePath, replace_file
from torchxb._io.mapped import MappedFile, MappedPieces
from torchxb._io.members import Member, Reader, write_members
from torchxb_kernels.interface import Array

FORMAT_VERSION = 3

_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 1 << 21  # Once parsed, JSON can take thirty times its size.
_CHUNK_BYTES = 1 << 18  # Small enough to stay in the cache between the copy and the checksum.
_MIN_PIECE_BYTES = 256
_DTYPES = {np.dtype(code).newbyteorder("<").str for code in "?bhiqBHIQefdFD"}
_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(RecursionError, TypeError, ValueError),
)


class Padded(NamedTuple):
    """An array that is zeros after its first `rows`. A file holds only those, and at least one.

    Its length must also stand at the top of the tree, as a capacity does. `read` tells by that
    whether an array too large for this machine is real, or is damage.
    """

    array: Array
    rows: int


class Streamed(NamedTuple):
    """An array that is made a part at a time, while it is written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    parts: Iterable[Array]
    length: int | None = None  # With this it is read back as a `Padded` of that length.
    piece: int | None = None  # With this it is read back as a list of byte arrays of that size.

    def joined(self) -> Array:
        whole, at = np.empty(self.shape, self.dtype), 0
        for part in self.parts:
            whole[at : at + len(part)] = part
            at += len(part)
        return whole


def write(path: FilePath, tree: dict[str, Any]) -> None:
    """Replaces `path` in one step, or raises and leaves it as it was."""
    replace_file(path, lambda file: write_to(file, tree))


def write_to(file: IO[bytes], tree: dict[str, Any]) -> None:
    """Writes to an empty file that can also be read, such as an `io.BytesIO`.

    A list of byte arrays, all of one length but for a shorter last one, is stored as one array.
    A function stands for its result. It is called before any array is written.
    """
    arrays: list[tuple[dict[str, Any], Iterable[Array]]] = []
    content = _without_arrays(tree, [], arrays)
    manifest = {"torchxb": FORMAT_VERSION, "content": content, "arrays": [a for a, _ in arrays]}
    text = json.dumps(manifest, allow_nan=False).encode()
    if len(text) > _MAX_MANIFEST_BYTES:
        raise ValueError(f"too many fields to save: they take {len(text):,} bytes to describe")

    def members() -> Iterator[tuple[str, Iterable[memoryview]]]:
        yield _MANIFEST, [memoryview(text)]
        for number, (_, parts) in enumerate(arrays):
            yield f"arrays/{number}", _chunks(map(np.ascontiguousarray, parts))

    write_members(file, members())


def read(source: FilePath | io.BytesIO, mmap: bool = False, verify: bool = True) -> dict[str, Any]:
    """The tree that `write` was given. Raises FormatError unless all of the file is as written.

    With `mmap`, lists of byte arrays are `MappedPieces`, and padded arrays are mapped so that
    writes to them stay in memory. Without `verify`, the checksums of those two kinds are skipped.
    """
    raw: Any = source if isinstance(source, io.BytesIO) else io.FileIO(os.path.expanduser(source))
    with Reader(raw) as file, refusing_damage():
        members = file.members(required=_MANIFEST)
        manifest = _read_manifest(file, members[_MANIFEST])
        file.check_seal(members.values())
        if len(members) != len(manifest["arrays"]) + 1:
            raise ValueError("the manifest and the archive list different arrays")
        mapped = MappedFile.of(file.fileno(), file.name) if mmap else None
        tree = dict(manifest["content"])
        stated_lengths = [value for value in tree.values() if type(value) is int]
        for number, entry in enumerate(manifest["arrays"]):
            *keys, last = entry["at"]
            parent: Any = tree
            for key in keys:
                parent = parent[key]
            if not isinstance(parent, (dict, list)) or parent[last] is not None:
                raise ValueError(f"array {number} has no place")
            member = members[f"arrays/{number}"]
            parent[last] = _read_array(file, mapped, verify, member, entry, stated_lengths)
        return tree


def check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise FormatError("this is not a saved torchxb buffer: it has no format version")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"this buffer was saved in the newer format {version}, and this release of torchxb "
            f"reads formats up to {FORMAT_VERSION}: upgrade torchxb"
        )


@contextmanager
def refusing_damage(subject: str = "the saved buffer is") -> Iterator[None]:
    """Turns the errors that impossible contents cause into FormatError.

    People delete a file that raises FormatError, so MemoryError and OSError are not among them.
    """
    try:
        yield
    except FormatError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{subject} damaged: {fault}") from error


def _without_arrays(node: Any, at: list[Any], arrays: list[Any]) -> Any:
    """Copies `node` with None for each array, and appends its entry and parts to `arrays`."""
    if callable(node):
        node = node()
    if isinstance(node, Padded):
        rows = node.array[: max(node.rows, 1)]
        node = Streamed(rows.dtype, rows.shape, [rows], length=len(node.array))
    elif isinstance(node, np.ndarray):
        node = Streamed(node.dtype, node.shape, [node])
    elif isinstance(node, list) and node and isinstance(node[0], np.ndarray):
        piece = max(len(node[0]), _MIN_PIECE_BYTES)
        node = Streamed(node[0].dtype, (sum(map(len, node)),), node, piece=piece)
    if isinstance(node, Streamed):
        if node.dtype.str not in _DTYPES:
            raise TypeError(f"cannot save {'/'.join(map(str, at))}: its dtype is {node.dtype}")
        entry = {"at": at, "dtype": node.dtype.str, "shape": node.shape}
        optional = {"length": node.length, "piece": node.piece}
        arrays.append((entry | {k: v for k, v in optional.items() if v is not None}, node.parts))
        return None
    if isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            raise TypeError(f"only string keys can be saved, not {list(node)}")
        return {key: _without_arrays(value, [*at, key], arrays) for key, value in node.items()}
    if isinstance(node, (list, tuple)):
        return [_without_arrays(value, [*at, index], arrays) for index, value in enumerate(node)]
    return node.item() if isinstance(node, np.generic) else node


def _chunks(parts: Iterable[Array]) -> Iterator[memoryview]:
    for part in parts:
        data = part.reshape(-1).view(np.uint8).data
        for at in range(0, len(data), _CHUNK_BYTES):
            yield data[at : at + _CHUNK_BYTES]


def _read_manifest(file: Reader, member: Member) -> dict[str, Any]:
    if member.size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest takes {format_bytes(member.size)}, which is too large")
    text = bytearray(member.size)
    file.fill(member, [memoryview(text)])
    manifest: dict[str, Any] = json.loads(text)
    check_version(manifest.get("torchxb"))
    return manifest


def _read_array(
    file: Reader,
    mapped: MappedFile | None,
    verify: bool,
    member: Member,
    entry: dict[str, Any],
    stated_lengths: list[int],
) -> Any:
    shape = entry["shape"]
    if entry["dtype"] not in _DTYPES or len(shape) > 64 or not all(type(n) is int for n in shape):
        raise ValueError(f"{member.name} has an impossible dtype or shape")
    dtype = np.dtype(np.dtype(entry["dtype"]).name)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != member.size:
        raise ValueError(f"{member.name} has {member.size:,} bytes, which do not fit its shape")
    result: Any
    data: Any = None if mapped is None else mapped.array()[member.start :][: member.size]
    if "piece" in entry:
        if entry["piece"] < _MIN_PIECE_BYTES:
            raise ValueError(f"{member.name} is cut into impossible pieces")
        starts = range(0, member.size, entry["piece"])
        if data is not None:
            pieces = MappedPieces(data[at : at + starts.step] for at in starts)
            pieces.to_verify = member if verify else None
            return pieces
        result = parts = [np.empty(min(starts.step, member.size - at), np.uint8) for at in starts]
    elif "length" in entry:
        if entry["length"] < shape[0]:
            raise ValueError(f"{member.name} has more rows than room for them")
        whole = entry["length"], *shape[1:]
        try:
            if mapped is not None:
                if verify:
                    member.require_checksum(crc32(data))
                return Padded(mapped.column(member.start, member.size, whole, dtype), shape[0])
            result = Padded(np.zeros(whole, dtype), shape[0])
        except MemoryError:
            if entry["length"] not in stated_lengths:
                raise ValueError(f"{member.name} has an impossible length") from None
            raise
        parts = [result.array[: result.rows]]
    else:
        result = np.empty(shape, dtype)
        parts = [result]
    file.fill(member, _chunks(parts))
    return result
