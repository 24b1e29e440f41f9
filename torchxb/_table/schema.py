"""The form of a table's items: how values in containers become columns, and back."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from typing_extensions import Self

from torchxb._core.array import Column
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._core.pages import check_item_size
from torchxb._core.values import least_item_bytes
from torchxb._io.snapshot import ColumnForm, check_columns
from torchxb._store.general_write import RowSpec
from torchxb._store.store import Store
from torchxb._table.containers import (
    Outline,
    collect,
    length_of,
    members_of_batch,
    nested_dicts,
    paths_of,
    take_apart,
)
from torchxb._table.fields import Fields, Selection
from torchxb._table.leaf import Leaf
from torchxb._table.paths import Path, name_of, presents, presents_of_next
from torchxb_kernels.interface import Array

_SELECTIONS_KEPT = 64


class Schema:
    """The fields of an item.

    Each of the `leaves` has a column. The columns in each of the `groups` share their frames.
    The `outline` has the containers, which by default are plain dicts.
    """

    def __init__(
        self, leaves: Sequence[Leaf], follows: Mapping[str, str], outline: Outline = None
    ) -> None:
        self._given, self._follows = list(leaves), follows
        grouped = _groups(self._given, follows)
        self.leaves = [leaf for group in grouped for leaf in group]
        self.names = [leaf.name for leaf in self.leaves]
        self.by_path = {leaf.path: c for c, leaf in enumerate(self.leaves)}
        self.groups = [[self.by_path[leaf.path] for leaf in group] for group in grouped]
        self.row_spec = RowSpec(self.names)
        self.widening = [c for c, leaf in enumerate(self.leaves) if leaf.may_widen]
        self.texts = [c for c, leaf in enumerate(self.leaves) if leaf.is_text]
        self.outline = outline or nested_dicts(leaf.path for leaf in leaves)
        if sorted(paths_of(self.outline)) != sorted(self.by_path):
            raise ValueError("its containers do not hold its fields")
        # Each column's shape, and the dtype of an array that needs no converting, if there is one.
        self._stored = [
            (c, x.shape, None if x.is_text or x.is_reinterpreted else x.stored_dtype)
            for c, x in enumerate(self.leaves)
        ]
        self._selections: dict[tuple[str, ...], Selection] = {}
        self.everything = self._selection(range(len(self.leaves)))

    @classmethod
    def infer(cls, item: Any, is_batch: bool, options: Options) -> Self:
        """The schema of one item, or of the items along the first axis of a batch."""
        outline, fields = take_apart(item, is_batch)
        if not fields:
            raise ValueError("the item has only empty containers, and so no fields")
        for path, value in fields.items():  # This comes first, since converting can take seconds.
            partners = path, *(present for present, _ in presents(path))
            if all(options.codec_for(name_of(one)).label != "plain" for one in partners):
                check_item_size(name_of(path), least_item_bytes(value, is_batch))
        leaves = [Leaf.infer(path, value, is_batch) for path, value in fields.items()]
        return cls.paired(leaves, options, outline)

    @classmethod
    def paired(cls, leaves: Sequence[Leaf], options: Options, outline: Outline = None) -> Self:
        """A schema in which partners share their frames wherever `options` allow it."""
        return cls(leaves, _followers(leaves, options), outline)

    def for_options(self, options: Options) -> Self:
        """The same fields, perhaps in another order, for a table with other options."""
        return self.paired(self._given, options, self.outline)

    def joined(self, added: "Schema", outline: Outline) -> Self:
        """The schema with more fields, whose columns come after this one's."""
        return type(self)(self._given + added._given, {**self._follows, **added._follows}, outline)

    def fields_to_json(self) -> list[dict[str, Any]]:
        return [leaf.to_json() | {"follows": self._follows.get(leaf.name)} for leaf in self._given]

    def to_json(self) -> Any:
        """The list of fields, which is in a dict with the outline unless that is the default."""
        if self.outline == nested_dicts(leaf.path for leaf in self._given):
            return self.fields_to_json()
        return {"fields": self.fields_to_json(), "outline": self.outline}

    @classmethod
    def from_json(cls, described: Any) -> Self:
        outline = None
        if isinstance(described, dict):
            described, outline = described["fields"], described["outline"]
        leaves = [Leaf.from_json(leaf) for leaf in described]
        if not any("follows" in leaf for leaf in described):  # Format 1 pairs only `next_x`.
            return cls(leaves, _followers(leaves, None))
        firsts = zip(leaves, (leaf["follows"] for leaf in described), strict=True)
        return cls(leaves, {x.name: first for x, first in firsts if first is not None}, outline)

    def widened(self, columns: Iterable[int]) -> Self:
        """The schema in which these columns, and those that share their frames, are float64."""
        paths = {self.leaves[c].path for g in self.groups if set(g) & set(columns) for c in g}
        wide = [Leaf(x.path, x.shape, torch.float64) if x.path in paths else x for x in self._given]
        return type(self)(wide, self._follows, self.outline)

    @cached_property
    def pairs(self) -> list[list[tuple[int, int]]]:
        """The columns of each `x` and its partner, if they are alike. They need not share frames.

        There is one inner list for each `x`, with several pairs if it is a nested dict.
        """
        pairs: dict[Path, list[tuple[int, int]]] = {}
        for first, second, start in self._partners():
            if _are_alike(self.leaves[first], self.leaves[second]):
                pairs.setdefault(start, []).append((first, second))
        return list(pairs.values())

    def with_partner(self, c: int) -> list[int]:
        """A column and all that are its partners by name, whatever their shapes and dtypes."""
        found, links = [c], [link[:2] for link in self._partners()]
        for known in found:  # The list grows, since a partner may have another.
            found += {c for link in links if known in link for c in link if c not in found}
        return found

    def _partners(self) -> Iterator[tuple[int, int, Path]]:
        for c, leaf in enumerate(self.leaves):
            for present, start in presents(leaf.path):
                first = self.by_path.get(present)
                if first is not None and first not in self.texts and not leaf.is_text:
                    yield first, c, start

    def column_of(self, name: str) -> int:
        if name not in self.names:
            raise ValueError(f"there is no field {name!r}: the fields are {self.names}")
        return self.names.index(name)

    def columns_under(self, name: str) -> list[int]:
        """The column of a field, or those of all the fields in a nested dict."""
        if not isinstance(name, str):
            raise TypeError(f"a field's name is a string, with keys joined by '/', not {name!r}")
        inside = [c for c, other in enumerate(self.names) if other.startswith(f"{name}/")]
        return inside if inside and name not in self.names else [self.column_of(name)]

    def select(self, fields: Fields) -> Selection:
        """Checks a `fields=` argument. None selects every field."""
        if fields is None:
            return self.everything
        if not isinstance(fields, Iterable):
            raise TypeError(f"fields is a name or a list of names, not {fields!r}")
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        if not all(type(name) is str for name in names) or names not in self._selections:
            if not names:
                raise ValueError(f"no field is asked for: name some of {self.names}")
            if len(self._selections) >= _SELECTIONS_KEPT:
                self._selections.clear()
            columns = {c for name in names for c in self.columns_under(name)}
            self._selections[names] = self._selection(columns)
        return self._selections[names]

    def field_specs(self, capacity: int, streams: int) -> list[FieldSpec]:
        """Describes the storage of each group of columns."""
        firsts = (self.leaves[group[0]] for group in self.groups)
        return [FieldSpec(x.name, x.shape, x.stored_dtype, capacity, streams) for x in firsts]

    def new_columns(self, store: Store, capacity: int, streams: int) -> list[Column]:
        store.options.check_fields(self.names)
        return self.empty_columns(store, capacity, streams)

    def empty_columns(self, store: Store, capacity: int, streams: int) -> list[Column]:
        """Like `new_columns`, for a store whose options may name other fields too."""
        columns: list[Column] = []
        for spec, group in zip(self.field_specs(capacity, streams), self.groups, strict=True):
            if group[0] in self.texts:  # The table reads its codes directly, however many they are.
                columns.append(np.zeros((capacity, *spec.shape), spec.dtype))
            else:
                columns += store.new_columns(spec, (capacity,), len(group))
        return columns

    def loaded_columns(
        self, loaded: Mapping[str, Column], capacity: int, streams: int
    ) -> list[Column]:
        """Raises ValueError unless these can stand in for new ones."""
        forms = {
            self.names[c]: ColumnForm(
                (capacity,), spec.shape, spec.dtype, None if c in self.texts else spec.name
            )
            for spec, group in zip(self.field_specs(capacity, streams), self.groups, strict=True)
            for c in group
        }
        check_columns(loaded, forms, streams)
        return [loaded[name] for name in self.names]

    def flatten(self, item: Any, is_batch: bool) -> list[Array]:
        """Checks an item, and returns an array for each column. They may not be copies."""
        values: list[Any] = [None] * len(self.leaves)
        if not collect(self.everything.tree, item, values, is_batch):
            raise ValueError(self._mismatch(item, is_batch))
        rows: tuple[int, ...] = ()
        for c, shape, dtype in self._stored:
            value = values[c]
            if type(value) is not np.ndarray or value.dtype is not dtype:
                value = values[c] = self.leaves[c].convert(value)
            if is_batch and not c:
                rows = value.shape[:1] or (1,)
            if value.shape != rows + shape:
                if value.shape == rows == (0,):  # An empty list cannot show its items' shape.
                    values[c] = value.reshape(0, *shape)
                    continue
                raise ValueError(self._wrong_shape(c, value.shape, rows))
        return values

    def by_field(self, argument: str, given: Any) -> Iterator[tuple[Path, Any]]:
        """Walks an argument that has something for each of some fields.

        `values` may be in any container. In `offsets` a tuple or a list is what a field gets.
        """

        def walk(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
            is_field = name_of(path) in self.names if path else self.outline is None
            is_listed = argument == "offsets" and type(value) in (tuple, list)
            is_whole = (is_field and not isinstance(value, Mapping)) or is_listed
            inner = None if is_whole else members_of_batch(value, path)
            if inner is None and not (path or is_field):
                raise TypeError(f"{argument} is a dict by field, and the fields are {self.names}")
            if inner is None:
                yield path, value
            elif inner:
                for name, member in inner.items():
                    yield from walk(member, (*path, name))
            elif not path or any(leaf.path[: len(path)] == path for leaf in self.leaves):
                name = repr(name_of(path)) if path else argument
                raise ValueError(f"{name} is an empty dict: name some of {self.names}")

        return walk(given, ())

    def flatten_some(self, given: Any, rows: tuple[int, ...]) -> dict[int, Array]:
        """Checks values for some of the fields, with `rows` as their leading axes. By column."""
        values = {}
        for path, value in self.by_field("values", given):
            c = self.column_of(name_of(path))
            leaf = self.leaves[c]
            if c in values:
                raise ValueError(f"{leaf.name!r} is given twice")
            values[c] = leaf.convert(value)
            if values[c].shape != rows + leaf.shape:
                raise ValueError(
                    f"{leaf.name!r} has shape {values[c].shape}, but ids of shape {rows} and items "
                    f"of shape {leaf.shape} call for {rows + leaf.shape}"
                )
        return values

    def _selection(self, columns: Container[int]) -> Selection:
        return Selection({c: x for c, x in enumerate(self.leaves) if c in columns}, self.outline)

    def _mismatch(self, item: Any, is_batch: bool) -> str:
        given, wanted = take_apart(item, is_batch)[1], [leaf.path for leaf in self._given]
        faults = [f"{name_of(path)!r} is missing" for path in wanted if path not in given]
        faults += [f"{name_of(path)!r} is not a field" for path in given if path not in wanted]
        fault = ", ".join(faults) or "the containers differ"
        return f"{fault}: the first item fixed the fields as {self.names}"

    def _wrong_shape(self, c: int, given: tuple[int, ...], rows: tuple[int, ...]) -> str:
        shape = self.leaves[c].shape
        fault = f"{self.names[c]!r} has shape {given}, and its items have shape {shape}"
        if given and given[1:] == shape:
            if rows:
                name, first = self.names[c], self.names[0]
                return f"{name!r} has {given[0]} items, and {first!r} has {rows[0]}"
            return f"{fault}: add() takes one item, and extend() a batch"
        if rows and given == shape:
            return f"{fault}: extend() takes a batch, and add() one item"
        return fault


def is_empty_list(batch: Any) -> bool:
    """Whether a batch has no items, and a field that is an empty list, which shows no dtype."""
    values = take_apart(batch, True)[1].values()
    return any(type(value) is list for value in values) and set(map(length_of, values)) == {0}


def _are_alike(one: Leaf, other: Leaf) -> bool:
    is_text = one.is_text or other.is_text
    return not is_text and (one.shape, one.dtype) == (other.shape, other.dtype)


def _followers(leaves: Sequence[Leaf], options: Options | None) -> dict[str, str]:
    """For each field that is to share the frames of another, that one's name.

    A partner shares them, and so takes that field's codec, unless `options` gives it another.
    """
    follows: dict[str, str] = {}
    by_path = {leaf.path: leaf for leaf in leaves}
    # Of `next_x` and `new_x`, the first is the likelier to be the following item's `x`.
    for rule in (presents_of_next, presents) if options else (presents_of_next,):
        for leaf in leaves:
            for present in (by_path[path] for path, _ in rule(leaf.path) if path in by_path):
                names = leaf.name, present.name
                if options and not _can_share_codec(options, *names):
                    continue
                if _are_alike(leaf, present) and {*follows, *follows.values()}.isdisjoint(names):
                    follows[leaf.name] = present.name
    return follows


def _can_share_codec(options: Options, partner: str, present: str) -> bool:
    codec = options.codec_for(partner)
    return codec.is_auto or codec.label == options.codec_for(present).label


def _groups(leaves: list[Leaf], follows: Mapping[str, str]) -> list[list[Leaf]]:
    """Puts each follower after the field that it follows."""
    groups = {leaf.name: [leaf] for leaf in leaves}
    if not leaves or len(groups) < len(leaves):
        names = [leaf.name for leaf in leaves]
        raise ValueError(f"fields need names of their own, and these are {names}")
    for name, present in follows.items():
        first, second = pair = groups[present] + groups.pop(name)
        if name == present or not _are_alike(first, second):
            raise ValueError(f"{name!r} cannot share the frames of {present!r}")
        groups[present] = pair
    return list(groups.values())
