"""Room in host memory. Linux grants more than it has and kills later, so ask before taking much."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _read_figure(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _cgroup_rooms(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit, usage, droppable = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controller / level
            # A level may be hidden from a container, or have "max" for its limit.
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                yield room + _read_figure(folder / "memory.stat", droppable)


def host_room_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine and each enclosing cgroup have left; None if none tells."""
    rooms: list[int] = []
    with contextlib.suppress(OSError, ValueError):
        rooms.append(_read_figure(root / "proc/meminfo", "MemAvailable:") * 1024)
    with contextlib.suppress(OSError, ValueError):
        rooms.extend(_cgroup_rooms(root))
    return min(rooms, default=None)
