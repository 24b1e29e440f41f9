"""The attributes that a subclass, or its user, has added to a buffer.

Files and conversions keep plain data: numbers, text, arrays, tensors, and Python's containers of
these. Anything else is refused by name, unless the class lists it in `not_saved`, which says that
its constructor makes it again. docs/format.md describes the tree that stands in a file.
"""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from copy import deepcopy
from types import MemberDescriptorType, NoneType
from typing import Any

import numpy as np
import torch

from torchxb_kernels.interface import Array

_JSON_TYPES = NoneType, bool, int, str
_NUMBERS = {kind.__name__: kind for kind in (float, complex)}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, set, dict)}  # For a defaultdict.
_NUMBER_CODES = "?bhilqBHILQefdFD"  # NumPy's codes for the dtypes that a file can hold.
# A file's manifest has a size limit, so an attribute with more text than this goes in an array.
_MOST_MANIFEST_CHARACTERS = 4000


def attributes_of(owner: Any) -> dict[str, Any]:
    """Like `vars`, with the attributes in `__slots__` too."""
    classes = (vars(cls) for cls in type(owner).__mro__ if "__slots__" in vars(cls))
    slots = (n for cls in classes for n, v in cls.items() if isinstance(v, MemberDescriptorType))
    in_slots = {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return {**getattr(owner, "__dict__", {}), **in_slots}


def assign(owner: Any, name: str, value: Any) -> None:
    """Sets what `attributes_of` reads, without calling a subclass's property or `__setattr__`."""
    if isinstance(slot := getattr(type(owner), name, None), MemberDescriptorType):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def to_keep(owner: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that neither `owner` nor any of its classes lists in `not_saved`."""
    lists = (getattr(holder, "not_saved", ()) for holder in (owner, *type(owner).__mro__))
    listed = {name for names in lists for name in ([names] if isinstance(names, str) else names)}
    return {name: value for name, value in attributes.items() if name not in listed}


def copied(owner: Any, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Deep copies of the attributes to keep. Raises ValueError for one that is not plain data."""
    kept = to_keep(owner, attributes)
    for name, value in kept.items():
        _checked_tree(owner, name, value, lambda _: None)
    return deepcopy(kept)


def dump(
    owner: Any, attributes: Mapping[str, Any], pack: Callable[[Array], Any] = np.copy
) -> dict[str, Any]:
    """The attributes to keep, as a tree for a file. Raises ValueError for one that it cannot hold.

    `pack` gives what stands in the tree for an array. It may raise TypeError to refuse the array.
    """
    trees = {}
    for name, value in to_keep(owner, attributes).items():
        tree = _checked_tree(owner, name, value, lambda array: pack(_numbers(array)))
        # The manifest describes each array in about 200 characters.
        if len(json.dumps(tree, default=lambda _: " " * 200)) > _MOST_MANIFEST_CHARACTERS:
            tree = {"json": np.frombuffer(json.dumps(_tree(value, _as_text)).encode(), np.uint8)}
        trees[name] = tree
    return trees


def restore(owner: Any, trees: Mapping[str, Any], base: Any, device: torch.device) -> None:
    """Sets the attributes that `dump` gave. Tensors that were on an accelerator go to `device`.

    `base` has all of torchxb's own attributes and methods, which a file may not replace.
    """
    for name, tree in to_keep(owner, trees).items():
        if hasattr(base, name):
            raise ValueError(f"it has a second attribute {name!r}")
        assign(owner, name, _value(tree, device))


def refusal(owner: Any, name: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot keep {name!r}, since {reason}. If the constructor makes it again, list it in the "
        f"class, as in `not_saved = ({name!r},)`. A pickle keeps all of a {type(owner).__name__}"
    )


def _checked_tree(owner: Any, name: str, value: Any, pack: Callable[[Any], Any]) -> Any:
    try:
        return _tree(value, pack)
    except TypeError as error:
        raise refusal(owner, name, str(error)) from None
    except RecursionError:
        raise refusal(owner, name, "it contains itself") from None


def _tree(value: Any, pack: Callable[[Any], Any]) -> Any:
    """JSON's own values stand for themselves. Any other becomes `{its type: its content}`."""
    kind, name = type(value), type(value).__name__
    if kind in _JSON_TYPES:
        return value
    if kind in _NUMBERS.values():
        return {name: repr(value)}  # As text, since JSON has no infinity.
    if kind in _COLLECTIONS.values():
        return {name: [_tree(member, pack) for member in value]}
    if kind in _MAPPINGS.values():
        return {name: [[_tree(part, pack) for part in pair] for pair in value.items()]}
    if kind is defaultdict and value.default_factory in _DEFAULTS.values():
        return {name: [value.default_factory.__name__, _tree(dict(value), pack)]}
    if kind is deque:
        return {name: [value.maxlen, _tree(list(value), pack)]}
    if kind is bytes:
        return {name: value.hex()}
    if kind is torch.Tensor and not (value.requires_grad and value.is_leaf):
        return {"tensor" if value.is_cpu else "device tensor": pack(value)}
    if kind is np.ndarray or isinstance(value, np.generic):
        return {"array" if kind is np.ndarray else "scalar": pack(np.asarray(value))}
    raise TypeError(f"a {'trainable tensor' if kind is torch.Tensor else name} is not plain data")


def _value(tree: Any, device: torch.device) -> Any:
    """Undoes `_tree`."""
    if type(tree) in _JSON_TYPES:
        return tree
    ((kind, content),) = tree.items()
    if kind in _NUMBERS:
        return _NUMBERS[kind](content)
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_value(member, device) for member in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_value(k, device): _value(v, device) for k, v in content})
    if kind == "defaultdict":
        return defaultdict(_DEFAULTS[content[0]], _value(content[1], device))
    if kind == "deque":
        return deque(_value(content[1], device), content[0])
    if kind == "bytes":
        return bytes.fromhex(content)
    # A file wraps an array that it stores without the zeros at its end.
    array = _from_text(*content) if type(content) is list else getattr(content, "array", content)
    if type(array) is np.ndarray:
        if kind == "json":
            return _value(json.loads(array.tobytes()), device)
        if kind in ("array", "scalar"):
            return array if kind == "array" else array[()]
        if kind in ("tensor", "device tensor"):
            return torch.from_numpy(array).to("cpu" if kind == "tensor" else device)
    raise ValueError(f"an attribute has the impossible type {kind!r:.40}")


def _numbers(value: Any) -> Array:
    """An array or a tensor as an array that a file can hold. Raises TypeError if there is none."""
    try:
        array: Array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
    except TypeError:
        raise TypeError(f"a file cannot hold a {value.layout} tensor of {value.dtype}") from None
    if array.dtype.char not in _NUMBER_CODES or not array.dtype.isnative:
        raise TypeError(f"a file cannot hold an array of {array.dtype}")
    return array


def _as_text(value: Any) -> list[Any]:
    array = _numbers(value)
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def _from_text(dtype: str, shape: list[int], data: str) -> Array:
    return _numbers(np.frombuffer(base64.b64decode(data), dtype)).reshape(shape).copy()
