"""Has every shard save itself, as one step. `_folder` has the layout."""

import shutil
from pathlib import Path
from typing import Any

from torchxb._core.errors import warn
from torchxb.ray import _folder
from torchxb.ray._pool import ShardPool


def save(pool: ShardPool, folder: Path, description: dict[str, Any]) -> None:
    """Replaces any save in `folder`, or raises and leaves it as it was."""
    registry = pool.registry
    folder.mkdir(exist_ok=True)
    superseded, names = _folder.saved_names(folder), _folder.new_names(len(pool.actors))
    try:
        _folder.reserve(folder, names, superseded)
        saved = pool.results(pool.call(s, "save", folder / names[s]) for s in pool.live())
        for shard, name in enumerate(names):
            if shard not in saved:
                _carry_over(pool, shard, folder / name)
            elif _folder.is_empty(folder / name):
                raise OSError(f"shard {shard} has another {folder}: use one that all nodes share")
        files = [None if _folder.is_empty(folder / name) else name for name in names]
        _folder.remove(folder, set(names) - set(files))
        schema = registry.schema()
        index = {"author": registry.name, "files": files, "schema": schema and schema.to_json()}
        _folder.write_index(folder, description | index)
    except Exception:
        _folder.remove(folder, names)
        raise
    registry.post_save(str(folder), registry.name)
    for shard in saved:
        if pool.statuses[shard].restore_error and (
            kept := _folder.set_aside(folder, superseded, shard)
        ):
            warn(f"Shard {shard} could not read its last save, so that is kept as {kept}.")
    pool.results(pool.call(shard, "confirm_save", inserted) for shard, inserted in saved.items())
    _folder.remove(folder, superseded)
    if down := sorted(set(range(len(names))) - saved.keys()):
        warn(f"Shards {down} are down, having died. This save keeps what their last one had.")


def _carry_over(pool: ShardPool, shard: int, path: Path) -> None:
    """Copies a dead shard's file from the last save, so that it can still restart from it."""
    if not pool.has_died(shard):
        raise RuntimeError(
            f"shard {shard} is out of reach, so a save would lack its items: save again once it "
            "answers. Any earlier save is unchanged"
        )
    last = pool.registry.last_save()
    if last and Path(last[0]).exists():
        earlier = _folder.shard_file(Path(last[0]), last[1], shard)
        if earlier:
            shutil.copyfile(earlier, path)
