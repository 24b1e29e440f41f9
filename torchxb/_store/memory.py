"""How much more memory this process can take."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def free_bytes(root: Path = Path("/")) -> int:
    """The least that the machine and this process's control groups leave."""
    available = _read_value(root / "proc/meminfo", "MemAvailable:")
    if available is not None:
        return min([available * 1024, *_left_in_control_groups(root)])
    return int(psutil.virtual_memory().available)


def _left_in_control_groups(root: Path) -> Iterator[int]:
    for line in _read_lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mount, names = "", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount = "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            limit, used = _read_value(folder / names[0]), _read_value(folder / names[1])
            if limit is not None and used is not None:
                reclaimable = _read_value(folder / "memory.stat", names[2]) or 0
                yield max(0, limit - used + reclaimable)


def _read_value(path: Path, label: str | None = None) -> int | None:
    """The number after `label`, or alone in the file."""
    words = [word for line in _read_lines(path) for word in line.split()]
    if label is not None:
        words = words[words.index(label) + 1 :] if label in words else []
    return int(words[0]) if words and words[0].isdigit() else None


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
