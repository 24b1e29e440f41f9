"""`compressed`, which gives an algorithm the torchxb buffer that matches the one SB3 would pick.

Note [A saved model does not need torchxb]
SB3 saves a model's attributes and pickles any class among them, so a torchxb class in
`replay_buffer_class`, or a torchxb option in `replay_buffer_kwargs`, stops plain SB3 from loading
it. Those attributes, and their rollout equivalents, therefore hold only what SB3 understands. The
rest goes in `_torchxb_buffer`, as a class name and plain values, which SB3 loads and ignores. A
`directory` describes one machine, so it goes in `_torchxb_directory`, which is not saved.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, ClassVar, SupportsIndex, TypeVar, Unpack

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from torchxb._core.errors import warn
from torchxb._core.options import Options, OptionValues
from torchxb.sb3._base import CompressedBuffer

AlgorithmT = TypeVar("AlgorithmT", bound=BaseAlgorithm)

_SB3_PACKAGES = "stable_baselines3", "sb3_contrib"
_OUR_MODULES = "torchxb.sb3", "torchxb.sb3.contrib"
_HER_KEYWORDS = "n_sampled_goal", "goal_selection_strategy", "copy_info_dict"


def compressed(algorithm: type[AlgorithmT], **options: Unpack[OptionValues]) -> type[AlgorithmT]:
    """Makes a subclass of an algorithm that keeps its observations compressed.

    It takes the algorithm's own arguments, and trains to the same weights from the same seed. Its
    saved models load in plain SB3, and it loads theirs.

    :param algorithm: A class of SB3 or sb3-contrib, such as `DQN` or `RecurrentPPO`, or a subclass
    :param options: Keyword options for the buffer, such as `codec` and `max_bytes`
    :return: The subclass
    :raises TypeError: If `algorithm` is not a class with a replay or a rollout buffer
    :raises ValueError: If an option is impossible

    >>> from stable_baselines3 import DQN
    >>> from torchxb.sb3 import compressed
    >>> model = compressed(DQN)("MlpPolicy", "CartPole-v1", n_steps=3).learn(100)
    >>> model.replay_buffer.stats().items
    100
    """
    if not (isinstance(algorithm, type) and issubclass(algorithm, BaseAlgorithm)):
        raise TypeError(f"compressed() takes an algorithm's class, such as DQN, not {algorithm!r}")
    if not issubclass(algorithm, (OffPolicyAlgorithm, OnPolicyAlgorithm)):
        raise TypeError(f"{algorithm.__name__} has no buffer to compress: use it as it is")
    Options(**options)  # A wrong option is reported here, before any environment is made.
    namespace = {
        "__module__": __name__,
        "__doc__": algorithm.__doc__,
        "_buffer_options": {**getattr(algorithm, "_buffer_options", {}), **options},
        "_plain_algorithm": algorithm,
    }
    return type(algorithm.__name__, _bases(algorithm), namespace)


def _bases(algorithm: type) -> tuple[type, ...]:
    if issubclass(algorithm, _Compressed):
        return (algorithm,)
    if issubclass(algorithm, OffPolicyAlgorithm):
        return _OffPolicy, algorithm
    if not _is_from_contrib(algorithm, "RecurrentPPO"):
        return _OnPolicy, algorithm
    # sb3-contrib's class ignores `rollout_buffer_class`, so ours goes directly above it.
    from torchxb.sb3.contrib import RecurrentPPO

    if issubclass(algorithm, RecurrentPPO):
        return _OnPolicy, algorithm
    if issubclass(RecurrentPPO, algorithm):
        return _OnPolicy, RecurrentPPO
    return _OnPolicy, algorithm, RecurrentPPO


class _Compressed:
    """What the two kinds of algorithm share."""

    _buffer_options: ClassVar[dict[str, Any]]
    _plain_algorithm: ClassVar[type]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_torchxb_directory"]  # type: ignore[misc]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(protocol)
        if "_plain_algorithm" not in vars(type(self)):  # pickle finds a user's subclass by name.
            return reduced
        return _new_model, (self._plain_algorithm, self._buffer_options), *reduced[2:]


class _OffPolicy(_Compressed):
    def _setup_model(self: Any) -> None:
        given = self.replay_buffer_class
        is_dict = isinstance(self.observation_space, spaces.Dict)
        is_her = given is not None and issubclass(given, HerReplayBuffer)
        has_n_steps = self.n_steps > 1 and not is_her  # For HER, SB3 warns that it ignores them.
        default = "DictReplayBuffer" if is_dict else "NStep" * has_n_steps + "ReplayBuffer"
        buffer_class, kwargs = _choose(self, "replay", default)
        if has_n_steps:
            kwargs = {"n_steps": self.n_steps, "gamma": self.gamma} | kwargs
        if is_her:
            assert self.env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs = {"optimize_memory_usage": self.optimize_memory_usage} | kwargs
        if self.replay_buffer is None:  # SB3 then makes none of its own.
            self.replay_buffer = buffer_class(
                self.buffer_size,
                self.observation_space,
                self.action_space,
                device=self.device,
                n_envs=self.n_envs,
                **kwargs | ({"env": self.env} if is_her else {}),
            )
        stock_class = self.replay_buffer_class
        with _replaced(self, n_steps=1 if has_n_steps else self.n_steps):
            super()._setup_model()  # type: ignore[misc]
        _require_compressed(self, self.replay_buffer)
        if has_n_steps and not is_dict:
            self.replay_buffer_class = stock_class  # SB3 has just put its one-step class there.
        is_plain = not (is_dict or has_n_steps or stock_class is buffers.NStepReplayBuffer)
        if self.optimize_memory_usage and (
            not is_plain or kwargs.get("handle_timeout_termination", True)
        ):  # SB3 would refuse to load this combination.
            self.optimize_memory_usage = False
            self._torchxb_buffer["kwargs"]["optimize_memory_usage"] = True

    def load_replay_buffer(self: Any, *args: Any, **kwargs: Any) -> None:
        """SB3's method, which here also compresses a buffer that plain SB3 saved.

        If the model's buffer has a `directory`, the loaded one takes it over.
        """
        earlier = self.replay_buffer
        try:
            super().load_replay_buffer(*args, **kwargs)  # type: ignore[misc]
            if not isinstance(self.replay_buffer, CompressedBuffer):
                self.replay_buffer = _compress(self.replay_buffer, earlier)
            elif isinstance(earlier, CompressedBuffer) and earlier._store.options.directory:
                self.replay_buffer._store.move_to_directory(str(earlier._store.options.directory))
        except BaseException:
            self.replay_buffer = earlier
            raise


class _OnPolicy(_Compressed):
    def _setup_model(self: Any) -> None:
        kinds = ("Maskable", "Recurrent")
        kind = next((kind for kind in kinds if _is_from_contrib(type(self), kind + "PPO")), "")
        is_dict = isinstance(self.observation_space, spaces.Dict)
        buffer_class, kwargs = _choose(self, "rollout", kind + "Dict" * is_dict + "RolloutBuffer")
        with _replaced(self, rollout_buffer_class=buffer_class, rollout_buffer_kwargs=kwargs):
            super()._setup_model()  # type: ignore[misc]
        _require_compressed(self, self.rollout_buffer)


def _choose(model: Any, kind: str, default: str) -> tuple[Any, dict[str, Any]]:
    """The class and keywords of a model's "replay" or "rollout" buffer.

    Moves what SB3 does not understand: see Note [A saved model does not need torchxb].
    """
    given, kwargs = getattr(model, f"{kind}_buffer_class"), getattr(model, f"{kind}_buffer_kwargs")
    moved = vars(model).setdefault("_torchxb_buffer", {"class": None, "kwargs": {}})
    unsaved = vars(model).setdefault("_torchxb_directory", {})
    everything = model._buffer_options | moved["kwargs"] | unsaved | kwargs
    if "directory" in kwargs:
        kwargs = dict(kwargs)
        unsaved["directory"] = kwargs.pop("directory")
        setattr(model, f"{kind}_buffer_kwargs", kwargs)
    if given is not None and not _is_stock(given):
        if not (isinstance(given, type) and issubclass(given, CompressedBuffer)):
            raise TypeError(
                f"compressed() cannot replace the custom buffer {given!r}: derive it from "
                f"torchxb's {default} instead of SB3's"
            )
        if given.__module__ not in _OUR_MODULES:  # Only the user's code can load the user's class.
            return given, everything
        moved["class"] = given.__name__
        given = HerReplayBuffer if issubclass(given, HerReplayBuffer) else None
        setattr(model, f"{kind}_buffer_class", given)
    understood = {"handle_timeout_termination", *_HER_KEYWORDS}
    if given is buffers.NStepReplayBuffer:
        understood |= {"n_steps", "gamma"}
    moved["kwargs"] |= {key: value for key, value in kwargs.items() if key not in understood}
    setattr(model, f"{kind}_buffer_kwargs", {k: v for k, v in kwargs.items() if k in understood})
    return _our_class(moved["class"] or (given.__name__ if given else default)), everything


def _compress(stock: Any, earlier: Any) -> Any:
    """`stock` as a torchxb buffer, with the options of the model's `earlier` buffer."""
    if not _is_stock(type(stock)):
        warn(f"The loaded {type(stock).__name__} is a custom class, so it stays uncompressed.")
        return stock
    options = vars(earlier._store.options)
    # As in SB3, the loaded buffer decides the kind. Only a kind that SB3 lacks is carried over.
    name = type(earlier).__name__
    is_drop_in = type(earlier).__module__ in _OUR_MODULES and name != "PrioritizedReplayBuffer"
    if is_drop_in and not (earlier._is_dict and earlier.n_steps > 1):
        return _our_class(type(stock).__name__).from_sb3(stock, **options)
    arguments = earlier._arguments()
    del arguments["optimize_memory_usage"]  # That describes how `stock` holds its observations.
    return type(earlier).from_sb3(stock, **arguments, **options)


def _require_compressed(model: Any, buffer: Any) -> None:
    if not isinstance(buffer, CompressedBuffer):
        raise TypeError(
            f"{type(model).__name__} makes its own {type(buffer).__name__}, which compressed() "
            "cannot replace"
        )


def _is_stock(buffer_class: Any) -> bool:
    return getattr(buffer_class, "__module__", "").partition(".")[0] in _SB3_PACKAGES


def _our_class(name: str) -> Any:
    is_contrib = name.startswith(("Maskable", "Recurrent"))
    return getattr(import_module(_OUR_MODULES[is_contrib]), name)


def _is_from_contrib(algorithm: type, name: str) -> bool:
    """Whether `algorithm` derives from this class of sb3-contrib, which need not be installed."""
    return issubclass(algorithm, getattr(sys.modules.get("sb3_contrib"), name, ()))


@contextmanager
def _replaced(model: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(model, name) for name in values}
    vars(model).update(values)
    try:
        yield
    finally:
        vars(model).update(earlier)


def _new_model(algorithm: Any, options: Any) -> Any:
    """Pickles of models name this function, since their class has no name to be found by."""
    return object.__new__(compressed(algorithm, **options))
