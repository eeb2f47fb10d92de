"""How much more memory this process may take, container and address-space limits counted."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

# By cgroup version: the files of the limit and the use, and the prefix of memory.stat's totals.
_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


_FRESH_SECONDS = 1.0
_AMPLE = 16  # times what is wanted
_reading = -math.inf, 0  # when the last was taken, and its bytes


def free_bytes(wanted_bytes: int | None = None) -> int:
    """A reading takes a millisecond, so a recent one is used again if it was ample for `wanted_bytes`."""
    global _reading
    taken, free = _reading
    if wanted_bytes is None or free < _AMPLE * wanted_bytes or time.monotonic() - taken > _FRESH_SECONDS:
        free = max(0, min((psutil.virtual_memory().available, *_cgroup_room(), *_address_room())))
        _reading = time.monotonic(), free
    return free


def _cgroup_room() -> Iterator[int]:
    """The room under each limit from this process's group up to the root."""
    for line in _read(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, prefix = _FILES[1 if controllers else 2]
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = CGROUPS / controllers / level
            limit, use = _read(folder / limit_file).strip(), _read(folder / use_file).strip()
            if limit.isdigit() and use.isdigit():
                stat = dict(row.split()[:2] for row in _read(folder / "memory.stat").splitlines())
                # The kernel drops cached files before it kills anything.
                cached = sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("inactive", "active"))
                yield int(limit) - int(use) + cached


def _address_room() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            yield limit - process.memory_info().vms


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # no such group, or no cgroups on this system
        return ""
