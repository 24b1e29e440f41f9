"""An object's own attributes, whether they lie in its dict or in `__slots__`."""

from collections.abc import Mapping
from types import MemberDescriptorType
from typing import Any

from torchxb._core.errors import warn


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


def warn_of_lost(call: str, cls: type, had: Mapping[str, Any], kept: Mapping[str, Any]) -> None:
    """Names the attributes that a buffer `had`, and that its file or copy did not plainly keep."""
    lost = sorted(n for n in had if n not in kept or not _is_plainly_equal(had[n], kept[n]))
    if lost:
        warn(
            f"{call}() does not keep the attributes {lost} of this {cls.__name__}. "
            "Carry them over yourself, store them as fields of the items, or use pickle."
        )


def _is_plainly_equal(one: object, other: object) -> bool:
    plain = int, float, str
    return one is other or (isinstance(one, plain) and isinstance(other, plain) and one == other)
