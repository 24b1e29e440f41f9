"""Replaces a file in one step: writes a hidden, partial file beside it, and renames that.

A process that is killed cannot remove its partial file, so the next save to the same target does.
It spares the files of saves that are still running, each of which holds a lock on its own.
"""

import glob
import os
import secrets
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias
from zlib import crc32

if sys.platform != "win32":
    import fcntl

FilePath: TypeAlias = str | os.PathLike[str]

_NAME_LENGTH = 40  # How much of the target's name is kept, since a name has at most 255 bytes.
_RETRY_SECONDS = 0.01, 0.05, 0.2, 0.5, 1.0, 2.0


def replace_file(path: FilePath, write: Callable[[IO[bytes]], None]) -> None:
    """Puts what `write` writes at `path`, or raises and leaves `path` as it was."""
    target = _target(path)
    prefix = f".{target.name[:_NAME_LENGTH]}.{crc32(os.fsencode(target.name)):08x}."
    for abandoned in target.parent.glob(f"{glob.escape(prefix)}*.partial"):
        _remove_unless_in_use(abandoned)
    new = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    try:
        with _create_locked(new, 0o600 if target.exists() else 0o666, path) as file:
            write(file)
            file.flush()
            # Waiting for the disk triples a save's time, so it is done only if a file is at stake.
            if is_replacing := target.exists():
                _copy_permissions(target, new)
                _flush(file.fileno())
            if sys.platform == "win32":  # It cannot rename an open file.
                file.close()
            _rename(new, target)
    finally:
        new.unlink(missing_ok=True)
    if is_replacing:
        _flush_folder(target.parent)


def flush_file(path: FilePath) -> None:
    """Waits until a new file is on the disk, for a caller that will then remove an older one."""
    with open(path, "r+b") as file:
        _flush(file.fileno())
    _flush_folder(Path(path).parent)


def _target(path: FilePath) -> Path:
    """The file that `path` names, once `~` is expanded and links are followed."""
    text = os.path.expanduser(os.fsdecode(path))
    target = Path(os.path.realpath(text))
    if os.path.basename(text) in ("", ".", "..") or target.is_dir():
        raise IsADirectoryError(f"cannot save to {text!r}: it names a folder, so add a file name")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {text!r}: it is not a regular file")
    return target


def _create_locked(new: Path, mode: int, name_in_errors: FilePath) -> IO[bytes]:
    while True:
        try:
            file = open(new, "x+b", opener=partial(os.open, mode=mode))  # noqa: SIM115
        except OSError as error:
            error.filename = os.fspath(name_in_errors)
            raise
        if sys.platform != "win32":
            with suppress(OSError):  # Where there are no locks, no other save removes the file.
                fcntl.flock(file, fcntl.LOCK_EX)
        if new.exists():
            return file
        file.close()  # Another save removed it before it was locked.


def _remove_unless_in_use(path: Path) -> None:
    with suppress(OSError):
        if sys.platform == "win32":  # It refuses by itself to remove a file that is open.
            path.unlink()
        else:
            with open(path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _copy_permissions(target: Path, new: Path) -> None:
    with suppress(FileNotFoundError):
        old = target.stat()
        mode = stat.S_IMODE(old.st_mode)
        if sys.platform != "win32" and old.st_gid != new.stat().st_gid:
            try:
                os.chown(new, -1, old.st_gid)
            except OSError:  # The rights of the target's group must not go to another group.
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        new.chmod(mode)


def _flush(descriptor: int) -> None:
    """Waits until the bytes are on the disk, so that a power cut leaves one whole file."""
    if sys.platform != "win32" and (request := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with suppress(OSError):  # Not every file system of macOS has it.
            fcntl.fcntl(descriptor, request)  # On macOS, fsync stops at the drive's cache.
            return
    os.fsync(descriptor)


def _flush_folder(folder: Path) -> None:
    """Makes a rename survive a power cut, on systems where a folder can be flushed."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _rename(new: Path, target: Path) -> None:
    """If the target cannot be replaced, keeps the new file under a name that the error gives."""
    try:
        for seconds in _RETRY_SECONDS:
            # Windows refuses while another process, such as a virus scanner, has either file open.
            with suppress(PermissionError):
                return os.replace(new, target)
            time.sleep(seconds)
        os.replace(new, target)
    except OSError as error:
        kept = target.with_name(f"{target.name[:_NAME_LENGTH]}.{secrets.token_hex(4)}.unsaved")
        new.rename(kept)
        problem = f"cannot replace {target}: {error.strerror}. The new save is whole, in {kept}"
        raise type(error)(error.errno, problem) from error
