"""Copies between replay buffers, SB3's or torchxb's.

Transitions go in through `add`, so that HER finds its episodes as it does in training. A subclass's
own `add` is bypassed where its attributes are copied: it has already seen these transitions, and
the infos that it may read are gone.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.her import HerReplayBuffer
from typing_extensions import Self, Unpack

from torchxb._core import attributes
from torchxb._core.chunks import in_chunks, regroup
from torchxb._core.options import OptionValues
from torchxb._core.values import whole_number
from torchxb._store.store import Store
from torchxb.sb3 import _attributes
from torchxb.sb3._files import SavedBuffer, empty_like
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


class ConvertibleBuffer(SavedBuffer):
    """Gives the replay buffers `from_sb3`, `to_sb3` and `converted`."""

    _DERIVED: ClassVar[tuple[str, ...]] = (*SavedBuffer._DERIVED, "_may_have_restarted")

    optimize_memory_usage: bool
    handle_timeout_termination: bool
    n_steps: int

    def _attach(self, store: Store) -> None:
        super()._attach(store)
        # If this is True, the next `add` checks whether each open episode goes on.
        self._may_have_restarted = False

    def _looks_ahead(self) -> bool:
        """Whether samples use the steps after a transition, so that episodes' ends matter."""
        return isinstance(self, HerReplayBuffer) or self.n_steps > 1

    @classmethod
    def from_sb3(cls, stock: buffers.ReplayBuffer | None, **options: Unpack[OptionValues]) -> Self:
        """Compresses one of SB3's replay buffers.

        :param stock: SB3's buffer, or one of a subclass. It is not changed
        :param options: Keyword options for the new buffer, such as `codec` and `max_bytes`
        :return: A copy that gives the same samples from the same seed
        :raises TypeError: If `stock` is of another kind. The message names the class to use
        :raises ValueError: If `stock` has an attribute that is not plain data or in `not_saved`
        """
        kind = next((kind for kind in _STOCK_CLASSES if isinstance(stock, kind)), None)
        if kind is None:
            raise TypeError(
                f"from_sb3() takes one of SB3's replay buffers, not {type(stock).__name__}"
            )
        is_her = issubclass(cls, HerReplayBuffer)
        # An n-step class puts discounts in its samples, and must not make up the gamma for them.
        gamma = options.get("gamma", getattr(stock, "gamma", None))
        lacks_gamma = issubclass(cls, buffers.NStepReplayBuffer) and gamma is None
        if is_her != (kind is HerReplayBuffer) or lacks_gamma:
            raise TypeError(
                f"convert a {kind.__name__} with torchxb.sb3.{kind.__name__}.from_sb3()"
            )
        return cls._copy_of(stock, options)

    def to_sb3(self) -> buffers.ReplayBuffer:
        """Decompresses the buffer.

        :return: A copy in SB3's class of the same kind, with any attributes of a subclass
        :raises TypeError: For n-step returns on a Dict space, which SB3 has no class for
        :raises ValueError: If a subclass has an attribute that is not plain data or in `not_saved`
        """
        kind: Any = next(kind for kind in _STOCK_CLASSES if isinstance(self, kind))
        if self.n_steps > 1:
            kind = buffers.NStepReplayBuffer
        if kind is buffers.ReplayBuffer and self._is_dict:
            kind = buffers.DictReplayBuffer
        if kind is buffers.NStepReplayBuffer and self._is_dict:
            raise TypeError("SB3 has no n-step buffer for Dict spaces")
        wanted = {"handle_timeout_termination", *_KEYWORDS.get(kind, ())}
        if kind is buffers.ReplayBuffer and not self.handle_timeout_termination:
            wanted.add("optimize_memory_usage")  # SB3 refuses it in every other case.
        stock: buffers.ReplayBuffer = empty_like(self, kind, {n: getattr(self, n) for n in wanted})
        with self._store.lock:
            _copy_in_place(self, stock, self._own_attributes(self), self._SMALL, kind.add)
        return stock

    def converted(
        self,
        buffer_size: int | None = None,
        *,
        n_envs: int | None = None,
        **options: Unpack[OptionValues],
    ) -> Self:
        """Copies the buffer to another size, number of environments or options.

        A subclass's arrays with the axes `(buffer_size, n_envs, ...)` follow their transitions.

        :param buffer_size: The copy's capacity in transitions. By default, the same
        :param n_envs: The copy's number of environments. By default, the same
        :param options: Keyword options to change, such as `codec` and `max_bytes`
        :return: A new buffer of this class, with as many of the newest transitions as fit
        :raises ValueError: If a size is below 1, or a subclass has data that cannot be moved
        """
        unchanged = self._arguments() | asdict(self._store.options)
        arguments = unchanged | dict(options)
        for name, value in ("buffer_size", buffer_size), ("n_envs", n_envs):
            if value is not None:
                arguments[name] = whole_number(name, value, 1)
        copy: Self = empty_like(self, type(self), arguments)
        with self._store.lock:
            own = self._own_attributes(self)
            if own and (copy.buffer_size, copy.n_envs) == (self.buffer_size, self.n_envs):
                # If no row moves, the subclass's data stays right whatever it means.
                return self._copy_of(self, arguments)
            # With this option the oldest row is never drawn, and from SB3 it is half overwritten.
            skipped = self.n_envs if self.full and self.optimize_memory_usage else 0
            slots = _slots_by_age(self)[skipped:][-copy.buffer_size * copy.n_envs :]
            order, is_cut = regroup(len(slots), self.n_envs, copy.n_envs)
            if own:
                unused = empty_like(self, type(self), unchanged)
                _attributes.move(self, own, copy, unused, slots[order])
            is_cut &= copy._looks_ahead()
            _add_all(self, slots[order], copy, is_cut, self._library_class().add)
            copy._finish_copy(self, slots[order])
        return copy

    @classmethod
    def _copy_of(cls, source: Any, changed: Mapping[str, Any]) -> Self:
        """A copy of any replay buffer, slot for slot, with these arguments `changed`."""
        arguments = {n: getattr(source, n) for n in cls._ARGUMENTS if hasattr(source, n)}
        copy: Self = empty_like(source, cls, arguments | dict(changed))
        own = (source if isinstance(source, SavedBuffer) else copy)._own_attributes(source)
        add = cls._library_class().add if own else cls.add
        _copy_in_place(source, copy, attributes.to_keep(copy, own), cls._SMALL, add)
        copy._finish_copy(source, np.arange(source.size() * source.n_envs))
        return copy

    def _finish_copy(self, source: Any, slots: Refs) -> None:
        """Copies what `add` does not, once these slots of `source` are this buffer's first ones."""
        self._may_have_restarted = getattr(source, "_may_have_restarted", False)


def _slots_by_age(buffer: Any) -> Refs:
    """`row * n_envs + env` of every transition, the oldest first."""
    slots = np.arange(buffer.size() * buffer.n_envs)
    return np.roll(slots, -buffer.pos * buffer.n_envs) if buffer.full else slots


def _copy_in_place(
    source: Any, target: Any, own: Mapping[str, Any], small: tuple[str, ...], add: Any
) -> None:
    """Copies each transition to the same slot, so that the same draws give the same samples.

    `own` has a subclass's attributes, and `small` names the columns besides the observations.
    """
    for name, value in attributes.copied(source, own).items():
        attributes.assign(target, name, value)
    slots = _slots_by_age(source)
    target.pos = source.pos if source.full else 0
    _add_all(source, slots, target, np.zeros(len(slots), np.bool_), add)
    for name in (*small, "_current_ep_start") if isinstance(source, HerReplayBuffer) else small:
        setattr(target, name, getattr(source, name).copy())
    target.pos, target.full = source.pos, source.full


def _add_all(
    source: Any, slots: Refs, target: Any, is_cut: Array, add: Callable[..., None]
) -> None:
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
