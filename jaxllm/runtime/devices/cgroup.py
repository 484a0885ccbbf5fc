"""A container's memory limit. The kernel's own figures are those of the whole machine."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a line's controller, for versions 2 and 1: the limit, the usage, and the prefix of statistics.
_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def room() -> Iterator[int]:
    """Yield the bytes left under the memory limit of this process's cgroup, and of each parent."""
    with suppress(OSError):  # not Linux
        for line in MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _NAMES:
                group = PurePosixPath(path.lstrip("/"))
                for folder in (group, *group.parents):
                    # A container sees only its own part of the path, and no limit reads "max".
                    with suppress(OSError, ValueError):
                        yield _room_in(MOUNT / controller / folder, *_NAMES[controller])


def _room_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
    with suppress(OSError):  # cached files count as used, but make way
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        left += sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return max(0, left)
