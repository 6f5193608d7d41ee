"""The RAM that this process can still take. In a container, psutil reports the host's, and the kernel kills at less."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Layout(NamedTuple):
    controller: str  # also its folder
    limit: str
    usage: str
    caches: tuple[str, ...]  # in memory.stat. They count as used, but give way, as mapped checkpoints do.


_LAYOUTS = (
    _Layout("", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    _Layout("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def free_ram() -> int:
    return max(min([int(psutil.virtual_memory().available), *_room_in_control_groups()]), 0)


def _room_in_control_groups() -> Iterator[int]:
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIPS.read_text("utf-8", "surrogateescape").splitlines()]
    except OSError:  # not Linux
        return
    for _, controllers, path in memberships:
        own = PurePosixPath(path.lstrip("/"))
        for layout in (each for each in _LAYOUTS if each.controller in controllers.split(",")):
            # Any ancestor can set a limit, and Docker mounts a container's own group as the root.
            for group in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # not mounted, or a limit of "max"
                    yield _room_in(_GROUPS / layout.controller / group, layout)


def _room_in(group: Path, layout: _Layout) -> int:
    limit, usage = (int((group / name).read_bytes()) for name in (layout.limit, layout.usage))
    counters = dict(line.split() for line in (group / "memory.stat").read_text("ascii").splitlines())
    return limit - usage + sum(int(counters.get(cache, 0)) for cache in layout.caches)
