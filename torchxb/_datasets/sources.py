"""Opens a dict, an .npz or an HDF5 file as arrays that are read a slice at a time."""

import importlib
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from torchxb_kernels.interface import Array


@contextmanager
def opened(source: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(source, Mapping):
        yield source
        return
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            f"pass a dict, or the path of an .npz or HDF5 file, not {type(source).__name__}"
        )
    source = Path(source).expanduser()
    with source.open("rb") as file, ExitStack() as stack:
        if file.read(2) == b"PK":
            try:
                yield _npz_arrays(stack.enter_context(zipfile.ZipFile(file)), stack)
            except zipfile.BadZipFile as error:
                raise ValueError(f"{source} is cut short or damaged: {error}") from error
            return
        h5py = import_extra("h5py", "hdf5", "a file that is not an .npz")
        if not h5py.is_hdf5(source):
            raise ValueError(f"{source} is neither an .npz nor an HDF5 file")
        yield stack.enter_context(h5py.File(source, "r"))


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{purpose} needs {module}: pip install 'torchxb[{extra}]'") from error


def _npz_arrays(archive: zipfile.ZipFile, stack: ExitStack) -> dict[str, Any]:
    """The arrays of an .npz. A slash in a name makes a nested dict, like a group in HDF5."""
    arrays: dict[str, Any] = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            *groups, last = name.removesuffix(".npy").split("/")
            parent = arrays
            for group in groups:
                parent = parent.setdefault(group, {})
            parent[last] = _NpyStream(
                name.removesuffix(".npy"), stack.enter_context(archive.open(name))
            )
    return arrays


class _NpyStream:
    """Reads slices of an array in an .npz, which `np.load` would read whole.

    Going back to an earlier row is slow, since a zip member is then read again from its start.
    """

    def __init__(self, name: str, file: IO[bytes]) -> None:
        is_short = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        self._name, self._file, self._start = name, file, file.tell()
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self.dtype.hasobject:
            raise TypeError(
                f"{self._name!r} holds pickled objects, and reading those could run code. Pass a "
                "dict of the arrays that you need in place of the file"
            )
        if self._is_fortran:  # The rows are not contiguous, so the array is read whole.
            if self._whole is None:
                self._whole = self._read(0, self.shape[::-1]).T
            return self._whole[rows]
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start * math.prod(self.shape[1:]), (stop - start, *self.shape[1:]))

    def _read(self, skipped: int, shape: tuple[int, ...]) -> Array:
        self._file.seek(self._start + skipped * self.dtype.itemsize)
        data = self._file.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)
