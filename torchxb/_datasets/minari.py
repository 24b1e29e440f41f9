"""Reads a Minari dataset in batches of transitions, under D4RL's names."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchxb._core.chunks import progress_bar
from torchxb._datasets.sources import import_extra
from torchxb._datasets.trees import as_flags, leaves, sliced


def minari_batches(dataset: Any, infos: bool) -> Iterator[Any]:
    """Batches for `extend`, an episode at a time."""
    minari = import_extra("minari", "minari", "from_minari()")
    if isinstance(dataset, str):
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"pass a MinariDataset or its id, not {type(dataset).__name__}")
    if not dataset.total_steps:
        raise ValueError("the dataset has no steps")
    lengths: list[tuple[int, int]] = []  # Each episode's id, and the steps that Minari gave of it.
    with progress_bar(dataset.total_steps, "Reading") as bar:
        for episode in dataset.iterate_episodes():
            lengths.append((int(episode.id), len(episode)))
            if len(episode):
                yield _transitions(episode) | (_infos(episode) if infos else {})
                bar.update(len(episode))
    _check_total(dataset, lengths)


def _transitions(episode: Any) -> dict[str, Any]:
    observations, actions = _by_position(episode.observations), _by_position(episode.actions)
    terminals = as_flags("terminations", episode.terminations)
    timeouts = as_flags("truncations", episode.truncations)
    each_step = {"actions": actions, "terminations": terminals, "truncations": timeouts}
    _check_episode(episode, {"observations": observations}, len(episode) + 1)
    _check_episode(episode, each_step, len(episode))
    timeouts[-1] |= ~terminals[-1]  # A recording may stop with neither flag set.
    return {
        "observations": sliced(observations, slice(-1)),
        "next_observations": sliced(observations, slice(1, None)),
        "actions": actions,
        # An episode whose rewards were all Python's 0 is stored as integers.
        "rewards": episode.rewards * 1.0,
        "terminals": terminals,
        "timeouts": timeouts,
    }


def _infos(episode: Any) -> dict[str, Any]:
    """Minari's collector keeps an info with each observation. Others keep one for each step."""
    infos = _by_position(episode.infos or {})
    lengths = {len(array) for _, array in leaves(infos)}
    if not lengths:
        return {}
    if lengths == {len(episode)}:
        return {"infos": infos}
    _check_episode(episode, {"infos": infos}, len(episode) + 1)
    return {"infos": sliced(infos, slice(-1)), "next_infos": sliced(infos, slice(1, None))}


def _by_position(value: Any) -> Any:
    """Turns the tuples of a Tuple space into dicts, whose keys are the positions."""
    if isinstance(value, tuple):
        value = {str(index): member for index, member in enumerate(value)}
    if isinstance(value, Mapping):
        return {key: _by_position(member) for key, member in value.items()}
    return value


def _check_episode(episode: Any, arrays: dict[str, Any], rows: int) -> None:
    for name, array in leaves(arrays):
        if len(array) != rows:
            raise ValueError(
                f"episode {episode.id} has {len(episode)} steps, so it needs {rows} rows of "
                f"{name!r}, and it has {len(array)}: record it again, or leave it out with "
                "dataset.filter_episodes()"
            )


def _check_total(dataset: Any, lengths: list[tuple[int, int]]) -> None:
    """Raises unless Minari gave as many steps as it says that it has."""
    total, read = int(dataset.total_steps), sum(length for _, length in lengths)
    if read == total:
        return
    fault = f"{total - read:,} are missing" if read < total else f"{read - total:,} are too many"
    recorded = dataset.storage.get_episode_metadata([number for number, _ in lengths])
    for (number, length), metadata in zip(lengths, recorded, strict=False):
        if (steps := metadata.get("total_steps", length)) != length:
            fault += f", first in episode {number}, which gave {length:,} of its {steps:,}"
            break
    raise ValueError(
        f"Minari read {read:,} steps of a dataset of {total:,}, so {fault}. In the Arrow and "
        "Parquet formats its reader cuts very long episodes, and those that lack their last "
        "observation. Save long episodes with data_format='hdf5'"
    )
