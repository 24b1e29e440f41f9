"""The zip container: members stored without compression, and a checksum over every byte.

Python's `zipfile` is not used, because it replaces what a signal handler raises with errors of its
own: a KeyboardInterrupt while it writes, and a TimeoutError while it reads.
"""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32  # With zlib's own, checksums would take a third of a load.

from torchxb._core.errors import FormatError

_MAX_DIRECTORY_BYTES = 1 << 22
_SEAL = b"torchxb %08x"  # The archive's comment: a checksum of the headers and the directory.
_SEAL_BYTES = len(_SEAL % 0)

# The records of PKWARE's APPNOTE.TXT, section 4.3. Sizes and offsets always go in zip64's fields.
_LOCAL_HEADER = struct.Struct("<4sH4xHH3IHH")
_LOCAL_EXTRA = struct.Struct("<HHQQ")
_PADDING_EXTRA = struct.Struct("<HHH")  # As Android's zipalign writes it, with zeros after it.
_DIRECTORY_ENTRY = struct.Struct("<4sHH4xHH3IHH10xI")
_ENTRY_AS_READ = struct.Struct("<4s6xH4x3I3H8xI")  # With the fields that other writers may set.
_DIRECTORY_EXTRA = struct.Struct("<HHQQQ")
_ZIP64_END = struct.Struct("<4sQHH8x4Q")
_ZIP64_LOCATOR = struct.Struct("<4s4xQI")
_END = struct.Struct("<4s4xHHIIH")
_MAX_END_BYTES = _ZIP64_END.size + _ZIP64_LOCATOR.size + _END.size + 0xFFFF  # with any comment
_ALIGNMENT = 64  # Of each member's bytes in the file, so that they can be mapped as arrays.
_VERSION = 45  # The first with zip64.
_MIDNIGHT_1980 = 0, 0x21  # A fixed time, so that the same buffer gives the same file.
_SEE_ZIP64 = 0xFFFFFFFF


class Member(NamedTuple):
    name: str
    start: int  # The offset of its bytes in the file.
    size: int
    crc: int


class _Entry(NamedTuple):
    """A member as the directory describes it."""

    name: str
    header: int  # The offset of its local header.
    size: int
    crc: int
    is_compressed: bool


def write(file: io.FileIO, members: Iterable[tuple[str, Iterable[memoryview]]]) -> None:
    """Writes an archive to an empty file. Each member is a name, and its bytes in chunks."""
    directory, seal, count, at = bytearray(), 0, 0, 0
    for text, chunks in members:
        name, crc = text.encode("ascii"), 0
        unpadded = at + _LOCAL_HEADER.size + len(name) + _LOCAL_EXTRA.size + _PADDING_EXTRA.size
        zeros = -unpadded % _ALIGNMENT
        start = end = unpadded + zeros
        for chunk in chunks:
            crc, end = crc32(chunk, crc), _write_at(file, end, chunk)
        sizes = end - start, end - start
        facts = *_MIDNIGHT_1980, crc, _SEE_ZIP64, _SEE_ZIP64, len(name)
        extra = _LOCAL_EXTRA.pack(1, _LOCAL_EXTRA.size - 4, *sizes)
        extra += _PADDING_EXTRA.pack(0xD935, 2 + zeros, _ALIGNMENT) + bytes(zeros)
        header = _LOCAL_HEADER.pack(b"PK\3\4", _VERSION, *facts, len(extra)) + name + extra
        _write_at(file, at, header)
        directory += _DIRECTORY_ENTRY.pack(
            b"PK\1\2", _VERSION, _VERSION, *facts, _DIRECTORY_EXTRA.size, _SEE_ZIP64
        )
        directory += name + _DIRECTORY_EXTRA.pack(1, _DIRECTORY_EXTRA.size - 4, *sizes, at)
        seal, count, at = crc32(header, seal), count + 1, end
    size, short_count = len(directory), min(count, 0xFFFF)
    directory += _ZIP64_END.pack(
        b"PK\6\6", _ZIP64_END.size - 12, _VERSION, _VERSION, count, count, size, at
    )
    directory += _ZIP64_LOCATOR.pack(b"PK\6\7", at + size, 1)
    directory += _END.pack(b"PK\5\6", short_count, short_count, size, _SEE_ZIP64, _SEAL_BYTES)
    _write_at(file, at, bytes(directory) + _SEAL % crc32(directory, seal))


def _write_at(file: io.FileIO, at: int, data: bytes | memoryview) -> int:
    """Returns the offset after the data."""
    file.seek(at)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    return at + len(data)


class Reader(io.BufferedReader):
    """An open archive. Its methods raise FormatError where the file is not as it was written."""

    def read(self, size: int | None = -1, /) -> bytes:
        # Sizes come from the file, and that many bytes would be allocated before the read.
        if size is not None and size > _MAX_DIRECTORY_BYTES:
            raise FormatError("the file is damaged: its directory is too large")
        return super().read(size)

    def members(self, required: str) -> dict[str, Member]:
        """Where each member's bytes are. They lie in order and apart, so none counts twice."""
        self._check_signature()
        try:
            entries = list(self._directory())
        except struct.error as error:
            raise FormatError(f"the file is cut short or damaged: {error}") from None
        if not any(entry.name == required for entry in entries):
            raise FormatError(f"the file is not a saved torchxb buffer: it has no {required}")
        members, end, file_bytes = {}, 0, self.seek(0, os.SEEK_END)
        for name, header, size, crc, is_compressed in entries:
            if name.endswith("/"):  # Zip tools add entries for folders.
                continue
            if is_compressed:
                raise FormatError(f"the file was changed: {name!r} is compressed a second time")
            if name in members or not end <= header <= file_bytes - _LOCAL_HEADER.size:
                raise FormatError(f"the file is damaged: {name!r} is out of place")
            self.seek(header)
            *_, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(self.read(_LOCAL_HEADER.size))
            start = self.tell() + name_bytes + extra_bytes
            end = start + size
            if end > file_bytes - _END.size:
                raise FormatError(f"the file is cut short or damaged: {name!r} passes its end")
            members[name] = Member(name, start, size, crc)
        return members

    def fill(self, member: Member, chunks: Iterable[memoryview]) -> None:
        """Reads a member into the chunks, whose lengths add up to its size."""
        self.seek(member.start)
        crc = 0
        for chunk in chunks:
            if self.readinto(chunk) != len(chunk):
                raise FormatError(f"the file is cut short, within {member.name}")
            crc = crc32(chunk, crc)
        if crc != member.crc:
            raise FormatError(f"the file was changed or damaged: {member.name} fails its checksum")

    def check(self, member: Member, chunk_bytes: int) -> None:
        """Reads a member only for its checksum."""
        scratch, starts = memoryview(bytearray(chunk_bytes)), range(0, member.size, chunk_bytes)
        self.fill(member, (scratch[: member.size - at] for at in starts))

    def check_seal(self, members: Iterable[Member]) -> None:
        """Checks the bytes between the members, which zip's own checksums leave out."""
        seal_start = self.seek(-_END.size, os.SEEK_END) + _END.size - _SEAL_BYTES
        end = self.read(_END.size)
        if end.startswith(b"PK\5\6") and end.endswith(b"\0\0"):
            return  # A zip tool has rebuilt the archive, and left out the comment.
        crc = at = 0
        for start, size in (*[(m.start, m.size) for m in members], (seal_start, 0)):
            self.seek(at)
            crc, at = crc32(self.read(max(start - at, 0)), crc), start + size
        if end[-_SEAL_BYTES:] != _SEAL % crc:
            raise FormatError("the file is cut short or changed: its directory fails its checksum")

    def _directory(self) -> Iterator[_Entry]:
        """Also reads what zip tools write. Raises struct.error for a record that is cut short."""
        tail_start = self.seek(max(self.seek(0, os.SEEK_END) - _MAX_END_BYTES, 0))
        tail = self.read()
        end = tail.rfind(b"PK\5\6", 0, max(len(tail) - _END.size + 4, 0))
        if end < 0:
            raise FormatError("the file is cut short or damaged: it has no directory")
        size = _END.unpack_from(tail, end)[3]
        zip64_end = end - _ZIP64_LOCATOR.size - _ZIP64_END.size
        if zip64_end >= 0 and tail.startswith(b"PK\6\7", end - _ZIP64_LOCATOR.size):
            end, size = zip64_end, _ZIP64_END.unpack_from(tail, zip64_end)[-2]
        self.seek(max(tail_start + end - size, 0))
        directory = io.BytesIO(self.read(size))
        while record := directory.read(_ENTRY_AS_READ.size):
            signature, method, crc, packed, size, *lengths, header = _ENTRY_AS_READ.unpack(record)
            if signature != b"PK\1\2":
                raise FormatError("the file is cut short or damaged: its directory is out of place")
            name, extra, _comment = map(directory.read, lengths)
            size, _, header = _widened([size, packed, header], extra)
            yield _Entry(name.decode(errors="replace"), header, size, crc, method != 0)

    def _check_signature(self) -> None:
        start = self.read(4)
        if start.startswith(b"\x80"):
            raise FormatError(
                "the file is a pickle, which load() never runs. If you trust it, read it with "
                "pickle or SB3's load_replay_buffer()"
            )
        if start != b"PK\3\4":
            cause = "it is cut short" if len(start) < 4 else "it is not a zip archive"
            raise FormatError(f"the file is not a saved torchxb buffer: {cause}")


def _widened(numbers: list[int], extra: bytes) -> list[int]:
    """Replaces each `_SEE_ZIP64` with the next number in zip64's extra field."""
    fields = io.BytesIO(extra)
    while _SEE_ZIP64 in numbers and (start := fields.read(4)):
        kind, size = struct.unpack("<HH", start)
        wide = io.BytesIO(fields.read(size))
        if kind == 1:
            return [struct.unpack("<Q", wide.read(8))[0] if n == _SEE_ZIP64 else n for n in numbers]
    return numbers
