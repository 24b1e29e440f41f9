"""Some of a table's columns, and how their values become a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from torchxb._table.containers import Outline, fill, tree_of
from torchxb._table.leaf import Leaf

Fields: TypeAlias = str | Sequence[str] | None  # what `fields=` takes


class Selection:
    """Its methods take and give lists with a value for each of `columns`."""

    def __init__(self, leaves: Mapping[int, Leaf], outline: Outline) -> None:
        """`leaves` are by column."""
        self._arguments = leaves, outline
        self.columns = sorted(leaves)
        chosen = [leaves[c] for c in self.columns]
        self.tree = tree_of(outline, {leaf.path: at for at, leaf in enumerate(chosen)})
        self.views = [(at, leaf.dtype) for at, leaf in enumerate(chosen) if leaf.is_reinterpreted]
        self.texts = [at for at, leaf in enumerate(chosen) if leaf.is_text]
        # Puts the values in the containers of an item.
        self.nest: Callable[[Sequence[Any]], Any] = partial(fill, self.tree)

    def __reduce__(self) -> tuple[Any, ...]:
        """Classes go by name, since pickle cannot take one that was defined in a function."""
        return Selection, self._arguments

    def typed(self, tensors: list[Any]) -> list[Any]:
        """Gives each tensor its true dtype, where NumPy lacks that, in the same list."""
        for at, dtype in self.views:
            tensors[at] = tensors[at].view(dtype)
        return tensors
