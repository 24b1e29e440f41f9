"""How fields are named: by their places in an item's containers, and as each other's partners."""

from collections.abc import Iterator
from typing import TypeAlias

Path: TypeAlias = tuple[str, ...]  # the keys that lead to a field

_BARE_NAME = "item"  # the only field of an item that is not a container


def name_of(path: Path) -> str:
    return "/".join(path) if path else _BARE_NAME


def presents(path: Path) -> Iterator[tuple[Path, Path]]:
    """The paths whose partner this would be: `x` for `next_x`, `next/x`, `x_next` or `new_x`.

    With each comes the start of `path` that stands for `x`, which may be a nested dict.
    """
    yield from presents_of_next(path)
    for at, key in enumerate(path):
        for present in (key.removesuffix("_next"), key.removeprefix("new_")):
            if present != key:
                yield (*path[:at], present, *path[at + 1 :]), path[: at + 1]


def presents_of_next(path: Path) -> Iterator[tuple[Path, Path]]:
    """`presents`, for only the first two spellings."""
    for at, key in enumerate(path):
        if key == "next":
            yield path[:at] + path[at + 1 :], path[: at + 2]
        elif key.startswith("next_"):
            yield (*path[:at], key.removeprefix("next_"), *path[at + 1 :]), path[: at + 1]
