"""Replay buffers to and from files and other buffers. docs/format.md has a file's keys."""

import inspect
import math
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import torch
from stable_baselines3.common.utils import get_device

from torchxb._core.array import Column, CompressedArray
from torchxb._core.options import OptionValues
from torchxb._io import archive, snapshot
from torchxb._io.archive import FilePath, refusing_damage
from torchxb._io.snapshot import ColumnForm
from torchxb.sb3 import _convert
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._spaces import dump_space, element_count, load_space

_ALWAYS = "buffer_size", "observation_space", "action_space", "n_envs", "device", "backend"


class SavedBuffer(CompressedBuffer):
    """A buffer is loaded by constructing an empty one, whose columns the file's must then match.

    A subclass says what it keeps besides its columns.
    """

    _KIND: ClassVar[str] = "ReplayBuffer"  # the class that can load the file
    # Keywords of the constructor, each kept in the attribute of its name as a JSON value.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("optimize_memory_usage", "handle_timeout_termination")
    _UNSAVED: ClassVar[dict[str, Any]] = {}  # keywords that a file cannot hold, and their values
    _ARRAYS: ClassVar[tuple[str, ...]] = ()  # attributes that are arrays and not columns

    def save(self, path: FilePath) -> None:
        """Writes exactly `path`, still compressed. If it raises, an older file there is whole."""
        with self._store.guard.lock:
            columns = self._saved_columns()
            state = snapshot.dump(self._store, columns, True, self._rows_written()) | {
                "kind": self._KIND,
                "buffer_size": int(self.buffer_size),
                "n_envs": int(self.n_envs),
                "pos": int(self.pos),
                "full": bool(self.full),
                "observation_space": dump_space(self.observation_space),
                "action_space": dump_space(self.action_space),
                "arguments": self._arguments(),
            }
            try:
                ours = next(c for c in type(self).__mro__ if c.__module__.startswith("torchxb."))
                ours._empty_for(state, columns, rows=1)  # type: ignore[attr-defined]
            except ValueError as error:
                raise ValueError(
                    f"this buffer could not be loaded again, since {error}. If you replaced an "
                    "array or changed a size, save its converted() copy, or pickle it"
                ) from None
            archive.write(path, state)

    @classmethod
    def load(cls, path: FilePath, device: torch.device | str = "cpu") -> Self:
        """Reads what `save` wrote. It runs nothing from the file, and damage raises FormatError."""
        return cls._from_file(snapshot.read_file(path, cls._KIND), device)

    @classmethod
    def from_sb3(cls, stock: Any, **options: Unpack[OptionValues]) -> Self:
        """A compressed copy of SB3's buffer of the same class, which samples just as it does."""
        buffer: Self = _convert.from_sb3(cls, stock, options)
        return buffer

    def to_sb3(self) -> Any:
        """A copy in SB3's own class, uncompressed."""
        with self._store.guard.lock:
            return _convert.to_sb3(self)

    def converted(
        self,
        buffer_size: int | None = None,
        *,
        n_envs: int | None = None,
        **options: Unpack[OptionValues],
    ) -> Self:
        """A copy with another size, env count or options, holding the newest transitions."""
        with self._store.guard.lock:
            buffer: Self = _convert.resized(self, buffer_size, n_envs, options)
        return buffer

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: torch.device | str) -> Self:
        try:
            inspect.signature(cls).bind(**dict.fromkeys((*_ALWAYS, *cls._ARGUMENTS, *cls._UNSAVED)))
        except TypeError as error:
            raise TypeError(
                f"load() cannot construct {cls.__name__} ({error}): load with its base class"
            ) from None
        store, columns = snapshot.load(state)
        with refusing_damage():
            buffer = cls._empty_for(state, columns, state["buffer_size"])
            buffer._attach(store)
            for name, key in buffer._columns():
                if key is None:
                    setattr(buffer, name, columns[name])
                else:
                    getattr(buffer, name)[key] = columns[f"{name}/{key}"]
            for name in cls._ARRAYS:
                setattr(buffer, name, columns[name])
            buffer.pos, buffer.full = state["pos"], state["full"]
            buffer._check_loaded()
        buffer.device = get_device(device)
        return buffer

    @classmethod
    def _empty_for(cls, state: dict[str, Any], columns: dict[str, Column], rows: int) -> Self:
        """The buffer of `state`, but with `rows` rows. Raises ValueError unless `columns` fit."""
        _check_sizes(state, [c for name, c in columns.items() if name not in cls._ARRAYS])
        arguments = {name: state["arguments"][name] for name in cls._ARGUMENTS}
        arguments["observation_space"] = load_space(state["observation_space"])
        arguments["action_space"] = load_space(state["action_space"])
        arguments["buffer_size"] = rows * state["n_envs"]
        arguments |= {"n_envs": state["n_envs"], "device": "cpu", "backend": "numpy"}
        buffer = cls(**arguments, **cls._UNSAVED)
        forms = {}
        for name, column in buffer._saved_columns().items():
            field = column._field.spec.name if isinstance(column, CompressedArray) else None
            axes = (
                column.shape[:2] if name in cls._ARRAYS else (state["buffer_size"], buffer.n_envs)
            )
            forms[name] = ColumnForm(axes, column.shape[2:], column.dtype, field)
        snapshot.check_columns(columns, forms, buffer.n_envs)
        return buffer

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._ARGUMENTS}

    def _check_loaded(self) -> None:
        """Raises ValueError if the values in `_ARRAYS` are impossible."""

    def _saved_columns(self) -> dict[str, Column]:
        columns = {
            name if key is None else f"{name}/{key}": column
            for (name, key), column in self._columns().items()
        }
        return columns | {name: np.asarray(getattr(self, name)) for name in self._ARRAYS}


def _check_sizes(state: dict[str, Any], columns: list[Column]) -> None:
    """Before the constructor, which allocates by these."""
    rows, n_envs, pos = state["buffer_size"], state["n_envs"], state["pos"]
    stored = sum(math.prod(column.shape[2:]) for column in columns)
    is_possible = (
        all(type(count) is int for count in (rows, n_envs, pos))
        and {column.shape[:2] for column in columns} == {(rows, n_envs)}
        and 0 < n_envs <= snapshot.MAX_STREAMS
        and 0 <= pos < rows
        and type(state["full"]) is bool
        and element_count(state["observation_space"]) <= stored
        and element_count(state["action_space"]) <= stored
    )
    if not is_possible:
        raise ValueError("its size, cursor or spaces do not fit its columns")
