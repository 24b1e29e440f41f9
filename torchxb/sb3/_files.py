"""Replay buffers to and from files and other buffers. docs/format.md has a file's keys."""

import inspect
import math
from typing import Any, ClassVar, Self, Unpack

import numpy as np
import torch
from stable_baselines3.common import buffers
from stable_baselines3.common.utils import get_device

from torchxb._core.array import Column, CompressedArray
from torchxb._core.options import OptionValues
from torchxb._io import archive, mapped, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._io.snapshot import ColumnForm
from torchxb.sb3 import _attributes, _convert
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._spaces import dump_space, element_count, load_space
from torchxb_kernels.interface import Refs

_ALWAYS = "buffer_size", "observation_space", "action_space", "n_envs", "device", "backend"


class SavedBuffer(CompressedBuffer):
    """Gives the replay buffers `save`, `load` and the conversions.

    `load` constructs an empty buffer, checks the file's columns against its own, and swaps them in.
    Each of torchxb's classes lists below what it keeps besides its columns.
    """

    _KIND: ClassVar[str] = "ReplayBuffer"  # The class that can load the file.
    _ALSO_FROM: ClassVar[tuple[str, ...]] = ()  # Other kinds that `from_sb3` takes.
    # Keywords of the constructor, each kept in the attribute of its name as a JSON value.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("optimize_memory_usage", "handle_timeout_termination")
    _UNSAVED: ClassVar[dict[str, Any]] = {}  # Keywords that no file holds, with load's values.
    _ARRAYS: ClassVar[tuple[str, ...]] = ()  # Attributes that are arrays and not columns.

    def save(self, path: FilePath) -> None:
        """Writes the buffer, still compressed, with the attributes that a subclass has added.

        If it raises, an older file at `path` is still whole.

        :param path: The file's name. `~` is expanded, and no suffix is added
        :raises OSError: If the file cannot be written
        :raises ValueError: If the buffer holds data that a file cannot. The message names it
        """
        with self._store.lock:
            columns = self._saved_columns()
            state = snapshot.dump(self._store, columns, for_file=True) | {
                "kind": self._KIND,
                "buffer_size": int(self.buffer_size),
                "n_envs": int(self.n_envs),
                "pos": int(self.pos),
                "full": bool(self.full),
                "observation_space": dump_space(self.observation_space),
                "action_space": dump_space(self.action_space),
                "arguments": self._arguments(),
                **self._extra_state(),
            }
            try:
                bare = self._library_class()._empty_for(state, columns, rows=1)
            except ValueError as error:
                raise ValueError(
                    f"this buffer could not be loaded again, since {error}. If you replaced an "
                    "array or changed a size, save its converted() copy, or pickle it"
                ) from None
            state["own_attributes"] = _attributes.dump(self, _attributes.own(self, bare))
            archive.write(path, state)

    @classmethod
    def load(cls, path: FilePath, device: torch.device | str = "cpu", mmap: bool = False) -> Self:
        """Reads what `save` wrote. It runs no code from the file.

        :param path: The file's name. `~` is expanded
        :param device: Where samples go
        :param mmap: Whether to map the file instead, so that it need not fit in memory and
            processes share it. It is never written: new transitions go to memory
        :return: A buffer of this class, with the file's transitions, options and attributes
        :raises FormatError: If the file is damaged, holds another kind of buffer, or is too new
        :raises MemoryError: If the buffer does not fit in memory
        :raises TypeError: If this is a subclass whose constructor lacks its base's arguments
        """
        if mmap:
            mapped.send_by_path(cls)
        return cls._from_file(snapshot.read_file(path, cls._KIND, mmap), device)

    @classmethod
    def from_sb3(cls, stock: buffers.ReplayBuffer | None, **options: Unpack[OptionValues]) -> Self:
        """Compresses one of SB3's replay buffers.

        :param stock: SB3's buffer of this class's name, or of a subclass. It is not changed
        :param options: Keyword options for the new buffer, such as `codec` and `max_bytes`
        :return: A copy that gives the same samples from the same seed
        :raises TypeError: If `stock` is of another kind. The message names the class to use
        :raises ValueError: If `stock` has an attribute with data that cannot be copied
        """
        buffer: Self = _convert.from_sb3(cls, stock, options)
        return buffer

    def to_sb3(self) -> buffers.ReplayBuffer:
        """Decompresses the buffer.

        :return: A copy in SB3's class of the same kind, with any attributes of a subclass
        :raises TypeError: For n-step returns on a Dict space, which SB3 has no class for
        :raises ValueError: If a subclass has an attribute with data that cannot be copied
        """
        with self._store.lock:
            stock: buffers.ReplayBuffer = _convert.to_sb3(self)
        return stock

    def converted(
        self,
        buffer_size: int | None = None,
        *,
        n_envs: int | None = None,
        **options: Unpack[OptionValues],
    ) -> Self:
        """Copies the buffer to another size, number of environments or options.

        A subclass's arrays with the axes `(buffer_size, n_envs, ...)` follow their transitions.

        :param buffer_size: The copy's capacity in transitions. By default, the same
        :param n_envs: The copy's number of environments. By default, the same
        :param options: Keyword options to change, such as `codec` and `max_bytes`
        :return: A new buffer of this class, with as many of the newest transitions as fit
        :raises ValueError: If a size is below 1, or a subclass has data that cannot be moved
        """
        with self._store.lock:
            buffer: Self = _convert.resized(self, buffer_size, n_envs, options)
        return buffer

    @classmethod
    def _library_class(cls) -> type["SavedBuffer"]:
        """This class, or for a user's subclass, the nearest of its bases that is torchxb's."""
        bases = (base for base in cls.__mro__ if issubclass(base, SavedBuffer))
        return next(base for base in bases if base.__module__.startswith("torchxb."))

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: torch.device | str) -> Self:
        try:
            inspect.signature(cls).bind(**dict.fromkeys((*_ALWAYS, *cls._ARGUMENTS, *cls._UNSAVED)))
        except TypeError as error:
            raise TypeError(
                f"load() cannot construct {cls.__name__} ({error}): load with its base class"
            ) from None
        device = get_device(device)
        store, columns = snapshot.load(state)
        with refusing_damage():
            bare = cls._library_class()._empty_for(state, columns, rows=1)
        # The file fits torchxb's class, so an error from a subclass's constructor is not damage.
        buffer = cls._empty_for(state, columns, state["buffer_size"])
        with refusing_damage():
            buffer._attach(store)
            for name, key in buffer._columns():
                if key is None:
                    setattr(buffer, name, columns[name])
                else:
                    getattr(buffer, name)[key] = columns[f"{name}/{key}"]
            for name in cls._ARRAYS:
                setattr(buffer, name, columns[name])
            buffer.pos, buffer.full, buffer.device = state["pos"], state["full"], device
            buffer._check_loaded()
            buffer._restore(state)
            _attributes.load(buffer, state["own_attributes"] if state["format"] > 1 else {}, bare)
        return buffer

    @classmethod
    def _empty_for(cls, state: dict[str, Any], columns: dict[str, Column], rows: int) -> Self:
        """The buffer of `state`, but with `rows` rows. Raises ValueError unless `columns` fit."""
        _check_sizes(state, [c for name, c in columns.items() if name not in cls._ARRAYS])
        n_envs = state["n_envs"]
        arguments = {name: state["arguments"][name] for name in cls._ARGUMENTS}
        arguments["observation_space"] = load_space(state["observation_space"])
        arguments["action_space"] = load_space(state["action_space"])
        arguments |= {"buffer_size": rows * n_envs, "n_envs": n_envs}
        arguments |= {"device": "cpu", "backend": "numpy"}
        buffer = cls(**arguments, **cls._UNSAVED)
        forms = {}
        for name, column in buffer._saved_columns().items():
            field = column._field.spec.name if isinstance(column, CompressedArray) else None
            axes = column.shape[:2] if name in cls._ARRAYS else (state["buffer_size"], n_envs)
            forms[name] = ColumnForm(axes, column.shape[2:], column.dtype, field)
        snapshot.check_columns(columns, forms, n_envs)
        return buffer

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._ARGUMENTS}

    def _check_loaded(self) -> None:
        """Raises ValueError if the values in `_ARRAYS` are impossible."""

    def _extra_state(self) -> dict[str, Any]:
        """More keys for a file, which `_restore` reads."""
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """Reads the keys of `_extra_state`, once the columns and the cursor are in place."""

    def _take_over(self, source: Any, slots: Refs) -> None:
        """Ends a conversion, which has put these slots of `source` in this buffer's first ones."""

    def _saved_columns(self) -> dict[str, Column]:
        columns = {
            name if key is None else f"{name}/{key}": column
            for (name, key), column in self._columns().items()
        }
        return columns | {name: np.asarray(getattr(self, name)) for name in self._ARRAYS}


def _check_sizes(state: dict[str, Any], columns: list[Column]) -> None:
    """Runs before the constructor, so that a damaged size cannot make it allocate too much."""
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
