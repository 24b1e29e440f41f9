"""`compressed`, which gives an algorithm the torchxb buffer that matches the one SB3 would pick."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, SupportsIndex, TypeVar

from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from typing_extensions import Unpack

from torchxb._core.options import Options, OptionValues
from torchxb.sb3._base import CompressedBuffer
from torchxb.sb3._choice import choose
from torchxb.sb3._resume import fitted, is_archive, read_archive

AlgorithmT = TypeVar("AlgorithmT", bound=BaseAlgorithm)


def compressed(algorithm: type[AlgorithmT], **options: Unpack[OptionValues]) -> type[AlgorithmT]:
    """Makes a subclass of an algorithm that keeps its observations compressed.

    It takes the algorithm's own arguments, and trains to the same weights from the same seed. Its
    saved models load in plain SB3, and it loads theirs.

    :param algorithm: A class of SB3, sb3-contrib or SBX, such as `DQN`, or a subclass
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

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """SB3's method. Its keywords and `custom_objects` also replace torchxb's saved settings."""
        kwargs["_torchxb_replaced"] = {*(custom_objects or ()), *kwargs}  # `choose` reads this.
        return super().load(path, env, device, custom_objects, *args, **kwargs)  # type: ignore[misc]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_torchxb_directory"]  # type: ignore[misc]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(protocol)
        if "_plain_algorithm" not in vars(type(self)):  # pickle finds a user's subclass by name.
            return reduced
        return _new_model, (self._plain_algorithm, self._buffer_options), *reduced[2:]


class _OffPolicy(_Compressed):
    def _setup_model(self: Any) -> None:
        is_dict = isinstance(self.observation_space, spaces.Dict)
        default = "NStepReplayBuffer" if self.n_steps > 1 else "ReplayBuffer"
        default = "DictReplayBuffer" if is_dict else default
        buffer_class, kwargs = choose(self, "replay", default)
        optimize = kwargs.pop("optimize_memory_usage", self.optimize_memory_usage)
        ours = {"replay_buffer_class": buffer_class, "replay_buffer_kwargs": kwargs}
        with _replaced(self, **ours, optimize_memory_usage=optimize), warnings.catch_warnings():
            # SB3 says this of any class that it is given, but torchxb's take the model's n_steps.
            warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
            super()._setup_model()  # type: ignore[misc]
        _require_compressed(self, self.replay_buffer)

        # See Note [A saved model does not need torchxb]. Plain SB3 loads a model with n_steps on a
        # Dict space only if it names a class, and on any other space uses n_steps only if not.
        if self.replay_buffer_class is None and default != "NStepReplayBuffer":
            self.replay_buffer_class = getattr(buffers, default)
        if self.optimize_memory_usage and not _sb3_can_optimize(self, kwargs):
            self.optimize_memory_usage = False
            self._torchxb_buffer["kwargs"]["optimize_memory_usage"] = True

    def _setup_learn(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.replay_buffer, CompressedBuffer):  # `learn` may reset the environment.
            self.replay_buffer._may_have_restarted = True  # type: ignore[attr-defined]
        return super()._setup_learn(*args, **kwargs)  # type: ignore[misc]

    def load_replay_buffer(self: Any, path: Any, truncate_last_traj: bool = True) -> None:
        """SB3's method, which here also reads what plain SB3 or `buffer.save` wrote.

        The loaded buffer is compressed, and takes the model's options, `n_steps` and `gamma`.
        """
        earlier = self.replay_buffer
        is_compressed = isinstance(earlier, CompressedBuffer)
        options = earlier._store.options if is_compressed else Options(**self._buffer_options)
        try:
            if is_archive(path):
                self.replay_buffer = read_archive(path, self, truncate_last_traj)
            else:
                super().load_replay_buffer(path, truncate_last_traj)  # type: ignore[misc]
            self.replay_buffer = fitted(self.replay_buffer, self, earlier, options)
        except BaseException:
            self.replay_buffer = earlier
            raise


class _OnPolicy(_Compressed):
    def _setup_model(self: Any) -> None:
        kinds = ("Maskable", "Recurrent")
        kind = next((kind for kind in kinds if _is_from_contrib(type(self), kind + "PPO")), "")
        is_dict = isinstance(self.observation_space, spaces.Dict)
        buffer_class, kwargs = choose(self, "rollout", kind + "Dict" * is_dict + "RolloutBuffer")
        with _replaced(self, rollout_buffer_class=buffer_class, rollout_buffer_kwargs=kwargs):
            super()._setup_model()  # type: ignore[misc]
        _require_compressed(self, self.rollout_buffer)


def _sb3_can_optimize(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether plain SB3 would load this model with `optimize_memory_usage`."""
    is_one_step = model.replay_buffer_class not in (None, buffers.NStepReplayBuffer)
    is_dict = isinstance(model.observation_space, spaces.Dict)
    return is_one_step and not is_dict and not kwargs.get("handle_timeout_termination", True)


def _require_compressed(model: Any, buffer: Any) -> None:
    if not isinstance(buffer, CompressedBuffer):
        raise TypeError(
            f"{type(model).__name__} makes its own {type(buffer).__name__}, which compressed() "
            "cannot replace"
        )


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
