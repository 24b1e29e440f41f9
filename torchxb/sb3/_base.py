"""What the SB3 buffers share: observation columns, statistics and pickling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, DictReplayBuffer, DictRolloutBuffer
from stable_baselines3.common.utils import get_device

from torchxb._core.array import Column, field_name
from torchxb._core.attributes import assign, attributes_of
from torchxb._core.field_reader import FieldSpec
from torchxb._core.options import Options
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._io import snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.snapshot import ColumnForm
from torchxb._store.general_write import RowSpec
from torchxb._store.store import Store, StoreOwner
from torchxb_kernels.selection import Index

Columns = dict[tuple[str, str | None], Column]  # By attribute, and by key for a Dict space.
_ONLY_FIELD = "observations"


class CompressedBuffer(StoreOwner, BaseBuffer):
    """Replaces the constructor of SB3's class, which would allocate uncompressed observations.

    Columns are ordinary attributes under SB3's names, since SB3 and callbacks read, change and
    replace them. A Dict space has a dict of columns in place of each observation column.
    """

    _OBSERVATIONS: ClassVar[tuple[str, ...]]  # The attributes that may be compressed.
    _SMALL: ClassVar[tuple[str, ...]]  # The other attributes that are columns.
    _ADDED: ClassVar[tuple[str, ...]]  # Those that `add` writes, in the order of its arguments.
    _RESHAPED: ClassVar[tuple[str, ...]] = ("actions",)  # Those that `add` takes in any shape.
    _IN_EPOCHS: ClassVar[bool] = False  # True for a rollout: filled once, then read whole.
    # Attributes that a pickle leaves out, because `_attach` makes them again.
    _DERIVED: ClassVar[tuple[str, ...]] = ("_store", "_streams", "_is_dict", "_spaces", "_row")

    observations: Any

    def _set_up(
        self,
        rows: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str,
        n_envs: int,
        options: Options,
    ) -> None:
        n_envs, rows = positive("n_envs", n_envs), positive("buffer_size", rows)
        BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs=n_envs)
        self._attach(Store(options, self.device, self._IN_EPOCHS))
        if isinstance(self, (DictReplayBuffer, DictRolloutBuffer)) and not self._is_dict:
            kind = "Rollout" if self._IN_EPOCHS else "Replay"
            raise AssertionError(
                f"Dict{kind}Buffer must be used with Dict obs space only: use the class without "
                "Dict in its name"
            )
        options.check_fields(self._spaces)

    def _attach(self, store: Store) -> None:
        """Takes a new or a loaded store, and sets every attribute that `_DERIVED` names."""
        space = self.observation_space
        self._store = store
        self._streams = np.arange(self.n_envs, dtype=np.int64)
        self._is_dict = isinstance(space, spaces.Dict)
        self._spaces = (
            dict(space.spaces) if isinstance(space, spaces.Dict) else {_ONLY_FIELD: space}
        )
        if any(isinstance(member, spaces.Dict) for member in self._spaces.values()):
            raise NotImplementedError("SB3 does not support nested Dict spaces: flatten them")
        # Each value of `add` has a name for errors, and may be allowed any shape, as Discrete is.
        observed = [
            (f"{name}[{key!r}]" if self._is_dict else name, isinstance(member, spaces.Discrete))
            for name in self._OBSERVATIONS
            for key, member in self._spaces.items()
        ]
        added = observed + [(name, name in self._RESHAPED) for name in self._ADDED]
        self._row = RowSpec(
            names=[name for name, _ in added],
            any_shape=sum(any_shape << c for c, (_, any_shape) in enumerate(added)),
            other_bytes=4 * self.buffer_size * self.n_envs * (len(self._SMALL) - len(self._ADDED)),
        )

    def stats(self) -> Stats:
        """Measures the buffer.

        :return: Its size now and when full, and each observation field's codec and back end
        """
        with self._store.lock:
            return self._store.stats(
                list(self._columns().values()),
                self.observations if self._is_dict else {_ONLY_FIELD: self.observations},
                items=self.size() * self.n_envs,
                capacity=self.buffer_size * self.n_envs,
                device=self._device(),
            )

    def __getstate__(self) -> dict[str, Any]:
        with self._store.lock:
            left_out = {*self._DERIVED, *self._OBSERVATIONS, *self._SMALL}
            kept = {k: v for k, v in attributes_of(self).items() if k not in left_out}
            state = snapshot.capture(self._store, self._columns()) | self._extra_state()
            state["attributes"] = _copy_arrays(kept)
        return snapshot.in_memory(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        with refusing_damage():
            store, columns = snapshot.load(state, self._IN_EPOCHS)
            for name, value in _copy_arrays(state["attributes"], only_read_only=True).items():
                assign(self, name, value)
            self._restore(state, store, columns)

    def _extra_state(self) -> dict[str, Any]:
        """More keys for a pickle or a file, which an override of `_restore` reads."""
        return {}

    def _restore(self, state: dict[str, Any], store: Store, columns: Columns) -> None:
        """Takes the data of a pickle or a file, once the spaces, sizes and cursor are set."""
        self._attach(store)
        self._set_columns(columns)
        self._check_columns()

    def _set_columns(self, columns: Columns) -> None:
        for (name, key), column in columns.items():
            if key is None:
                self.__dict__[name] = column
            else:
                self.__dict__.setdefault(name, {})[key] = column

    def _use_options(self, options: Options) -> None:
        """Gives a buffer that was just loaded other options. Its codec stays."""
        self._store.set_budget(options.max_bytes)
        if self._store.options != replace(options, codec=self._store.options.codec):
            state = snapshot.in_memory(snapshot.capture(self._store, self._columns()))
            self._store, columns = snapshot.load(state, self._IN_EPOCHS, options)
            self._set_columns(columns)

    def _before_changing(self, columns: list[Any], rows: Any) -> None:
        """Lets a save in another thread keep rows that are not changed through `Store.write`."""
        for hook in self._store.guard.before_write:
            hook(columns, rows)

    def _check_columns(self) -> None:
        """Raises unless each column is there, and fits the spaces and the capacity."""
        items = {"actions": (self.action_dim,), "dones": (), "timeouts": ()}
        columns = {name: self._rows_first(name) for name in self._SMALL}
        forms = {n: self._form_of(c, items.get(n), None) for n, c in columns.items()}
        for name in self._OBSERVATIONS:
            members = self._unnest(getattr(self, name)), self._unnest(self.obs_shape)
            for key, column, item in zip(self._spaces, *members, strict=True):
                columns[f"{name}/{key}"] = column
                forms[f"{name}/{key}"] = self._form_of(column, item, field_name(column))
        snapshot.check_columns(columns, forms, self.n_envs)

    def _form_of(
        self, column: Column, item: tuple[int, ...] | None, field: str | None
    ) -> ColumnForm:
        """Any dtype is allowed, since a pickle may hold arrays that the user has replaced."""
        # Spare rows are allowed, since people lower `buffer_size` on a buffer that they have.
        rows = max(len(column), self.buffer_size), self.n_envs
        is_flat = self._IN_EPOCHS and len(column) == self.buffer_size * self.n_envs
        if is_flat and column.shape != rows + (column.shape[2:] if item is None else item):
            # A rollout's `get` has merged the first two axes, and given scalars an axis.
            return ColumnForm((len(column),), (1,) if item == () else item, None, field)
        return ColumnForm(rows, item, None, field)

    def _rows_first(self, name: str) -> Any:
        """A small column, with its axes in the order steps, environments, and then any others."""
        return getattr(self, name)

    def _columns(self) -> Columns:
        columns: Columns = {}
        for name in (*self._OBSERVATIONS, *self._SMALL):
            value = getattr(self, name)
            members = value.items() if isinstance(value, dict) else [(None, value)]
            columns |= {(name, key): column for key, column in members}
        return columns

    def _allocate(self, action_dtype: Any) -> None:
        rows = (self.buffer_size, self.n_envs)
        shapes: Any = self.obs_shape if self._is_dict else {_ONLY_FIELD: self.obs_shape}
        fields = {}
        for key, space in self._spaces.items():
            shape = tuple(map(int, shapes[key]))
            spec = FieldSpec(key, shape, np.dtype(space.dtype), int(np.prod(rows)), int(rows[1]))
            fields[key] = self._store.new_columns(spec, rows, len(self._OBSERVATIONS))
        for at, name in enumerate(self._OBSERVATIONS):
            setattr(self, name, self._nest([columns[at] for columns in fields.values()]))
        for name in self._SMALL:
            shape, dtype = (rows, np.float32)
            if name == "actions":
                shape, dtype = (*rows, self.action_dim), action_dtype
            setattr(self, name, np.zeros(shape, dtype))

    def _nest(self, members: list[Any]) -> Any:
        """Turns one value for each field into an observation: a dict, or the only value."""
        return dict(zip(self._spaces, members, strict=True)) if self._is_dict else members[0]

    def _unnest(self, observation: Any) -> list[Any]:
        return [observation[key] for key in self._spaces] if self._is_dict else [observation]

    def _dict_values(self, observation: Any) -> list[Any]:
        """What `add` was given for each key of a Dict space."""
        if not isinstance(observation, Mapping):
            raise TypeError(
                f"the space is a Dict, so pass a dict with the keys {list(self._spaces)}, "
                f"not {type(observation).__name__}"
            )
        for key in self._spaces:
            if key not in observation:
                error = KeyError(key)  # As in SB3. Python shows the note from 3.11.
                note = f"An observation needs all of the keys {list(self._spaces)}."
                vars(error)["__notes__"] = [note]
                raise error
        return self._unnest(observation)

    def _tensors(self, columns: list[Any], index: Index | None = None) -> list[torch.Tensor]:
        """Turns a batch into tensors on `device`. Its observation columns come first."""
        device = self.device
        if type(device) is not torch.device:
            device = self._device()
        return self._store.tensors(columns, device, index)

    def _device(self) -> torch.device:
        """Users may assign a string to `device`, including SB3's `"auto"`."""
        device: torch.device | str = self.device
        return get_device(device) if device == "auto" else torch.device(device)


def positive(name: str, value: Any) -> int:
    if (count := whole_number(name, value, 0)) < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count


def _copy_arrays(values: dict[Any, Any], only_read_only: bool = False) -> dict[Any, Any]:
    """Gives a subclass's columns memory of their own, as a copy's other columns have.

    `copy.copy` would share them between two buffers, and Ray unpickles them as read-only.
    """
    copies = dict(values)
    for key, value in values.items():
        if type(value) is dict and any(type(member) is np.ndarray for member in value.values()):
            copies[key] = _copy_arrays(value, only_read_only)
        elif type(value) is np.ndarray and not (only_read_only and value.flags.writeable):
            copies[key] = value.copy()
    return copies
