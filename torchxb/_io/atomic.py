"""Replaces a file in one step: writes a hidden, partial file beside it, and renames that.

Note [Abandoned partial files]
A process that is killed cannot remove its partial file, so each save removes those that it finds in
its folder. A save holds a lock on its own for as long as it runs, and the system drops that lock
when the process dies. Some cluster file systems keep locks within one machine, so a file is removed
only if this machine wrote it or it was meant for the same target. Its name says both.
"""

import io
import os
import platform
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias
from zlib import crc32

if sys.platform != "win32":
    import fcntl

FilePath: TypeAlias = str | os.PathLike[str]

_NAME_LENGTH = 40  # Of the target's name in a partial file's, which must stay under 255 bytes.
_RETRY_SECONDS = 0.01, 0.05, 0.2, 0.5, 1.0, 2.0
_SECONDS_TO_FINISH = 60  # From its last write, a save on Windows is over well within this.


def replace_file(path: FilePath, write: Callable[[io.FileIO], None]) -> None:
    """Puts what `write` writes at `path`, or raises and leaves `path` as it was."""
    target = _target(path)
    _remove_abandoned(target)
    # The list takes each file as it is opened, with no line between for a signal to interrupt.
    files: list[io.FileIO] = []
    partial, is_kept = target.with_name(_partial_name(target)), False
    try:
        while not files or not _lock(files[-1]):
            try:
                files.extend(map(io.FileIO, [partial], ["x"]))
            except OSError as error:
                if error.filename is not None:
                    error.filename = os.fspath(path)
                raise
        write(files[-1])
        # Waiting for the disk triples a save's time, so it is done only if a file is at stake.
        if is_replacing := target.exists():
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            _flush(files[-1].fileno())
        if sys.platform == "win32":  # It cannot rename an open file.
            files[-1].close()
        try:
            _rename(partial, target)
        except OSError as error:
            is_kept = _is_system_error(error) and partial.exists()
            if is_kept:
                raise _keep(partial, target, error) from error
            raise
    finally:
        for file in files:
            file.close()
        if not is_kept:
            partial.unlink(missing_ok=True)
    if is_replacing:
        _flush_folder(target.parent)


def flush_file(path: FilePath) -> None:
    """Puts a new file on the disk, for a caller that will then remove the one that it succeeds."""
    with io.FileIO(path, "r+") as file:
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


def _tag(text: str) -> str:
    return f"{crc32(os.fsencode(text)):08x}"


def _partial_name(target: Path) -> str:
    tags = f"torchxb-{_tag(target.name)}-{_tag(platform.node())}"
    return f".{target.name[:_NAME_LENGTH]}.{tags}.{secrets.token_hex(4)}.partial"


def _lock(file: io.FileIO) -> bool:
    """Marks a new partial file as in use. False if another save has already removed it."""
    if sys.platform != "win32":
        with _ignoring_system_errors():  # Where there are no locks, nobody removes the file.
            fcntl.flock(file, fcntl.LOCK_EX)
    return Path(os.fsdecode(file.name)).exists()


def _remove_abandoned(target: Path) -> None:
    """See Note [Abandoned partial files]."""
    tags = rf".*\.torchxb-({_tag(target.name)}-\w{{8}}|\w{{8}}-{_tag(platform.node())})"
    untagged = re.escape(target.name[:_NAME_LENGTH])  # As the release of format 1 named them.
    pattern = re.compile(rf"\.({tags}|{untagged})\.[0-9a-f]{{8}}\.partial", re.DOTALL)
    with _ignoring_system_errors():
        for name in filter(pattern.fullmatch, os.listdir(target.parent)):
            with _ignoring_system_errors():
                _remove_unless_in_use(target.with_name(name))


def _remove_unless_in_use(partial: Path) -> None:
    if sys.platform == "win32":  # It cannot remove an open file, but a save closes its own early.
        if time.time() - partial.stat().st_mtime > _SECONDS_TO_FINISH:
            partial.unlink()
    else:
        with io.FileIO(partial, "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def _flush(descriptor: int) -> None:
    """Waits until the bytes are on the disk, so that a power cut leaves one whole file."""
    if sys.platform != "win32" and (request := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        with _ignoring_system_errors():  # Not every file system of macOS has it.
            fcntl.fcntl(descriptor, request)  # There, fsync stops at the drive's cache.
            return
    os.fsync(descriptor)


def _flush_folder(folder: Path) -> None:
    """Makes the rename last too, where a folder can be opened and flushed."""
    with _ignoring_system_errors():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _rename(partial: Path, target: Path) -> None:
    """Windows refuses while another process, such as a virus scanner, has either file open."""
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            return os.replace(partial, target)
        time.sleep(seconds)
    return os.replace(partial, target)


def _keep(finished: Path, target: Path, error: OSError) -> OSError:
    """Renames a save that could not replace its target, and returns an error that says where to."""
    kept = target.with_name(f"{target.name[:_NAME_LENGTH]}.{secrets.token_hex(4)}.unsaved")
    with _ignoring_system_errors():
        os.rename(finished, kept)
        finished = kept
    problem = f"cannot replace {target}: {error.strerror or error}"
    return type(error)(error.errno, f"{problem}. The new save is whole, in {finished}")


def _is_system_error(error: BaseException | None) -> bool:
    """False for a TimeoutError too: a signal handler may raise it, and it must then come out."""
    return isinstance(error, OSError) and not isinstance(error, TimeoutError)


class _ignoring_system_errors:
    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return _is_system_error(error)
