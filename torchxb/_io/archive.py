"""A tree of JSON values and arrays as a zip file. docs/format.md has the bytes.

Arrays go from their own memory to the file and back with no copy in between. Nothing that is read
is believed: every size is compared with the file before anything is allocated for it.
"""

import io
import json
import math
import os
import secrets
import shutil
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from zlib_ng.zlib_ng import crc32  # zlib's own would take a third of a load

from torchxb._core.errors import FormatError
from torchxb._core.stats import format_bytes
from torchxb_kernels.interface import Array

FORMAT_VERSION = 2
FilePath: TypeAlias = str | os.PathLike[str]

_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 1 << 21  # parsed, JSON can take thirty times its size
_CHUNK_BYTES = 1 << 18  # stays in the cache between the copy and the checksum
_MIN_PIECE_BYTES = 256
_DTYPES = {np.dtype(code).newbyteorder("<").str for code in "?bhiqBHIQefdFD"}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and the extra field
_SEAL = b"torchxb %08x"
_SEAL_BYTES = len(_SEAL % 0)
_END_RECORD_BYTES = 22


class Padded(NamedTuple):
    """An array that is zeros after its first `rows`, which are all that a file holds of it."""

    array: Array
    rows: int


def write(path: FilePath, tree: dict[str, Any]) -> None:
    """Replaces `path` in one step, or raises and leaves it as it was.

    A list of byte arrays, all of one length but for a shorter last one, is stored as one array.
    """
    arrays: list[tuple[dict[str, Any], list[Array]]] = []
    content = _without_arrays(tree, [], arrays)
    manifest = {"torchxb": FORMAT_VERSION, "content": content, "arrays": [a for a, _ in arrays]}
    text = json.dumps(manifest, allow_nan=False).encode()
    if len(text) > _MAX_MANIFEST_BYTES:
        raise ValueError(f"too many fields to save: they take {len(text):,} bytes to describe")
    with _replacing(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = _SEAL % 0
            archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
            for number, (_, parts) in enumerate(arrays):
                info = zipfile.ZipInfo(f"arrays/{number}")
                info.file_size = sum(part.nbytes for part in parts)  # decides on zip64
                with archive.open(info, "w") as member:
                    for part in parts:
                        for chunk in _chunks(np.ascontiguousarray(part)):
                            member.write(chunk)
        seal = _seal(file, _locate(file, archive))
        file.seek(-_SEAL_BYTES, os.SEEK_END)
        file.write(seal)


def read(path: FilePath) -> dict[str, Any]:
    """The tree that `write` was given. Raises FormatError unless all of the file is as written."""
    with _BoundedReader(io.FileIO(path)) as file, refusing_damage():
        _check_signature(file.read(4))
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise FormatError(f"the file is cut short or damaged: {error}") from None
        members = _locate(file, archive)
        manifest = _read_manifest(file, members)
        _check_seal(file, members, archive.comment)
        if len(members) != len(manifest["arrays"]) + 1:
            raise ValueError("the manifest and the archive list different arrays")
        tree = dict(manifest["content"])
        for number, entry in enumerate(manifest["arrays"]):
            *keys, last = entry["at"]
            parent: Any = tree
            for key in keys:
                parent = parent[key]
            if not isinstance(parent, (dict, list)) or parent[last] is not None:
                raise ValueError(f"array {number} has no place")
            parent[last] = _read_array(file, members[f"arrays/{number}"], entry)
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
def refusing_damage() -> Iterator[None]:
    """Turns whatever impossible contents lead to into FormatError."""
    try:
        yield
    except FormatError:
        raise
    except KeyError as error:
        raise FormatError(f"the saved buffer is damaged: it lacks {error}") from error
    except MemoryError as error:
        raise FormatError(f"the saved buffer is damaged, or too large here: {error}") from error
    except _SIGNS_OF_DAMAGE as error:
        raise FormatError(f"the saved buffer is damaged: {error}") from error


_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, IndexError),
    *(RecursionError, TypeError, ValueError),
)


class _Member(NamedTuple):
    name: str
    start: int
    size: int
    crc: int


class _BoundedReader(io.BufferedReader):
    """zipfile reads, in one call, as much directory as the file claims to have."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > 2 * _MAX_MANIFEST_BYTES:
            raise FormatError("the file is damaged: its directory is too large")
        return super().read(size)


def _without_arrays(node: Any, at: list[Any], arrays: list[Any]) -> Any:
    """`node` with None for each array, which joins `arrays` as its description and its parts."""
    parts = [node]
    more: dict[str, Any] = {}
    if isinstance(node, Padded):
        parts, more = [node.array[: node.rows]], {"length": len(node.array)}
    elif isinstance(node, list) and node and isinstance(node[0], np.ndarray):
        parts = node
        more = {"shape": [sum(map(len, node))], "piece": max(len(node[0]), _MIN_PIECE_BYTES)}
    elif isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            raise TypeError(f"only string keys can be saved, not {list(node)}")
        return {key: _without_arrays(value, [*at, key], arrays) for key, value in node.items()}
    elif isinstance(node, (list, tuple)):
        return [_without_arrays(value, [*at, index], arrays) for index, value in enumerate(node)]
    elif not isinstance(node, np.ndarray):
        return node.item() if isinstance(node, np.generic) else node
    dtype = parts[0].dtype.str
    if dtype not in _DTYPES:
        raise TypeError(f"cannot save {'/'.join(map(str, at))}: its dtype is {parts[0].dtype}")
    arrays.append(({"at": at, "dtype": dtype, "shape": parts[0].shape} | more, parts))
    return None


def _chunks(array: Array) -> Iterator[memoryview]:
    data = array.reshape(-1).view(np.uint8).data
    return (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))


@contextmanager
def _replacing(path: FilePath) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        kind = IsADirectoryError if target.is_dir() else OSError
        raise kind(f"cannot save to {os.fspath(path)!r}: it is not a regular file")
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        file = partial.open("xb+")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            yield file
            if target.exists():  # a power cut must then leave one of the two whole
                shutil.copymode(target, partial)
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _check_signature(start: bytes) -> None:
    if start.startswith(b"\x80"):
        raise FormatError(
            "the file is a pickle, which load() never runs. If you trust it, read it with "
            "pickle or SB3's load_replay_buffer()"
        )
    if start != b"PK\x03\x04":
        cause = "it is cut short" if len(start) < 4 else "it is not a zip archive"
        raise FormatError(f"the file is not a saved torchxb buffer: {cause}")


def _locate(file: BinaryIO, archive: zipfile.ZipFile) -> dict[str, _Member]:
    """Where each member's bytes are. They lie in order and apart, so none counts twice."""
    infos = archive.infolist()
    if _MANIFEST not in archive.namelist():
        raise FormatError(f"the file is not a saved torchxb buffer: it has no {_MANIFEST}")
    members, end, file_bytes = {}, 0, file.seek(0, os.SEEK_END)
    for info in (info for info in infos if not info.is_dir()):  # zip tools add folders
        if info.compress_type != zipfile.ZIP_STORED:
            raise FormatError(f"the file was changed: {info.filename} is compressed a second time")
        if info.filename in members or not end <= info.header_offset <= file_bytes - 30:
            raise FormatError(f"the file is damaged: {info.filename} is out of place")
        file.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        start = file.tell() + sum(lengths)
        end = start + info.file_size
        if end > file_bytes - _END_RECORD_BYTES:
            raise FormatError(f"the file is cut short or damaged: {info.filename} passes its end")
        members[info.filename] = _Member(info.filename, start, info.file_size, info.CRC)
    return members


def _seal(file: BinaryIO, members: dict[str, _Member]) -> bytes:
    """A checksum of what zip's own leave out: the headers and the directory."""
    spans = [(member.start, member.size) for member in members.values()]
    crc = at = 0
    for start, size in (*spans, (file.seek(0, os.SEEK_END) - _SEAL_BYTES, 0)):
        file.seek(at)
        crc = crc32(file.read(max(start - at, 0)), crc)
        at = start + size
    return _SEAL % crc


def _check_seal(file: BinaryIO, members: dict[str, _Member], comment: bytes) -> None:
    """An archive that a zip tool rebuilt has no comment, and its members' checksums must do."""
    file.seek(-_END_RECORD_BYTES, os.SEEK_END)
    end = file.read(_END_RECORD_BYTES)
    is_rebuilt = not comment and end.startswith(b"PK\x05\x06") and end.endswith(b"\0\0")
    if not is_rebuilt and end[-_SEAL_BYTES:] != _seal(file, members):
        raise FormatError("the file is cut short or changed: its directory fails its checksum")


def _read_manifest(file: BinaryIO, members: dict[str, _Member]) -> dict[str, Any]:
    member = members[_MANIFEST]
    if member.size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest takes {format_bytes(member.size)}, which is too large")
    text = np.empty(member.size, np.uint8)
    _fill(file, member, [text])
    manifest: dict[str, Any] = json.loads(text.tobytes())
    check_version(manifest.get("torchxb"))
    return manifest


def _read_array(file: BinaryIO, member: _Member, entry: dict[str, Any]) -> Any:
    shape = entry["shape"]
    if entry["dtype"] not in _DTYPES or len(shape) > 64 or not all(type(n) is int for n in shape):
        raise ValueError(f"{member.name} has an impossible dtype or shape")
    dtype = np.dtype(np.dtype(entry["dtype"]).name)
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != member.size:
        raise ValueError(f"{member.name} has {member.size:,} bytes, which do not fit its shape")
    result: Any
    if "piece" in entry:
        if entry["piece"] < _MIN_PIECE_BYTES:
            raise ValueError(f"{member.name} is cut into impossible pieces")
        starts = range(0, member.size, entry["piece"])
        result = parts = [np.empty(min(starts.step, member.size - at), np.uint8) for at in starts]
    elif "length" in entry:
        if entry["length"] < shape[0]:
            raise ValueError(f"{member.name} has more rows than room for them")
        result = Padded(np.zeros([entry["length"], *shape[1:]], dtype), shape[0])
        parts = [result.array[: result.rows]]
    else:
        result = np.empty(shape, dtype)
        parts = [result]
    _fill(file, member, parts)
    return result


def _fill(file: Any, member: _Member, parts: list[Array]) -> None:
    file.seek(member.start)
    crc = 0
    for part in parts:
        for chunk in _chunks(part):
            if file.readinto(chunk) != len(chunk):
                raise FormatError(f"the file is cut short, within {member.name}")
            crc = crc32(chunk, crc)
    if crc != member.crc:
        raise FormatError(f"the file was changed or damaged: {member.name} fails its checksum")
