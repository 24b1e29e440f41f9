"""A saved ShardedBuffer: a folder with a file for each shard, and an index that names them.

Every save writes files of new names and replaces the index last, so the folder always holds one
whole save.
"""

import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchxb._core.errors import FormatError
from torchxb._io import archive

_INDEX = "index"
_KIND = "ShardedBuffer"
_SHARD_FILE = re.compile(r"shard-[0-9]+-[0-9a-f]{8}")
_LEFT_OVER = re.compile(rf"\.?{_SHARD_FILE.pattern}(\..+\.partial)?")


def new_names(shards: int) -> list[str]:
    save = secrets.token_hex(4)
    return [f"shard-{shard}-{save}" for shard in range(shards)]


def reserve(folder: Path, names: list[str], superseded: list[str]) -> None:
    """Makes empty files for the shards to replace, no more open than the last save's files."""
    mode = 0o666
    for name in _INDEX, *superseded:
        with suppress(FileNotFoundError):
            mode &= (folder / name).stat().st_mode | 0o600
    for name in names:
        (folder / name).touch(mode)


def is_empty(path: Path) -> bool:
    return not path.stat().st_size


def write_index(folder: Path, index: dict[str, Any]) -> None:
    """`index["files"]` has each shard's file name, or None for an empty shard."""
    archive.write(folder / _INDEX, index | {"kind": _KIND})


def read_index(folder: Path) -> dict[str, Any]:
    if folder.exists() and not (folder / _INDEX).is_file():
        raise FormatError(f"{folder} is not a saved {_KIND}, which is a folder with an {_INDEX!r}")
    index = archive.read(folder / _INDEX)
    with archive.refusing_damage():
        if index["kind"] != _KIND:
            raise FormatError(f"{folder / _INDEX} is not the index of a saved {_KIND}")
        if not all(name is None or _SHARD_FILE.fullmatch(name) for name in index["files"]):
            raise ValueError("its index names impossible files")
    return index


def shard_file(folder: Path, saved_by: str, shard: int) -> Path | None:
    """The file with a shard's items, or None if it had none."""
    index = read_index(folder)
    if index["author"] != saved_by:
        raise FormatError(f"another buffer has since been saved to {folder}")
    name = index["files"][shard]
    return None if name is None else folder / name


def saved_names(folder: Path) -> list[str]:
    """The shards' files in the folder, including those of saves that were cut short."""
    return [path.name for path in folder.iterdir() if _LEFT_OVER.fullmatch(path.name)]


def set_aside(folder: Path, names: Iterable[str], shard: int) -> list[str]:
    """Renames a shard's files among `names` so that no save removes them."""
    own = (name for name in names if name.startswith(f"shard-{shard}-"))
    return [(folder / name).rename(folder / f"unread-{name}").name for name in own]


def remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
