"""How much of this machine the process may use."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from canter.devices.cores import allowed_cores, words_of


def usable_cores(root: Path = Path("/")) -> int:
    """The physical cores that affinity and the cgroup quota allow. A second thread on a core only contends.

    Efficiency cores count only where there are no others, since each stage of a step waits for its slowest thread.
    """
    cores = allowed_cores(root)
    limits = [cores.performance or cores.efficiency, psutil.cpu_count(logical=False) or os.cpu_count()]
    for group in _control_groups(root, "cpu"):
        quota = words_of(group / "cpu.max") or words_of(group / "cpu.cfs_quota_us") + words_of(
            group / "cpu.cfs_period_us"
        )
        if quota and quota[0].isdigit():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(filter(None, limits), default=1)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping or passing a cgroup's or a process's limit. Cached files are free."""
    memory = psutil.virtual_memory()
    limits = [memory.available]
    if sys.platform == "darwin":
        # psutil leaves out active pages, which macOS drops or compresses on demand, and itself counts as available.
        # This process's own, such as another model's weights, have to stay.
        limits[0] += max(memory.active - psutil.Process().memory_info().rss, 0)
    if sys.platform == "win32":
        # Windows charges a mapping against its commit limit at once, touched or not, and psutil does not report that.
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            limits.append(status[4])  # ullAvailPageFile
    if space := _address_limit():
        limits.append(max(space - psutil.Process().memory_info().vms, 0))
    for group in _control_groups(root, "memory"):
        limit = words_of(group / "memory.max") or words_of(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = words_of(group / "memory.stat")
            usage = dict(zip(words[::2], words[1::2], strict=True))
            limits.append(max(int(limit[0]) - int(usage.get("anon") or usage.get("total_rss") or 0), 0))
    return min(limits)


def charges_for_addresses() -> bool:
    """Whether memory that is reserved counts against a limit before it is touched."""
    return sys.platform == "win32" or _address_limit() > 0


def _address_limit() -> int:
    """`ulimit -v` in bytes, or 0."""
    if sys.platform == "linux":
        return max(psutil.Process().rlimit(psutil.RLIMIT_AS)[0], 0)
    return 0


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, of version 1 or 2."""
    for line in words_of(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))
