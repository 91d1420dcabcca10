"""The limits that SLURM or a container sets on this process through Linux's control groups."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """In bytes."""
    limits = _settings(root, "memory", "memory.max", "memory.limit_in_bytes")
    return min((int(size) for (size,) in limits if size.isdigit()), default=math.inf)


@functools.cache
def core_limit(root: Path = Path("/")) -> float:
    """How many cores' worth of CPU time the process may use."""
    limits = _settings(root, "cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    shares = (int(quota) / int(period) for quota, period in limits if quota.isdigit())
    return min(shares, default=math.inf)


def _settings(root: Path, controller: str, new: str, *old: str) -> Iterator[list[str]]:
    """The words in file `new` (cgroup v2) or files `old` (v1), for our group and its parents."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, path = root / "sys/fs/cgroup" / (controllers and controller), Path(group.lstrip("/"))
        for folder in path, *path.parents:
            with contextlib.suppress(OSError):  # a container sees only some of the groups
                files = (mount / folder / name for name in (old if controllers else [new]))
                yield " ".join(file.read_text() for file in files).split()
