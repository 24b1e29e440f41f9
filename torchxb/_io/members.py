"""The zip container: members that are stored as they are and aligned, and a checksum of the rest.

`zipfile` makes and parses the headers. The members' bytes do not pass through it, so that they are
not copied on their way, and get a faster checksum.
"""

import io
import os
import struct
import zipfile
from collections.abc import Iterable
from typing import IO, NamedTuple

from zlib_ng.zlib_ng import crc32  # With zlib's own, checksums would take a third of a load.

from torchxb._core.errors import FormatError

_MAX_DIRECTORY_BYTES = 1 << 22
_ALIGNMENT = 64  # Each member's bytes start at a multiple of this, so that they can be mapped.
_PADDING = struct.Struct("<HHH")  # An extra field as Android's zipalign writes it. Zeros follow.
_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the name and extra fields.
_SEAL = b"torchxb %08x"  # The archive's comment: a checksum of the headers and the directory.
_SEAL_BYTES = len(_SEAL % 0)
_END_BYTES = 22  # The size of the last record of an archive that has no comment.


class Member(NamedTuple):
    name: str
    start: int  # The offset of its bytes in the file.
    size: int
    crc: int

    def require_checksum(self, crc: int) -> None:
        if crc != self.crc:
            raise FormatError(f"the file was changed or damaged: {self.name} fails its checksum")


class _Directory(zipfile.ZipFile):
    # ZipFile's finalizer is Python code, and a Ctrl-C that lands in a finalizer is lost.
    __del__ = staticmethod(bool)  # type: ignore[assignment]


def write_members(file: IO[bytes], contents: Iterable[tuple[str, Iterable[memoryview]]]) -> None:
    """Writes an archive to an empty file. Each member is a name, and its bytes in chunks."""
    infos, members = [], []
    for name, chunks in contents:
        info = zipfile.ZipInfo(name)  # Its date is fixed, so the same buffer gives the same file.
        info.header_offset, info.CRC, info.external_attr = file.tell(), 0, 0o644 << 16
        zeros = -(file.tell() + len(info.FileHeader(zip64=True)) + _PADDING.size) % _ALIGNMENT
        info.extra = _PADDING.pack(0xD935, 2 + zeros, _ALIGNMENT) + bytes(zeros)
        start = file.seek(len(info.FileHeader(zip64=True)), os.SEEK_CUR)
        for chunk in chunks:
            info.CRC = crc32(chunk, info.CRC)
            file.write(chunk)
        info.file_size = info.compress_size = file.tell() - start
        file.seek(info.header_offset)
        file.write(info.FileHeader(zip64=True))
        file.seek(start + info.file_size)
        info.extra = b""  # The directory needs no padding.
        infos.append(info)
        members.append(Member(name, start, info.file_size, info.CRC))
    with _Directory(file, "w") as directory:
        directory.filelist, directory.comment = infos, bytes(_SEAL_BYTES)
    file.write(_seal(file, members))


def _seal(file: IO[bytes], members: Iterable[Member]) -> bytes:
    """The comment that an archive should have. The file is left at the place for it."""
    crc = at = 0
    seal_start = file.seek(-_SEAL_BYTES, os.SEEK_END)
    for start, size in (*[(m.start, m.size) for m in members], (seal_start, 0)):
        file.seek(at)
        crc, at = crc32(file.read(max(start - at, 0)), crc), start + size
    return _SEAL % crc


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
            infos = [info for info in _Directory(self).infolist() if not info.is_dir()]
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise FormatError(f"the file is cut short or damaged: {error}") from error
        if not any(info.filename == required for info in infos):
            raise FormatError(f"the file is not a saved torchxb buffer: it has no {required}")
        members, end, file_bytes = {}, 0, self.seek(0, os.SEEK_END)
        for info in infos:
            name, header = info.filename, info.header_offset
            if info.compress_type != zipfile.ZIP_STORED:
                raise FormatError(f"the file was changed: {name!r} is compressed a second time")
            if name in members or not end <= header <= file_bytes - _LOCAL_HEADER.size:
                raise FormatError(f"the file is damaged: {name!r} is out of place")
            self.seek(header)
            start = sum(_LOCAL_HEADER.unpack(self.read(_LOCAL_HEADER.size))) + self.tell()
            end = start + info.file_size
            if end > file_bytes - _END_BYTES:
                raise FormatError(f"the file is cut short or damaged: {name!r} passes its end")
            members[name] = Member(name, start, info.file_size, info.CRC)
        return members

    def fill(self, member: Member, chunks: Iterable[memoryview]) -> None:
        """Reads a member into the chunks, whose lengths add up to its size."""
        self.seek(member.start)
        crc = 0
        for chunk in chunks:
            if self.readinto(chunk) != len(chunk):
                raise FormatError(f"the file is cut short, within {member.name}")
            crc = crc32(chunk, crc)
        member.require_checksum(crc)

    def check_seal(self, members: Iterable[Member]) -> None:
        """Checks the bytes between the members, which zip's own checksums leave out."""
        self.seek(-_END_BYTES, os.SEEK_END)
        end = self.read(_END_BYTES)
        if end.startswith(b"PK\5\6") and end.endswith(b"\0\0"):
            return  # A zip tool has rebuilt the archive, and left out the comment.
        if end[-_SEAL_BYTES:] != _seal(self, members):
            raise FormatError("the file is cut short or changed: its directory fails its checksum")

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
