"""A tree of JSON values and arrays as a zip file. docs/format.md has the bytes.

Arrays go from their own memory to the file and back with no copy in between. A file is not trusted:
every size is compared with the file's own before anything is allocated for it.
"""

import inspect
import io
import json
import math
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any, NamedTuple

import numpy as np

from torchxb._core.errors import FormatError
from torchxb._core.stats import format_bytes
from torchxb._io import zip_file
from torchxb._io.atomic import FilePath, replace_file
from torchxb._io.mapped import MappedFile
from torchxb_kernels.interface import Array

FORMAT_VERSION = 2

_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 1 << 21  # Once parsed, JSON can take thirty times its size.
_CHUNK_BYTES = 1 << 18  # Small enough to stay in the cache between the copy and the checksum.
_MIN_PIECE_BYTES = 256
_DTYPES = {np.dtype(code).newbyteorder("<").str for code in "?bhiqBHIQefdFD"}


class Padded(NamedTuple):
    """An array that is zeros after its first `rows`. A file holds only those, and at least one.

    Its length must also stand at the top of the tree, as a capacity does. `read` tells by that
    whether an array too large for this machine is real, or is damage.
    """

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

    def members() -> Iterator[tuple[str, Iterable[memoryview]]]:
        yield _MANIFEST, [memoryview(text)]
        for number, (_, parts) in enumerate(arrays):
            yield f"arrays/{number}", _chunks(map(np.ascontiguousarray, parts))

    replace_file(path, lambda file: zip_file.write(file, members()))


def read(path: FilePath, mmap: bool = False) -> dict[str, Any]:
    """The tree that `write` was given. Raises FormatError unless all of the file is as written.

    With `mmap`, lists of byte arrays are read-only views of the file, and padded arrays are mapped
    so that writes to them stay in memory.
    """
    path = os.path.expanduser(path)
    with zip_file.Reader(io.FileIO(path)) as file, refusing_damage():
        members = file.members(required=_MANIFEST)
        manifest = _read_manifest(file, members[_MANIFEST])
        file.check_seal(members.values())
        if len(members) != len(manifest["arrays"]) + 1:
            raise ValueError("the manifest and the archive list different arrays")
        mapped = MappedFile.of(file.fileno(), path) if mmap else None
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
            parent[last] = _read_array(file, mapped, member, entry, stated_lengths)
        return tree


def is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype.str in _DTYPES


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

    People delete a file that raises FormatError. So MemoryError is not one of them, nor is
    anything that a signal handler raised, even if other code has since wrapped it.
    """
    earlier = sys.exception()
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        link: BaseException | None = error
        while link is not None and link is not earlier:
            if _is_from_signal_handler(link):
                raise link from link.__cause__
            link = link.__context__
        if isinstance(error, FormatError):
            raise
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"{subject} damaged: {fault}") from error


_SIGNS_OF_DAMAGE = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(RecursionError, TypeError, ValueError),
)


def _is_from_signal_handler(error: BaseException) -> bool:
    """Whether the traceback passes through a handler.

    One that is a plain function or method, and still installed, is known by its code. Any other is
    known by its arguments: Python passes a handler the frame that it interrupts.
    """
    installed = [getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()]
    for frame, _ in walk_tb(error.__traceback__):
        given = inspect.getargvalues(frame)
        named, rest = map(given.locals.get, given.args), given.locals.get(given.varargs or "")
        arguments = [*named, *(rest if type(rest) is tuple else ())]
        has_caller = frame.f_back and any(argument is frame.f_back for argument in arguments)
        if has_caller or frame.f_code in installed:
            return True
    return False


def _without_arrays(node: Any, at: list[Any], arrays: list[Any]) -> Any:
    """Copies `node` with None for each array, and appends its entry and parts to `arrays`."""
    parts = [node]
    more: dict[str, Any] = {}
    if isinstance(node, Padded):
        parts, more = [node.array[: max(node.rows, 1)]], {"length": len(node.array)}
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
    if not is_storable(parts[0].dtype):
        raise TypeError(f"cannot save {'/'.join(map(str, at))}: its dtype is {parts[0].dtype}")
    arrays.append(({"at": at, "dtype": parts[0].dtype.str, "shape": parts[0].shape} | more, parts))
    return None


def _chunks(parts: Iterable[Array]) -> Iterator[memoryview]:
    for part in parts:
        data = part.reshape(-1).view(np.uint8).data
        for at in range(0, len(data), _CHUNK_BYTES):
            yield data[at : at + _CHUNK_BYTES]


def _read_manifest(file: zip_file.Reader, member: zip_file.Member) -> dict[str, Any]:
    if member.size > _MAX_MANIFEST_BYTES:
        raise ValueError(f"its manifest takes {format_bytes(member.size)}, which is too large")
    text = bytearray(member.size)
    file.fill(member, [memoryview(text)])
    manifest: dict[str, Any] = json.loads(text)
    check_version(manifest.get("torchxb"))
    return manifest


def _read_array(
    file: zip_file.Reader,
    mapped: MappedFile | None,
    member: zip_file.Member,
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
    if "piece" in entry:
        if entry["piece"] < _MIN_PIECE_BYTES:
            raise ValueError(f"{member.name} is cut into impossible pieces")
        starts = range(0, member.size, entry["piece"])
        if mapped is not None:
            file.check(member, _CHUNK_BYTES)
            data = mapped.array()[member.start : member.start + member.size]
            return [data[at : at + starts.step] for at in starts]
        result = parts = [np.empty(min(starts.step, member.size - at), np.uint8) for at in starts]
    elif "length" in entry:
        if entry["length"] < shape[0]:
            raise ValueError(f"{member.name} has more rows than room for them")
        whole = entry["length"], *shape[1:]
        try:
            if mapped is not None:
                file.check(member, _CHUNK_BYTES)
                column = mapped.column(file.fileno(), member.start, member.size, whole, dtype)
                return Padded(column, shape[0])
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
