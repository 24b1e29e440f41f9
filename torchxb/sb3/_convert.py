"""Copies between replay buffers, SB3's or torchxb's.

Transitions go in through `add`, so that HER finds its episodes as it does in training. A subclass's
own `add` is passed over where its attributes are copied: it has already seen these transitions, and
the infos that it may read are gone.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.her import HerReplayBuffer

from torchxb._core.chunks import in_chunks, regroup
from torchxb._core.values import whole_number
from torchxb.sb3 import _attributes
from torchxb_kernels.interface import Array, Refs

# Each class comes before its bases, so the first match is the most specific.
_STOCK_CLASSES = (
    HerReplayBuffer,
    buffers.NStepReplayBuffer,
    buffers.DictReplayBuffer,
    buffers.ReplayBuffer,
)
_KEYWORDS: dict[type, tuple[str, ...]] = {
    HerReplayBuffer: ("n_sampled_goal", "goal_selection_strategy"),
    buffers.NStepReplayBuffer: ("n_steps", "gamma"),
}


def from_sb3(cls: Any, stock: Any, options: Mapping[str, Any]) -> Any:
    kind = next((kind for kind in _STOCK_CLASSES if isinstance(stock, kind)), None)
    if kind is None:
        raise TypeError(f"from_sb3() takes one of SB3's replay buffers, not {type(stock).__name__}")
    if kind.__name__.removeprefix("Dict") not in (cls._KIND, *cls._ALSO_FROM):
        raise TypeError(f"convert a {kind.__name__} with torchxb.sb3.{kind.__name__}.from_sb3()")
    arguments = {name: getattr(stock, name) for name in cls._ARGUMENTS if hasattr(stock, name)}
    buffer = _empty_like(stock, cls, arguments | dict(options))
    own = _attributes.own(stock, _bare(stock if hasattr(stock, "_store") else buffer))
    _attributes.copy_to_same_slots(stock, own, buffer)
    _copy_in_place(stock, buffer, buffer, cls._library_class().add if own else cls.add)
    buffer._take_over(stock, np.arange(stock.size() * stock.n_envs))
    return buffer


def to_sb3(buffer: Any) -> Any:
    kind = next(kind for kind in _STOCK_CLASSES if isinstance(buffer, kind))
    if getattr(buffer, "n_steps", 1) > 1:
        kind = buffers.NStepReplayBuffer
    if kind is buffers.ReplayBuffer and buffer._is_dict:
        kind = buffers.DictReplayBuffer
    if kind is buffers.NStepReplayBuffer and buffer._is_dict:
        raise TypeError("SB3 has no n-step buffer for Dict spaces")
    wanted = {"handle_timeout_termination", *_KEYWORDS.get(kind, ())}
    if kind is buffers.ReplayBuffer and not buffer.handle_timeout_termination:
        wanted.add("optimize_memory_usage")  # SB3 refuses it in every other case.
    stock = _empty_like(buffer, kind, {name: getattr(buffer, name) for name in wanted})
    _attributes.copy_to_same_slots(buffer, _attributes.own(buffer, _bare(buffer)), stock)
    _copy_in_place(buffer, stock, buffer, kind.add)
    return stock


def resized(
    buffer: Any, buffer_size: int | None, n_envs: int | None, options: Mapping[str, Any]
) -> Any:
    unchanged = buffer._arguments() | asdict(buffer._store.options)
    arguments = unchanged | dict(options)
    for name, value in ("buffer_size", buffer_size), ("n_envs", n_envs):
        if value is not None:
            arguments[name] = whole_number(name, value, 1)
    copy = _empty_like(buffer, type(buffer), arguments)
    # With this option the oldest row is never drawn, and from SB3 it comes half overwritten.
    skipped = buffer.n_envs if buffer.full and buffer.optimize_memory_usage else 0
    slots = _slots_by_age(buffer)[skipped:][-copy.buffer_size * copy.n_envs :]
    order, is_cut = regroup(len(slots), buffer.n_envs, copy.n_envs)
    if own := _attributes.own(buffer, _bare(buffer)):
        unused = _empty_like(buffer, type(buffer), unchanged)
        _attributes.copy_to_other_slots(buffer, own, copy, unused, slots[order])
    # Only n-step returns and HER look beyond a transition, and must not look across a cut.
    looks_ahead = isinstance(copy, HerReplayBuffer) or getattr(copy, "n_steps", 1) > 1
    _replay(buffer, slots[order], copy, is_cut & looks_ahead, buffer._library_class().add)
    copy._take_over(buffer, slots[order])
    return copy


def _bare(buffer: Any) -> Any:
    """A buffer of one row, with the attributes that torchxb gives `buffer` and no others."""
    smallest = {"buffer_size": 1, "device": "cpu", "backend": "numpy"}
    return _empty_like(buffer, buffer._library_class(), smallest)


def _empty_like(buffer: Any, cls: Any, arguments: dict[str, Any]) -> Any:
    kept = ["observation_space", "action_space", "device", "n_envs"]
    kept += ["env", "copy_info_dict"] if isinstance(buffer, HerReplayBuffer) else []
    same = {name: getattr(buffer, name) for name in kept}
    return cls(**same | {"buffer_size": buffer.buffer_size * buffer.n_envs} | arguments)


def _slots_by_age(buffer: Any) -> Refs:
    """`row * n_envs + env` of every transition, the oldest first."""
    slots = np.arange(buffer.size() * buffer.n_envs)
    return np.roll(slots, -buffer.pos * buffer.n_envs) if buffer.full else slots


def _copy_in_place(source: Any, target: Any, ours: Any, add: Callable[..., None]) -> None:
    """Copies each transition to the same slot, so that the same draws give the same samples.

    `ours` is whichever of the two buffers is torchxb's.
    """
    slots = _slots_by_age(source)
    target.pos = source.pos if source.full else 0
    _replay(source, slots, target, np.zeros(len(slots), np.bool_), add)
    for name in (*ours._SMALL, *ours._ARRAYS):
        setattr(target, name, getattr(source, name).copy())
    target.pos, target.full = source.pos, source.full


def _replay(source: Any, slots: Refs, target: Any, is_cut: Array, add: Callable[..., None]) -> None:
    """Adds the transitions in these slots. Those marked in `is_cut` end as at a time limit."""
    width = target.n_envs
    slots, is_cut = slots.reshape(-1, width), is_cut.reshape(-1, width)
    observed = source.observations
    columns = observed.values() if isinstance(observed, dict) else [observed]
    row_bytes = sum(c.nbytes for c in columns) * 2 * width // (source.buffer_size * source.n_envs)
    no_infos: list[dict[str, Any]] = [{}] * width
    for chunk in in_chunks(len(slots), row_bytes, "Converting"):
        index = rows, envs = np.divmod(slots[chunk], source.n_envs)
        obs = _pick(observed, index)
        if getattr(source, "next_observations", None) is None:  # SB3's optimize_memory_usage
            next_obs = _pick(observed, ((rows + 1) % source.buffer_size, envs))
        else:
            next_obs = _pick(source.next_observations, index)
        is_new_end = is_cut[chunk] & (source.dones[index] == 0)
        dones = source.dones[index] + is_new_end
        actions, rewards = source.actions[index], source.rewards[index]
        infos = source.infos[index] if getattr(source, "copy_info_dict", False) else None
        written = (target.pos + np.arange(len(rows))) % target.buffer_size
        for t in range(len(rows)):
            step_infos = no_infos if infos is None else deepcopy(list(infos[t]))
            step = _pick(obs, t), _pick(next_obs, t), actions[t], rewards[t], dones[t]
            add(target, *step, step_infos)
        target.timeouts[written] = np.maximum(source.timeouts[index], is_new_end)


def _pick(observations: Any, index: Any) -> Any:
    if isinstance(observations, dict):
        return {key: column[index] for key, column in observations.items()}
    return observations[index]
