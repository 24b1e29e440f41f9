"""Takes the containers of an item apart, and puts them together again around a batch's values.

Note [Outlines]
An outline describes an item's containers in JSON's types, so that files and other processes can
have it. It is None for a field. For a container it is a dict with its `type` and the outlines of
its `members` by name. The type is `dict`, `tuple`, `list`, or `record` for a namedtuple or a
dataclass, whose `class` is then named. `numbered` lists the names that stand for integer keys. The
TorchRL storage adds types of its own.

A file never causes an import, and no constructor is run. A record whose class is not at hand, or no
longer has the same fields, comes back as a dict.
"""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from numbers import Integral
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from torchxb._table.paths import Path, name_of

Outline: TypeAlias = dict[str, Any] | None  # See Note [Outlines].

# The classes of the items seen so far, by name. One defined in a function has no other address.
_seen = WeakValueDictionary[str, type]()


def members(value: Any, path: Path) -> dict[str, Any] | None:
    """What a container holds, by name, or None if `value` is no container. A list is none."""
    given = _members_by_key(value, path)
    if given is None or all(type(key) is str for key in given):
        return given
    named = {_name(key): member for key, member in given.items()}
    if len(named) < len(given):
        raise ValueError(f"the keys of {name_of(path)!r} need names of their own: {list(given)}")
    return named


def _name(key: Any) -> str:
    if not isinstance(key, (str, Integral)):
        raise TypeError(f"the keys of an item are strings or whole numbers, and {key!r} is not")
    return str.__str__(key) if isinstance(key, str) else str(int(key))


def _members_by_key(value: Any, path: Path) -> dict[Any, Any] | None:
    if type(value) is dict:
        return value
    if isinstance(value, (np.ndarray, np.void)):
        return {name: value[name] for name in value.dtype.names} if value.dtype.names else None
    if is_non_tensor(value):
        return None
    if isinstance(value, Mapping):
        return _entries(value, path)
    if isinstance(value, tuple):
        return dict(zip(_field_names(type(value)) or range(len(value)), value, strict=True))
    if is_tensorclass(type(value)):
        return _entries(value._tensordict, path)
    if (names := _field_names(type(value))) is not None:
        return {name: getattr(value, name) for name in names}
    if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.DataFrame):
        if not value.columns.is_unique:
            raise ValueError(f"the columns of {name_of(path)!r} need names of their own")
        return {  # A column of objects holds text, in which NaN stands for None, or arrays.
            name: [*c.to_numpy(object, na_value=None)] if c.dtype.kind == "O" else c.to_numpy()
            for name, c in value.items()
        }
    if pandas and isinstance(value, pandas.Series) and value.index.inferred_type == "string":
        return dict(value.items()) if value.index.is_unique else None  # It is a row of a DataFrame.
    return None


def _entries(mapping: Any, path: Path) -> dict[Any, Any]:
    """A mapping's keys and values. Refuses a lazy stack of TensorDicts that would hide some."""
    first, *others = [_entries(one, path) for one in getattr(mapping, "tensordicts", ())] or [{}]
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


def members_of_batch(value: Any, path: Path) -> dict[str, Any] | None:
    """Like `members`. A list of containers gives, for each name, the list of what they hold."""
    if not (isinstance(value, (list, deque)) and value):
        return members(value, path)
    if (first := members(value[0], path)) is None:
        return None
    rows = [members(one, path) or {} for one in value]
    for at, row in enumerate(rows):
        if row.keys() != first.keys():
            raise ValueError(
                f"in the list {name_of(path)!r}, number {at} has the keys {list(row)}, and the "
                f"first has {list(first)}"
            )
    return {name: [row[name] for row in rows] for name in first}


def outline_of(container: Any, inner: dict[str, Outline]) -> dict[str, Any]:
    """The outline of one container, given those of its members."""
    cls = type(container)
    if _field_names(cls) is not None:
        return {"type": "record", "class": name_class(cls), "members": inner}
    if isinstance(container, (tuple, list)):
        return {"type": "tuple" if isinstance(container, tuple) else "list", "members": inner}
    keys = container.keys() if hasattr(container, "keys") else ()
    numbered = [_name(key) for key in keys if not isinstance(key, str)]
    return {"type": "dict", "members": inner} | ({"numbered": numbered} if numbered else {})


def take_apart(item: Any, is_batch: bool) -> tuple[Outline, dict[Path, Any]]:
    """The outline of a buffer's first item or batch, and the value of each field.

    A tuple in a batch may be a container, or hold a value for each item as `zip(*items)` gives. The
    reading is taken in which all the fields have the same number of items.
    """
    outline, fields = containers = _read(item, is_batch, tuples_are_rows=False)
    if not is_batch:
        return containers
    is_nested = type(item) is tuple and len(item) > 1 and members(item[0], ()) is not None
    if is_nested and type(item[0]) is not tuple and _are_alike(item):
        raise _ambiguous(())
    if not _have_one_length(fields):
        return _read(item, True, tuples_are_rows=True)
    try:
        rows = _read(item, True, tuples_are_rows=True)
    except ValueError:  # Some tuple has containers with different keys.
        return containers
    lists = {path: value for path, value in rows[1].items() if path not in fields}
    do_stack = _have_one_length(rows[1]) and all(map(_are_alike, lists.values()))
    if rows[0] == outline or not do_stack:
        return containers
    # `zip` would have made a tuple of every field. An empty tuple loses nothing either way.
    if len(lists) < len(rows[1]) and any(lists.values()):
        raise _ambiguous(next(iter(lists)))
    return rows


def _read(item: Any, is_batch: bool, tuples_are_rows: bool) -> tuple[Outline, dict[Path, Any]]:
    fields: dict[Path, Any] = {}
    return _visit(item, (), fields, is_batch, tuples_are_rows), fields


def _visit(
    value: Any, path: Path, fields: dict[Path, Any], is_batch: bool, tuples_are_rows: bool
) -> Outline:
    """Adds the fields under `value` to `fields`, and returns its outline.

    As a closure that calls itself, this would be a cycle that keeps a whole batch alive.
    """
    if tuples_are_rows and path and type(value) is tuple:
        value = list(value)
    one = value[0] if is_batch and isinstance(value, (list, deque)) and value else value
    # Inside an item, a tuple of Python's numbers is one vector.
    is_in_item = path and (one is not value or not is_batch)
    is_vector = is_in_item and type(one) is tuple and _is_vector(one)
    inner = None if is_vector else (members_of_batch if is_batch else members)(value, path)
    if inner is None:
        fields[path] = value
        return None
    return outline_of(
        one, {n: _visit(inner[n], (*path, n), fields, is_batch, tuples_are_rows) for n in inner}
    )


def _have_one_length(fields: Mapping[Path, Any]) -> bool:
    lengths = set(map(length_of, fields.values()))
    return len(lengths) == 1 and None not in lengths


def _are_alike(values: Iterable[Any]) -> bool:
    """Whether these could be one field's values, or whole items, as far as a glance shows."""
    forms = [
        (type(x), getattr(x, "shape", 0), getattr(x, "dtype", 0), [*(members(x, ()) or ())])
        for x in values
    ]
    return all(form == forms[0] for form in forms)


def _ambiguous(path: Path) -> ValueError:
    return ValueError(
        f"the tuple {name_of(path)!r} could hold the parts of an item, or a value for each item: "
        "pass a namedtuple or a dict for the first, or a list for the second"
    )


def length_of(value: Any) -> int | None:
    """The length of a value's first axis, if it has one."""
    if isinstance(value, (str, bytes)) or getattr(value, "ndim", None) == 0:
        return None
    return len(value) if hasattr(value, "__len__") else None


def _is_vector(value: Any) -> bool:
    return type(value) in (tuple, list) and all(
        type(part) in (bool, int, float, complex) or _is_vector(part) for part in value
    )


def nested_dicts(paths: Iterable[Path]) -> Outline:
    """The outline of an item that has these fields in plain dicts."""
    branches: dict[str, list[Path]] = {}
    for path in paths:
        if not path:
            return None
        branches.setdefault(path[0], []).append(path[1:])
    return {"type": "dict", "members": {n: nested_dicts(rest) for n, rest in branches.items()}}


def paths_of(outline: Outline, path: Path = ()) -> Iterator[Path]:
    """The path of each field in an outline."""
    if outline is None:
        yield path
    else:
        for name, member in outline["members"].items():
            yield from paths_of(member, (*path, name))


class _Branch(dict[str, Any]):
    """A part of a tree that is not to be a plain dict. With no `make`, it is the caller's type."""

    outline: dict[str, Any]
    make: Callable[[dict[Any, Any]], Any] | None


def tree_of(outline: Outline, places: Mapping[Path, int], path: Path = ()) -> Any:
    """Nested dicts by name, for `collect` and `fill`, with each field's place in a list of values.

    Fields with no place are left out, and a container that loses some becomes a dict.
    """
    if outline is None:
        return places[path]
    inner, kind = outline["members"], outline["type"]
    placed = {n: [one in places for one in paths_of(inner[n], (*path, n))] for n in inner}
    is_whole = all(map(all, placed.values()))
    tree = {n: tree_of(inner[n], places, (*path, n)) for n in inner if is_whole or any(placed[n])}
    numbered = inner if kind in ("tuple", "list") else outline.get("numbered", ())
    make: Any = None
    if is_whole and kind in ("tuple", "list"):
        make = partial(_sequence, tuple if kind == "tuple" else list)
    elif numbered:
        make = partial(_with_keys, [int(name) if name in numbered else name for name in tree])
    elif kind == "record" and is_whole and _fits(cls := class_named(outline["class"]), inner):
        make = partial(_record, cls)
    elif kind in ("dict", "record"):
        return tree
    elif "batch" not in outline:
        raise ValueError(f"{name_of(path)!r} is in an unknown container")
    branch = _Branch(tree)
    branch.outline, branch.make = outline, make
    return branch


def collect(tree: Any, item: Any, values: list[Any], is_batch: bool, path: Path = ()) -> bool:
    """Puts each field of `item` at its place in `values`. False if the names are not the tree's."""
    if type(tree) is int:
        values[tree] = item
        return type(item) is np.ndarray or not isinstance(item, Mapping)
    if type(item) is not dict or item.keys() != tree.keys():
        if is_batch and type(item) is tuple and _holds_rows(tree, item, path):
            item = list(item)
        if is_batch and type(item) is list and not item:
            item = dict.fromkeys(tree, item)
        item = (members_of_batch if is_batch else members)(item, path)
        if item is None:
            return False
        if item.keys() != tree.keys():  # An empty container holds nothing, so it may come and go.
            item = {name: {} for name in tree if tree[name] == {}} | item
            if any(name not in item for name in tree):
                return False
            if any(members(item[name], path) != {} for name in item if name not in tree):
                return False
    for name, branch in tree.items():
        if type(branch) is int:
            values[branch] = item[name]
        elif not collect(branch, item[name], values, is_batch, (*path, name)):
            return False
    return True


def _holds_rows(tree: Any, item: tuple[Any, ...], path: Path) -> bool:
    """Whether a tuple in a later batch has a container for each item, and is not the container."""
    if [*tree] != [*map(str, range(len(item)))]:
        return True
    has_field = any(type(branch) is int for branch in tree.values())
    if has_field and all(type(one) is tuple and len(one) == len(item) for one in item):
        raise _ambiguous(path)
    return False


def fill(tree: Any, values: Sequence[Any], wrap: Any = None) -> Any:
    """The containers around `values`. `wrap(outline, members)` makes those of other types."""
    if type(tree) is int:
        return values[tree]
    item = {}
    for name, branch in tree.items():  # Before Python 3.12, a comprehension would cost a call.
        item[name] = values[branch] if type(branch) is int else fill(branch, values, wrap)
    if type(tree) is dict:
        return item
    return tree.make(item) if tree.make else wrap(tree.outline, item)


def _sequence(cls: Any, item: dict[str, Any]) -> Any:
    return cls(item.values())


def _with_keys(keys: list[Any], item: dict[str, Any]) -> dict[Any, Any]:
    return dict(zip(keys, item.values(), strict=True))


def _record(cls: Any, item: dict[str, Any]) -> Any:
    """Skips the constructor, which may check or change its values as if they were one new item."""
    if issubclass(cls, tuple):
        return tuple.__new__(cls, item.values())
    record = object.__new__(cls)
    for name, value in item.items():
        object.__setattr__(record, name, value)
    return record


def _fits(cls: Any, names: Iterable[str]) -> bool:
    return isinstance(cls, type) and _field_names(cls) == [*names]


def _field_names(cls: type) -> list[str] | None:
    """The fields of a namedtuple or a dataclass, or None for any other class."""
    if issubclass(cls, tuple):
        return list(cls._fields) if hasattr(cls, "_fields") else None
    if dataclasses.is_dataclass(cls) and not is_tensorclass(cls) and not issubclass(cls, Mapping):
        return [field.name for field in dataclasses.fields(cls)]
    return None


def is_tensorclass(cls: Any) -> bool:
    """TensorDict's test, without importing it."""
    return isinstance(cls, type) and getattr(cls, "_is_tensorclass", False)


def is_non_tensor(value: Any) -> bool:
    """Whether this is how a TensorDict holds text, or any other object."""
    return getattr(type(value), "_is_non_tensor", False)


def name_class(cls: type) -> str:
    _seen[name := f"{cls.__module__}:{cls.__qualname__}"] = cls
    return name


def class_named(name: str) -> Any:
    """What `name_class` named, or None. It looks only at what is already imported."""
    module, _, qualified = name.partition(":")
    scope: Any = sys.modules.get(module)
    found = reduce(lambda o, key: getattr(o, "__dict__", {}).get(key), qualified.split("."), scope)
    return _seen.get(name, found)
