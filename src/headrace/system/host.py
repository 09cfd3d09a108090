"""The cores and memory that this process may use, within its cgroup and its own limits."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str) -> Iterator[Path]:
    """The folders of our cgroup and its ancestors, in either version: each may set a limit."""
    for entry in _words(_MEMBERSHIP):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / folder for folder in (group, *group.parents))


def usable_cores() -> int:
    """Physical cores, since a second thread on a core adds no arithmetic."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def mapped_bytes(folder: Path) -> int:
    """How much of this folder's files the user's processes have mapped. Only Linux tells."""
    inside, sizes = os.fsencode(folder.resolve()) + b"/", {}
    for process in psutil.pids():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for line in Path(f"/proc/{process}/maps").read_bytes().splitlines():
                if inside in line:
                    addresses, _, offset, _, inode, _ = line.split(maxsplit=5)
                    start, end = (int(address, 16) for address in addresses.split(b"-"))
                    sizes[inode, offset] = end - start
    return sum(sizes.values())


def free_memory_bytes(mapped_weights: int = 0) -> int:
    """The system counts mapped files as free, but `mapped_weights` bytes are read at every step."""
    free = psutil.virtual_memory().available - mapped_weights
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=False))
            # The rest of a cgroup's usage is cached files, which the kernel gives back.
            held = sum(int(usage.get(k, 0)) for k in ("anon", "total_rss"))
            held += int(usage.get("total_shmem") or usage.get("shmem", "0"))
            mapped = int(usage.get("total_mapped_file") or usage.get("file_mapped", "0"))
            held += min(mapped_weights, mapped)  # the others are charged to other cgroups
            free = min(free, int(limit[0]) - held)
    # Batch systems set `ulimit -v` or `ulimit -d`. Only Linux applies the second to mappings.
    used = psutil.Process().memory_info()
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        most, _ = resource.getrlimit(kind)
        if most != resource.RLIM_INFINITY and hasattr(used, field):
            free = min(free, most - getattr(used, field))
    return max(free, 0)
