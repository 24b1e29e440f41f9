"""Replay buffers to and from files. docs/format.md has a file's keys."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from stable_baselines3.common.utils import get_device
from stable_baselines3.her import HerReplayBuffer
from typing_extensions import Self

from torchxb._core import attributes
from torchxb._core.array import Column
from torchxb._io import archive, mapped, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb.sb3 import _attributes
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._spaces import dump_space, element_count, load_space

# With these arguments a buffer allocates next to nothing.
_SMALLEST = {"buffer_size": 1, "device": "cpu", "backend": "numpy"}


class SavedBuffer(CompressedBuffer):
    """Gives the replay buffers `save` and `load`.

    `load` constructs an empty buffer, and then restores its columns just as unpickling does.
    """

    _KIND: ClassVar[str] = "ReplayBuffer"  # The class that can load the file.
    # Keywords of the constructor, each kept in the attribute of its name as a JSON value.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("optimize_memory_usage", "handle_timeout_termination")

    not_saved: ClassVar[tuple[str, ...]] = ()

    def save(self, path: FilePath) -> None:
        """Writes the buffer, still compressed, with the attributes that a subclass has added.

        If it raises, an older file at `path` is still whole. Other threads may go on adding.

        :param path: The file's name. `~` is expanded, and no suffix is added
        :raises OSError: If the file cannot be written
        :raises ValueError: If an attribute is neither plain data nor listed in `not_saved`
        """
        if isinstance(self, HerReplayBuffer) and self.copy_info_dict:
            raise ValueError(
                "with copy_info_dict the buffer holds arbitrary objects, which this format cannot: "
                "use the model's save_replay_buffer(), or pickle"
            )
        with self._store.lock:
            columns = self._saved_columns()
            state = snapshot.capture(self._store, columns) | {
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
                self._checked_arguments(state, columns)
                self._check_columns()
            except ValueError as error:
                raise ValueError(
                    f"this buffer could not be loaded again, since {error}. If you replaced an "
                    "array or changed a size, save its converted() copy, or pickle it"
                ) from None
            own = self._own_attributes(self)
            state["own_attributes"] = _attributes.dump(self, own, list(columns.values()))
        archive.write(path, state)

    @classmethod
    def load(
        cls,
        path: FilePath,
        device: torch.device | str = "cpu",
        mmap: bool = False,
        verify: bool = True,
    ) -> Self:
        """Reads what `save` wrote. It runs no code from the file.

        :param path: The file's name. `~` is expanded
        :param device: Where samples go
        :param mmap: Whether to map the file instead, so that it need not fit in memory and
            processes share it. It is never written: new transitions go to memory
        :param verify: Whether to read and check the whole file now. False, which needs `mmap`,
            skips the checksums and checks each item when it is read
        :return: A buffer of this class, with the file's transitions, options and attributes
        :raises FormatError: If the file is damaged, holds another kind of buffer, or is too new
        :raises MemoryError: If the buffer does not fit in memory
        :raises TypeError: If this is a subclass whose constructor lacks its base's arguments, or
            that has a column which the file lacks
        """
        if mmap:
            mapped.send_by_path(cls)
        return cls._from_file(snapshot.read_file(path, cls._KIND, mmap, verify), device)

    @classmethod
    def _library_class(cls) -> type["SavedBuffer"]:
        """This class, or for a user's subclass, the nearest of its bases that is torchxb's."""
        bases = (base for base in cls.__mro__ if issubclass(base, SavedBuffer))
        return next(base for base in bases if base.__module__.startswith("torchxb."))

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: torch.device | str) -> Self:
        device = get_device(device)
        store, columns = snapshot.load(state)
        if "_current_ep_start" in columns:  # Formats 1 and 2 keep this among HER's columns.
            state = state | {"current_ep_start": columns.pop("_current_ep_start"), "infos": []}
        with refusing_damage():
            arguments = cls._checked_arguments(state, columns)
        try:
            inspect.signature(cls).bind(**arguments)
        except TypeError as error:
            raise TypeError(
                f"load() cannot construct {cls.__name__} ({error}): load with its base class"
            ) from None
        # The file fits torchxb's class, so an error from a subclass's constructor is not damage.
        buffer = cls(**arguments)
        buffer.pos, buffer.full, buffer.device = state["pos"], state["full"], device
        with refusing_damage():
            buffer._restore(state, store, {k: columns[_file_name(*k)] for k in buffer._columns()})
            saved = state["own_attributes"] if state["format"] > 1 else {}
            attributes.restore(buffer, saved, buffer._library_twin(), device)
        for name, value in attributes.to_keep(buffer, buffer._own_attributes(buffer)).items():
            if name not in saved and _attributes.has_column(value, buffer):
                raise TypeError(
                    f"the file has no {name!r}, which {cls.__name__} keeps for each transition: "
                    f"list it in not_saved, or pass {cls._KIND}.load(path) to "
                    f"{cls.__name__}.from_sb3(), which puts every transition through its add()"
                )
        return buffer

    @classmethod
    def _checked_arguments(
        cls, state: dict[str, Any], columns: Mapping[str, Column]
    ) -> dict[str, Any]:
        """The constructor's arguments for a file. Raises ValueError unless they give `columns`."""
        _check_sizes(state, list(columns.values()))
        arguments = {name: state["arguments"][name] for name in cls._ARGUMENTS}
        arguments |= _SMALLEST
        arguments |= {n: load_space(state[n]) for n in ("observation_space", "action_space")}
        arguments |= {"env": None} if issubclass(cls, HerReplayBuffer) else {}
        arguments["n_envs"] = state["n_envs"]
        items, expected = (
            {name: (column.shape[2:], column.dtype) for name, column in each.items()}
            for each in (columns, cls._library_class()(**arguments)._saved_columns())
        )
        if items != expected:
            raise ValueError(f"its columns {items} do not fit its spaces, which need {expected}")
        return arguments | {"buffer_size": state["buffer_size"] * state["n_envs"]}

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._ARGUMENTS}

    def _saved_columns(self) -> dict[str, Column]:
        return {_file_name(*key): column for key, column in self._columns().items()}

    def _library_twin(self) -> Any:
        """A buffer of one row, with the attributes that torchxb gives this one and no others."""
        return empty_like(self, self._library_class(), _SMALLEST)

    def _own_attributes(self, buffer: Any) -> dict[str, Any]:
        """What a subclass or a user has added to `buffer`: this one, or SB3's of the same kind."""
        twin, found = self._library_twin(), attributes.attributes_of(buffer)
        return {name: value for name, value in found.items() if not hasattr(twin, name)}


def empty_like(buffer: Any, cls: Any, arguments: Mapping[str, Any]) -> Any:
    """A new `cls` with the spaces, sizes and device of `buffer`, unless `arguments` has others."""
    kept = ["observation_space", "action_space", "device", "n_envs"]
    kept += ["env", "copy_info_dict"] if isinstance(buffer, HerReplayBuffer) else []
    same = {name: getattr(buffer, name) for name in kept}
    return cls(**same | {"buffer_size": buffer.buffer_size * buffer.n_envs, **arguments})


def _file_name(attribute: str, key: str | None) -> str:
    return attribute if key is None else f"{attribute}/{key}"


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
