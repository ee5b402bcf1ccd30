"""The cores and memory that this process may really use."""

import os
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# By controller name in /proc/self/cgroup (empty in version 2): the limit's file and memory.stat's unreclaimable part.
_MEMORY_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_memory(membership: Path = Path("/proc/self/cgroup"), root: Path = _CGROUPS) -> list[int]:
    """Bytes left under each memory limit on this process: a container's, a Slurm job's, and their parents'."""
    left = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_file, used_key = _MEMORY_FILES[controller]
        relative = Path(group.lstrip("/"))
        for folder in (root / controller / level for level in (relative, *relative.parents)):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                usage = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                left.append(int(limit) - int(usage[used_key]))
    return left


def free_memory(cap_gb: float | None = None) -> int:
    """Bytes of RAM that can still be taken. `cap_gb` bounds the whole process, with what it already holds."""
    capped = [] if cap_gb is None else [int(cap_gb * 1e9) - psutil.Process().memory_info().rss]
    return max(0, min([psutil.virtual_memory().available, *container_memory(), *capped]))
