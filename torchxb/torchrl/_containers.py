"""TorchRL's containers: TensorDicts, tensorclasses and lists, besides those that any table takes.

To the types of Note [Outlines] it adds `TensorDict`, and each tensorclass by its name. These have
the `batch` axes that they have beyond the outermost container's.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from torchxb._table import containers
from torchxb._table.containers import Outline, class_named, is_non_tensor, is_tensorclass, paths_of
from torchxb._table.leaf import Leaf
from torchxb._table.paths import Path, name_of
from torchxb.torchrl._texts import non_tensor


def fields_of(data: Any, path: Path = ()) -> dict[Path, Any]:
    """Each tensor or text in `data`, by the keys that lead to it."""
    if (inner := _members(data, path)) is None:
        return {path: data}
    fields = {}
    for name, member in inner.items():
        if type(member) is torch.Tensor:
            fields[(*path, name)] = member
        else:
            fields |= fields_of(member, (*path, name))
    return fields


def _members(data: Any, path: Path) -> Mapping[str, Any] | None:
    if type(data) is TensorDict:
        return dict(data.items())
    if data is None or isinstance(data, (torch.Tensor, str)) or is_non_tensor(data):
        return None
    if isinstance(data, np.ndarray) and data.dtype.kind in "OU":
        return None
    if isinstance(data, list):  # As in TorchRL, a list holds several tensors, or else is text.
        is_text = data and all(one is None or isinstance(one, str) for one in data)
        return None if is_text else {str(at): member for at, member in enumerate(data)}
    if (inner := containers.members(data, path)) is None:
        raise TypeError(
            f"cannot store {name_of(path)!r}, which is a {type(data).__name__}: a "
            "CompressedStorage holds tensors, text and None"
        )
    return inner


def outline_of(data: Any, batch_axes: int, earlier: Outline = None) -> Outline:
    """The outline of `data` without its first `batch_axes`, joined to an `earlier` one."""
    if (inner := _members(data, ())) is None:
        return None
    known = earlier["members"] if earlier else {}
    joined = known | {n: outline_of(one, batch_axes, known.get(n)) for n, one in inner.items()}
    if not is_tensor_collection(data):
        outline = containers.outline_of(data, joined)
    else:
        kind = containers.name_class(type(data)) if is_tensorclass(type(data)) else "TensorDict"
        outline = {"type": kind, "batch": list(data.batch_size[batch_axes:])}
    return (earlier or outline) | {"members": joined}


def wrap(rows: Sequence[int], device: torch.device, outline: Any, inner: dict[Any, Any]) -> Any:
    """A TensorDict or a tensorclass around values whose leading axes are `rows`."""
    batch = torch.Size([*rows, *outline["batch"]])
    for name, value in inner.items():
        if (value is None or type(value) in (str, list)) and outline["members"][name] is None:
            inner[name] = non_tensor(value, len(batch), device)
    # The public constructor would check every shape again, which takes longer than the decoding.
    tensordict = TensorDict._new_unsafe(inner, batch, device, nested=False)
    cls = None if outline["type"] == "TensorDict" else class_named(outline["type"])
    return tensordict if cls is None else cls.from_tensordict(tensordict)


def check_outline(outline: Outline, leaves: Mapping[Path, Leaf], path: Path = ()) -> None:
    """Raises ValueError unless the TensorDicts of a loaded outline can hold these fields."""
    if outline is None:
        if path not in leaves:
            raise ValueError("its containers do not hold its fields")
        return
    if outline["type"] not in ("dict", "tuple", "list", "record"):
        batch, cls = tuple(torch.Size(outline["batch"])), class_named(outline["type"])
        if any(leaves[inner].shape[: len(batch)] != batch for inner in paths_of(outline, path)):
            raise ValueError(f"the fields of {name_of(path)!r} do not fit its batch size")
        if cls is not None and not is_tensorclass(cls):
            raise ValueError(f"{outline['type']!r} is not a tensorclass")
    for name, member in outline["members"].items():
        check_outline(member, leaves, (*path, name))
