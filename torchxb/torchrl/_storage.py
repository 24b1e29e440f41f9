"""TorchRL's storage interface, on compressed contents."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torch.utils._pytree import tree_map, tree_map_only
from torchrl.data import ReplayBuffer, StorageCheckpointerBase, TensorStorage
from typing_extensions import Unpack

from torchxb._core.options import Options, OptionValues
from torchxb._core.stats import Stats
from torchxb._core.values import whole_number
from torchxb._io import archive, snapshot
from torchxb._io.archive import refusing_damage
from torchxb._io.atomic import FilePath
from torchxb._store.store import Store, StoreOwner
from torchxb.torchrl import _writers
from torchxb.torchrl._containers import fields_of
from torchxb.torchrl._contents import Contents
from torchxb.torchrl._rows import rows_at
from torchxb.torchrl._workers import Owner, Worker
from torchxb_kernels.interface import Assignment, Refs

_KIND, _FILE = "CompressedStorage", "storage.zip"
_UNCOMPRESSED = (
    "this is a checkpoint of one of TorchRL's own storages, such as LazyTensorStorage: load it "
    "into a buffer `old` with that storage, and call buffer.extend(old[:])"
)
_MOST_STEPS = 2**31 - 1  # TorchRL counts them in 32 bits.


class _Checkpointer(StorageCheckpointerBase):  # type: ignore[misc]
    """What `dumps` and `loads` call. The folder holds one file in torchxb's format."""

    def dumps(self, storage: "CompressedStorage", path: FilePath) -> None:
        folder = Path(path).expanduser()
        folder.mkdir(exist_ok=True)
        archive.write(folder / _FILE, storage._captured())

    def loads(self, storage: "CompressedStorage", path: FilePath) -> None:
        folder = Path(path).expanduser()
        if (folder / "storage_metadata.json").exists() and not (folder / _FILE).exists():
            raise ValueError(_UNCOMPRESSED)
        is_on_disk = storage._store.options.directory is not None  # It may not fit in memory.
        storage._restore(snapshot.read_file(folder / _FILE, _KIND, mmap=is_on_disk))

    def register_save_hook(self, hook: Any) -> None:
        raise TypeError("a CompressedStorage is saved as it is, so it takes no hooks")

    register_load_hook = register_save_hook


class CompressedStorage(StoreOwner, TensorStorage):  # type: ignore[misc]
    """Goes where TorchRL's `LazyTensorStorage` does, and gives the same batches from the same seed.

    :param max_size: The capacity in steps, over all of the storage's axes
    :param device: Where samples go, or `auto` for the device of the first data
    :param ndim: How many leading axes of the data are the storage's, as in `LazyTensorStorage`
    :param options: Keyword options, such as `codec` and `max_bytes`. Keys are joined by "/"
    :raises ValueError: If a size or an option is impossible
    :raises BackendUnavailableError: If `backend` cannot run here

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from torchrl.data import TensorDictReplayBuffer
    >>> from torchxb.torchrl import CompressedStorage
    >>> buffer = TensorDictReplayBuffer(storage=CompressedStorage(1_000_000), batch_size=32)
    >>> _ = buffer.extend(TensorDict(pixels=torch.ones(100, 4, 84, 84).byte(), batch_size=[100]))
    >>> buffer.sample()["pixels"].shape
    torch.Size([32, 4, 84, 84])
    """

    __module__ = "torchxb.torchrl"
    _default_checkpointer = _Checkpointer
    shared_init = False

    device: Any
    max_size: int
    initialized: bool
    _len: int
    _link: Owner | Worker
    _view: tuple[Any, Any] | None = None  # a view of each column, and these in their containers

    def __init__(
        self,
        max_size: float,
        *,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        **options: Unpack[OptionValues],
    ) -> None:
        max_size = whole_number("max_size", max_size, 1, _MOST_STEPS)
        ndim = whole_number("ndim", ndim, 1)
        super().__init__(None, max_size, device=device, ndim=ndim)
        known = None if self.device == "auto" else self.device
        store = Store(Options(**options), known)
        self._contents = Contents(store, (max_size,), known or torch.device("cpu"))
        self._names: list[str | None] = []  # of the batch axes after the first, if any has one
        self._revision = 0  # of the steps that this process has
        Owner().attach(self)

    @property
    def _store(self) -> Store:  # type: ignore[override]
        return self._contents.table.store

    @property
    def _storage(self) -> Any:
        """What TorchRL's samplers take for the whole uncompressed storage."""
        if not self.initialized:
            return None
        with self._store.lock:
            columns = self._contents.views.columns()
            if self._view is None or self._view[0] is not columns:
                self._view = columns, self._named(self._contents.view(), 1)
            return self._view[1]

    @_storage.setter
    def _storage(self, nothing: None) -> None:
        self._view = None

    @property
    def _total_shape(self) -> torch.Size | None:
        if isinstance(self._link, Worker) and self._link.shape:
            return self._link.shape[: self.ndim]
        return self._contents.shape[: self.ndim] if self.initialized else None

    def stats(self) -> Stats:
        """Measures the storage.

        :return: Its size now and when full, and each field's codec and back end
        """
        with self._store.lock:
            steps = len(self) * self._contents.shape[self.ndim :].numel()
            return self._contents.table.stats(steps)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        """Writes at any index. If it raises, the stored steps and the length are as they were.

        :param cursor: An integer, a slice, integers, a mask, or a tuple of these for each axis
        :param data: A TensorDict, a tensorclass, a tensor, or dicts or tuples of tensors. A list
            holds one of these for each index
        :param set_cursor: Whether these are new steps, as from a writer, which add to the length
        :raises ValueError: If a tensor has the wrong shape, or values that its field cannot hold
        :raises TypeError: If the data holds anything but tensors, text and None
        :raises MemoryError: If the steps would pass `max_bytes`
        :raises RuntimeError: If an append would leave a gap, or another process made the storage
            and its buffer is not shared
        """
        try:
            write = self._link.set if isinstance(self._link, Worker) else self._set
            write(cursor, _stacked(data) if isinstance(data, list) else data, set_cursor)
        except BaseException:
            if set_cursor:
                _writers.rewind(self, cursor)
            raise

    def _set(self, cursor: Any, data: Any, set_cursor: bool) -> None:
        with self._store.lock:
            if set_cursor:
                _writers.require_no_gap(self, cursor)
            contents = self._contents if self.initialized else self._first_contents(cursor, data)
            rows = rows_at(cursor, contents.shape)
            batch_axes = data.batch_dims if is_tensor_collection(data) else rows.ndim
            updates = self._counts_after(contents, rows if set_cursor else None)
            if not self.initialized:
                names = data.names if is_tensor_collection(data) else []
                names = names[batch_axes - len(contents.shape) + 1 :]
                updates += self._adopting(contents, names if any(names) else [], True)
            contents.write(rows, data, batch_axes, set_cursor, updates)
            if set_cursor:
                self._last_cursor = cursor

    def _append_encoded(self, cursor: Any, at: list[int], values: dict[Any, Any]) -> None:
        _writers.require_no_gap(self, cursor)
        contents, streams = self._contents, np.zeros(len(at), np.int64)
        updates = self._counts_after(contents, rows_at(cursor, contents.shape))
        contents.put(contents.table.require_schema(), at, values, streams, True, updates)
        self._last_cursor = cursor

    def _counts_after(self, contents: Contents, appended: Refs | None) -> list[Assignment]:
        """What TorchRL's own `set` does besides storing, as part of the write's one commit.

        TorchRL keeps these counts in `multiprocessing.Value`s. Their C objects are assigned, since
        a commit must run no Python code.
        """
        revision = self._mutation_revision_value.get_obj()
        following = revision.value + 1
        updates: list[Assignment] = [(revision, "value", following), (self, "_revision", following)]
        if appended is not None and appended.size:
            length, capacity = self._len_value.get_obj(), contents.shape[: self.ndim].numel()
            steps = appended.size * capacity // contents.table.capacity
            last = appended.item(-1) * contents.shape[0] // contents.table.capacity
            updates.append((length, "value", min(length.value + steps, capacity)))
            updates.append((self._last_cursor_index_value.get_obj(), "value", last))
        return updates

    def _first_contents(self, cursor: Any, data: Any) -> Contents:
        if isinstance(cursor, tuple):
            raise ValueError("the first write fixes the storage's shape: index only its first axis")
        first = next((x for x in fields_of(data).values() if isinstance(x, torch.Tensor)), None)
        if first is None:
            raise ValueError("there is no tensor in the data")
        axes = 1 if isinstance(cursor, slice) else torch.as_tensor(cursor).ndim
        batch = data.batch_size if is_tensor_collection(data) else first.shape
        inner = batch[axes : None if is_tensor_collection(data) else axes + self.ndim - 1]
        if len(batch) < axes or len(inner) < self.ndim - 1 or not inner.numel():
            raise ValueError(
                f"with ndim={self.ndim} this write needs {axes + self.ndim - 1} batch axes, none "
                f"of them empty, and the data has {tuple(batch)}"
            )
        length = -(-self.max_size // inner[: self.ndim - 1].numel())
        device = first.device if self.device == "auto" else self.device
        return Contents(self._store, (length, *inner), device)

    def _adopting(self, contents: Contents, names: list[Any], has_fields: bool) -> list[Assignment]:
        new = {"_contents": contents, "_names": names, "initialized": has_fields, "_view": None}
        if has_fields:
            size = contents.shape[: self.ndim].numel()
            new |= {"device": contents.table.device, "max_size": size}
        return [(self, name, value) for name, value in new.items()]

    def get(self, index: Any) -> Any:
        """Reads at any index.

        :param index: An integer, a slice, integers, a mask, a tuple of these, or a key
        :return: The steps, on `device`. Integers, slices and keys give a view, which decodes
            nothing until a compressed tensor in it is used, and stores in-place changes
        :raises RuntimeError: If nothing has been written yet
        :raises IndexError: If the index lies beyond the stored steps
        """
        self._require_readable()
        if type(index) is slice and index == slice(None):
            _refuse_key_assignment()
        parts = index if isinstance(index, tuple) else (index,)
        with self._store.lock:
            if all(map(_gives_view, parts)):
                index = index.item() if hasattr(index, "item") else index
                if not is_tensor_collection(self._storage):
                    return self._contents.view_at(self._len_along_dim0, index)
                view = super().get(index)
                return view.copy() if view is self._storage else view
            return self._named(self._contents.read(self._rows(index)), len(parts))

    def __getitem__(self, index: Any) -> Any:
        # Slice samplers index with a tuple of tensors to read the flags of the steps that they
        # chose, and the buffer then calls `get` for the batch. Only that should decode.
        if type(index) is tuple and all(isinstance(part, torch.Tensor) for part in index):
            self._require_readable()
            with self._store.lock:
                return self._named(self._contents.read_small_fields(self._rows(index)), len(index))
        return self.get(index)

    def _rows(self, index: Any) -> Refs:
        return rows_at(index, (self._len_along_dim0, *self._contents.shape[1:]))

    def _named(self, data: Any, indexed_axes: int) -> Any:
        """Gives the batch axes that an index has left alone their names."""
        names = self._names[indexed_axes - 1 :]
        if any(names) and data.batch_dims >= len(names):
            data.names = [None] * (data.batch_dims - len(names)) + names
        return data

    def _empty(self) -> None:
        self._require_owner()
        with self._store.lock:
            self._view, updates = None, self._counts_after(self._contents, None)
            self._contents.clear([*updates, (self._len_value.get_obj(), "value", 0)])

    # TorchRL shares a storage's length between processes. The frames are not shared, so another
    # process reads its own copy of them, and only for as long as that is current.

    def _bump_mutation_revision(self) -> None:
        super()._bump_mutation_revision()
        self._revision = self._mutation_revision

    def _require_owner(self) -> None:
        if isinstance(self._link, Worker):
            raise RuntimeError("only the process that made a storage can empty or load it")

    def _require_readable(self) -> None:
        if not self.initialized:
            raise RuntimeError("Cannot get elements out of a non-initialized storage.")
        if isinstance(self._link, Worker) and self._revision != self._mutation_revision:
            raise RuntimeError(
                "this process has a copy of a CompressedStorage that has since been written to: "
                "sample in the process that made it, where prefetch= gives threads"
            )

    def _share_memory_(self) -> None:
        """Workers read a copy."""

    def _fork_safe(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, still compressed, which `torch.save` writes and `torch.load` reads safely.

        :return: Plain values and tensors
        """
        state = snapshot.in_memory(self._captured())
        return dict(tree_map_only(np.ndarray, partial(torch.tensor, device="cpu"), state))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces the contents.

        :param state_dict: What `state_dict` returned, for the same `max_size` and `ndim`
        :raises FormatError: If it is damaged
        :raises ValueError: If it is of a storage of another size, or of one of TorchRL's
        """
        if "_storage" in state_dict:
            raise ValueError(_UNCOMPRESSED)
        arrays = tree_map_only(torch.Tensor, lambda t: t.numpy(force=True).copy(), state_dict)
        self._restore(dict(arrays))

    def _captured(self) -> dict[str, Any]:
        with self._store.lock:
            return self._contents.capture() | {
                "kind": _KIND,
                "ndim": self.ndim,
                "names": self._names,
                "length": len(self),
                "cursor": self._last_cursor_index,
            }

    def _restore(self, state: dict[str, Any]) -> None:
        """The records keep their codec. The other options stay this storage's."""
        self._require_owner()
        contents = Contents.from_state(state, self._contents.table.device, self._store.options)
        with refusing_damage():
            ndim, names = whole_number("ndim", state["ndim"], 1), list(state["names"])
            shape, cursor = contents.shape[:ndim], state["cursor"]
            most = 0 if contents.table.schema is None else shape.numel()
            length = whole_number("length", state["length"], 0, most)
            if cursor is not None:
                whole_number("cursor", cursor, 0, shape[0] - 1)
            if len(names) not in (0, len(contents.shape) - 1) or (most and len(shape) < ndim):
                raise ValueError("its axes do not fit its shape")
        if ndim != self.ndim or shape[0] != -(-self.max_size // shape[1:].numel()):
            raise ValueError(
                f"the saved storage has max_size={shape.numel()} and ndim={ndim}, and this one has "
                f"max_size={self.max_size} and ndim={self.ndim}"
            )
        with self._store.lock:
            replaced = self._contents
            self._store.commit(self._adopting(contents, names, contents.table.schema is not None))
            self._len = length
            self._set_last_cursor(cursor)
            self._bump_mutation_revision()
            replaced.views.move_to(contents.views, replaced.table.columns)

    def __getstate__(self) -> dict[str, Any]:
        with self._store.lock:
            state: dict[str, Any] = super().__getstate__()
            captured = self._contents.capture()
        state["_contents"] = snapshot.in_memory(captured), self._contents.table.device
        state.pop("_view", None)
        if type(self.checkpointer) is _Checkpointer:  # A pickle names no private class.
            state["_checkpointer"] = None
        link = self._link.for_pickle()  # With none, the copy has a length of its own.
        state["_link"] = {"address": link.address} if isinstance(link, Worker) else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._contents = Contents.from_state(*state["_contents"])
        self.checkpointer = state["_checkpointer"]
        link = self.__dict__.pop("_link", None)
        (Owner() if link is None else Worker(link["address"])).attach(self)


def _refuse_key_assignment() -> None:
    """Raises if this read is for `buffer[key] = value`, whose value would be lost.

    TorchRL sets the key on a temporary TensorDict, `buffer[:]`, and never tells the storage. A
    transform's own assignments look just the same, so only the caller shows which this is.
    """
    frame, assignment = inspect.currentframe(), inspect.unwrap(ReplayBuffer.__setitem__).__code__
    while frame is not None and frame.f_code is not assignment:
        frame = frame.f_back
    key = None if frame is None else frame.f_locals["index"]
    if isinstance(key, str) or (isinstance(key, tuple) and isinstance(key[0], (str, tuple))):
        raise RuntimeError(
            f"TorchRL would not pass buffer[{key!r}] = value on to the storage. Call "
            f"buffer.set_({key!r}, value), or for a new key assign to buffer[: len(buffer)]"
        )


def _gives_view(part: Any) -> bool:
    """Whether torch would answer this part of an index with a view, and not with a copy."""
    is_basic = part is None or part is Ellipsis or isinstance(part, (int, slice, str))
    return is_basic or getattr(part, "ndim", None) == 0


def _stacked(items: list[Any]) -> Any:
    if items and is_tensor_collection(items[0]):
        return torch.stack(items)

    def stack(*values: Any) -> Any:
        return (
            torch.stack(values) if isinstance(values[0], torch.Tensor) else np.array(values, object)
        )

    return tree_map(stack, *items)
