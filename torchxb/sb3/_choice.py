"""Chooses the class and keywords of a `compressed` model's buffer, and records them for `load`.

Note [A saved model does not need torchxb]
SB3 saves a model's attributes and pickles any class among them, so a torchxb class in
`replay_buffer_class`, or a torchxb option in `replay_buffer_kwargs`, stops plain SB3 from loading
it. Those attributes, and their rollout equivalents, therefore hold only what SB3 understands. The
rest goes in `_torchxb_buffer`, as a class name and plain values, which SB3 loads and ignores. A
`directory` describes one machine, so it goes in `_torchxb_directory`, which is not saved.
"""

from importlib import import_module
from typing import Any

from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers

from torchxb._core.options import OptionValues
from torchxb.sb3._base import CompressedBuffer

_SB3_PACKAGES = "stable_baselines3", "sb3_contrib"
_OUR_MODULES = "torchxb.sb3", "torchxb.sb3.contrib"
_HER_KEYWORDS = "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"
_FOR_ANY_CLASS = {*OptionValues.__annotations__, "optimize_memory_usage"}


def choose(model: Any, kind: str, default: str) -> tuple[Any, dict[str, Any]]:
    """The class and keywords of a model's "replay" or "rollout" buffer.

    Moves what SB3 does not understand: see Note [A saved model does not need torchxb].
    """
    given, kwargs = getattr(model, f"{kind}_buffer_class"), getattr(model, f"{kind}_buffer_kwargs")
    moved = vars(model).setdefault("_torchxb_buffer", {"class": None, "kwargs": {}})
    _forget_replaced(moved, vars(model).pop("_torchxb_replaced", ()), kind, given)
    unsaved = vars(model).setdefault("_torchxb_directory", {})
    everything = model._buffer_options | moved["kwargs"] | unsaved | kwargs
    if "directory" in kwargs:
        kwargs = dict(kwargs)
        unsaved["directory"] = kwargs.pop("directory")
        setattr(model, f"{kind}_buffer_kwargs", kwargs)
    if given is not None and not is_stock(given):
        if not (isinstance(given, type) and issubclass(given, CompressedBuffer)):
            raise TypeError(
                f"compressed() cannot replace the custom buffer {given!r}: derive it from "
                f"torchxb's {default} instead of SB3's"
            )
        if not is_ours(given):  # Only the user's code can load the user's class.
            return given, everything
        moved["class"] = given.__name__
        given = HerReplayBuffer if issubclass(given, HerReplayBuffer) else None
        setattr(model, f"{kind}_buffer_class", given)
    understood = {"handle_timeout_termination", *_HER_KEYWORDS}
    if given is buffers.NStepReplayBuffer:
        understood |= {"n_steps", "gamma"}
    moved["kwargs"] |= {key: value for key, value in kwargs.items() if key not in understood}
    setattr(model, f"{kind}_buffer_kwargs", {k: v for k, v in kwargs.items() if k in understood})
    return our_class(moved["class"] or (given.__name__ if given else default)), everything


def _forget_replaced(moved: dict[str, Any], replaced: Any, kind: str, given: Any) -> None:
    """Drops what was moved out of the attributes that the caller of `load` has `replaced`."""
    kept = set(moved["kwargs"])
    if f"{kind}_buffer_class" in replaced and moved["class"]:
        if not (isinstance(given, type) and issubclass(given, our_class(moved["class"]))):
            kept &= _FOR_ANY_CLASS
        moved["class"] = None
    if f"{kind}_buffer_kwargs" in replaced:
        kept &= {"optimize_memory_usage"}  # It was an attribute of its own.
    kept -= {"optimize_memory_usage"}.intersection(replaced)
    moved["kwargs"] = {key: value for key, value in moved["kwargs"].items() if key in kept}


def is_stock(buffer_class: Any) -> bool:
    return getattr(buffer_class, "__module__", "").partition(".")[0] in _SB3_PACKAGES


def is_ours(buffer_class: type) -> bool:
    """Whether it is one of torchxb's own classes, and not a subclass."""
    return buffer_class.__module__ in _OUR_MODULES


def our_class(name: str) -> Any:
    is_contrib = name.startswith(("Maskable", "Recurrent"))
    return getattr(import_module(_OUR_MODULES[is_contrib]), name)
