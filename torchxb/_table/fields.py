"""How fields are named: their places in nested dicts, their partners, and selections of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

Path: TypeAlias = tuple[str, ...]  # the keys that lead to a field
Fields: TypeAlias = str | Sequence[str] | None  # what `fields=` takes

_BARE_NAME = "item"  # the only field of an item that is not a dict


class Selection:
    """Some of a table's columns, and how to arrange them like an item."""

    def __init__(self, paths: Mapping[int, Path], views: Mapping[int, torch.dtype]) -> None:
        """Both are by column, `paths` in the item's order. `views` has dtypes that NumPy lacks."""
        self.columns = sorted(paths)
        self.tree = _tree([(path, self.columns.index(c)) for c, path in paths.items()])
        self.views = [(at, views[c]) for at, c in enumerate(self.columns) if c in views]
        # Arranges one value for each column in the nested dicts of an item.
        self.nest: Callable[[Sequence[Any]], Any] = partial(_fill, self.tree)

    def typed(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Gives each column's tensor its true dtype, in the same list."""
        for at, dtype in self.views:
            tensors[at] = tensors[at].view(dtype)
        return tensors


def name_of(path: Path) -> str:
    return "/".join(path) if path else _BARE_NAME


def walk(item: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value in the nested dicts, with the keys that lead to it."""
    if not isinstance(item, Mapping):
        yield path, item
        return
    if not len(item.keys()):
        raise ValueError(f"{name_of(path)!r} is an empty dict, and so has no fields")
    for key, value in entries(item, path).items():
        if not isinstance(key, str):
            raise TypeError(f"the keys of an item are strings, and {key!r} is not")
        yield from walk(value, (*path, str.__str__(key)))


def collect(tree: Any, item: Any, values: list[Any], path: Path = ()) -> bool:
    """Puts each leaf of `item` at its column in `values`. False if the keys are not the tree's."""
    if type(tree) is int:
        values[tree] = item
        return not isinstance(item, Mapping)
    if type(item) is not dict:
        item = entries(item, path) if isinstance(item, Mapping) else {}
    try:
        for key, branch in tree.items():
            if type(branch) is int:
                values[branch] = item[key]
            elif not collect(branch, item[key], values, (*path, key)):
                return False
    except KeyError:
        return False
    return len(item) == len(tree)


def entries(mapping: Any, path: Path) -> dict[Any, Any]:
    """A mapping's keys and values. Refuses a lazy stack of TensorDicts that would hide some."""
    if not (stacked := getattr(mapping, "tensordicts", None)):
        return dict(mapping.items())
    first, *others = (entries(one, path) for one in stacked)
    for other in others:
        for key in first | other:
            if key not in first or key not in other:
                fault = "only some of the stacked TensorDicts have it"
            elif first[key].shape != other[key].shape:
                fault = f"it has the shapes {tuple(first[key].shape)} and {tuple(other[key].shape)}"
            else:
                continue
            raise ValueError(
                f"cannot store {name_of((*path, key))!r}: {fault}. Give unlike agents keys of "
                "their own, or pad them to be alike"
            )
    return dict(mapping.items())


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


def _tree(places: list[tuple[Path, int]]) -> Any:
    """Nested dicts like an item's, with a number in place of each value."""
    if len(places) == 1 and not places[0][0]:
        return places[0][1]
    branches: dict[str, list[tuple[Path, int]]] = {}
    for (key, *rest), place in places:
        branches.setdefault(key, []).append((tuple(rest), place))
    return {key: _tree(branch) for key, branch in branches.items()}


def _fill(tree: Any, values: Sequence[Any]) -> Any:
    if type(tree) is int:
        return values[tree]
    item = {}
    for key, branch in tree.items():  # Before Python 3.12, a comprehension would cost a call.
        item[key] = values[branch] if type(branch) is int else _fill(branch, values)
    return item
