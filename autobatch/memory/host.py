"""How much memory the host, or the container on it, can still give."""

from __future__ import annotations

import ctypes
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# For the interpreter and the kernel, which would otherwise kill a process that takes the last byte.
_RESERVE_SHARE, _RESERVE_MOST_BYTES = 0.1, 512 * 2**20
_ranks = 1


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def available_bytes() -> int:
    free = min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_limits())])
    return max(0, free - min(int(free * _RESERVE_SHARE), _RESERVE_MOST_BYTES))


def share_among(ranks: int) -> None:
    """Note how many ranks run on this host."""
    global _ranks
    _ranks = ranks


def own_share_bytes() -> int:
    """This rank's part of what is available, since the others on the host take theirs at the same time."""
    return available_bytes() // _ranks


def shared_memory_bytes() -> int | None:
    """The room for batches on their way from loader workers, where the system bounds it."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and the unreclaimable use of each control group above this process. `memory.high` throttles."""
    try:
        memberships = [line.split(":", 2) for line in CGROUP_MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    names: tuple[tuple[str, ...], str, str]
    for _, controllers, path in memberships:
        if not controllers:
            root, names = CGROUP_ROOT, (("memory.max", "memory.high"), "memory.current", "")
        elif "memory" in controllers.split(","):
            root = CGROUP_ROOT / "memory"
            names = (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
        else:
            continue
        group = Path(path.lstrip("/"))
        limit_names, used_name, prefix = names
        for folder, limit_name in product((root / ancestor for ancestor in (group, *group.parents)), limit_names):
            with suppress(OSError, ValueError):  # no such group in this container, or a limit of "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_name, used_name))
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield limit, used - sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


@contextmanager
def growth_capped(nbytes: int) -> Iterator[None]:
    """Make Linux refuse allocations past `nbytes` more, where it would grant them and later kill the process."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + nbytes
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def trim_heap() -> None:
    """Return the free pages that glibc keeps, which the host counts as used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
