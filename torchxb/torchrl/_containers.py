"""Takes TensorDicts, tensorclasses and nested dicts or tuples apart, and puts them together again.

An outline describes the containers of an item in JSON's types. It is None for a tensor, and for a
container a dict with its `type`, the `batch` axes that it has beyond the outermost container's, and
the outlines of its `members`.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor

from torchxb._table.fields import Path, entries, name_of

Outline: TypeAlias = dict[str, Any] | None

_BUILT_IN = {"dict": dict, "tuple": tuple, "list": list}


def tensors_of(data: Any, path: Path = ()) -> dict[Path, torch.Tensor]:
    """Each tensor in `data`, by the keys that lead to it."""
    if isinstance(data, torch.Tensor):
        return {path: data}
    tensors = {}
    for key, member in _members(data, path):
        if type(member) is torch.Tensor:
            tensors[(*path, key)] = member
        else:
            tensors |= tensors_of(member, (*path, key))
    return tensors


def outline_of(data: Any, batch_axes: int, earlier: Outline = None) -> Outline:
    """The outline of `data` without its first `batch_axes`, joined to an `earlier` one."""
    if isinstance(data, torch.Tensor):
        return None
    kind, batch = type(data).__name__, []
    if is_tensor_collection(data):
        name = f"{type(data).__module__}:{type(data).__qualname__}"
        kind, batch = name if is_tensorclass(data) else "TensorDict", data.batch_size[batch_axes:]
    outline = earlier or {"type": kind, "batch": list(batch), "members": {}}
    known = outline["members"]
    members = {k: outline_of(v, batch_axes, known.get(k)) for k, v in _members(data, ())}
    return outline | {"members": known | members}


def build(
    outline: Outline,
    tensor_at: Callable[[Path], torch.Tensor],
    batch: torch.Size,
    device: torch.device,
    path: Path = (),
) -> Any:
    """The containers of `outline`, around tensors whose leading axes are `batch`."""
    if outline is None:
        return tensor_at(path)
    kind = outline["type"]
    members = {
        key: build(member, tensor_at, batch, device, (*path, key))
        for key, member in outline["members"].items()
    }
    if kind in _BUILT_IN:
        return members if kind == "dict" else _BUILT_IN[kind](members.values())
    # The public constructor would check every shape again, which takes longer than the decoding.
    batch = torch.Size([*batch, *outline["batch"]])
    tensordict = TensorDict._new_unsafe(members, batch, device, nested=False)
    return tensordict if kind == "TensorDict" else _tensorclass(kind).from_tensordict(tensordict)


def check_outline(outline: Outline, shapes: dict[Path, tuple[int, ...]]) -> None:
    """Raises ValueError unless a loaded outline holds exactly the tensors of these shapes."""

    def paths(node: Outline, path: Path) -> Iterator[Path]:
        if node is None:
            yield path
            return
        if node["type"] not in (*_BUILT_IN, "TensorDict"):
            _tensorclass(node["type"])
        batch = tuple(torch.Size(node["batch"]))
        for key, member in node["members"].items():
            for inner in paths(member, (*path, key)):
                if shapes[inner][: len(batch)] != batch:
                    raise ValueError(f"{name_of(inner)!r} does not fit its TensorDict")
                yield inner

    if set(paths(outline, ())) != set(shapes):
        raise ValueError("its containers do not hold its fields")


def _members(data: Any, path: Path) -> Iterable[tuple[str, Any]]:
    if type(data) is TensorDict:
        return data.items()
    if isinstance(data, TensorDictBase) and not is_non_tensor(data):
        return entries(data, path).items()
    if is_tensorclass(data) and not is_non_tensor(data):
        return entries(data._tensordict, path).items()
    if type(data) in (tuple, list):
        return ((str(at), member) for at, member in enumerate(data))
    if type(data) is dict and all(isinstance(key, str) for key in data):
        return data.items()
    raise TypeError(
        f"cannot store {name_of(path)!r}, which is a {type(data).__name__}: a CompressedStorage "
        "holds tensors, in TensorDicts, tensorclasses, tuples and dicts with string keys"
    )


def _tensorclass(name: str) -> Any:
    """Looks only in modules that are already imported, so that loading a file runs no code."""
    module, _, qualified = name.partition(":")
    scope: Any = sys.modules.get(module)
    found = reduce(lambda o, key: getattr(o, "__dict__", {}).get(key), qualified.split("."), scope)
    if not (isinstance(found, type) and is_tensorclass(found)):
        raise TypeError(f"the tensorclass {name} must be imported, and defined outside a function")
    return found
