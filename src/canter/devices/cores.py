"""The cores that this process may run on, and which of them are efficiency cores, as each system tells it."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

LITTLE_CAPACITY = 0.6  # of the fastest core's: an Arm core below it is an efficiency core
_RELATION_PROCESSOR_CORE = 0
_CORE_RECORD = struct.Struct("<4xIBB22xQH")


class Cores(NamedTuple):
    """Physical cores of each kind. Both are 0 where the system does not say."""

    performance: int = 0
    efficiency: int = 0


def allowed_cores(root: Path) -> Cores:
    if sys.platform == "win32":
        return _windows_cores()
    if sys.platform == "darwin":
        return _macos_cores()
    return _linux_cores(root)


def _linux_cores(root: Path) -> Cores:
    """Intel's hybrid CPUs list their performance cores. Arm's big.LITTLE gives each core a capacity instead."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in os.sched_getaffinity(0)}
    capacities = {cpu: int(word) for cpu, folder in folders.items() for word in words_of(folder / "cpu_capacity")}
    least_capacity = LITTLE_CAPACITY * max(capacities.values(), default=0)
    slow = {cpu for cpu, capacity in capacities.items() if capacity < least_capacity}
    if intel_performance := _cpu_list(root / "sys/devices/cpu_core/cpus"):
        slow = folders.keys() - intel_performance

    def physical(cpus: Iterable[int]) -> int:
        return len({words_of(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in cpus})

    return Cores(performance=physical(folders.keys() - slow), efficiency=physical(slow))


def _macos_cores() -> Cores:
    """Level 0 is the fastest. Where that is "Super", as on an M5 Pro, the next level may be "Performance"."""

    def number(name: str) -> int:
        return int.from_bytes(_sysctl(name), sys.byteorder)

    levels = range(number("hw.nperflevels"))
    counts = [number(f"hw.perflevel{level}.physicalcpu") for level in levels]
    fast = [level for level in levels if level == 0 or _sysctl(f"hw.perflevel{level}.name") == b"Performance\0"]
    performance = sum(counts[level] for level in fast)
    return Cores(performance=performance, efficiency=sum(counts) - performance)


def _sysctl(name: str) -> bytes:
    """Empty if macOS has no such value."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


class _WindowsCore(NamedTuple):
    """What `_CORE_RECORD` reads of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX."""

    size: int
    multithreaded: int
    efficiency_class: int  # higher is faster
    mask: int  # its logical processors, of the 64 in its group
    group: int


def _windows_cores() -> Cores:
    """AMD's compact cores have a lower class too, but they are whole cores, which their two threads show."""
    records, cores = _windows_core_records(), []
    while records:
        cores.append(_WindowsCore(*_CORE_RECORD.unpack_from(records)))
        records = records[cores[-1].size :]
    fastest = max((core.efficiency_class for core in cores), default=0)
    if not any(core.group for core in cores):  # a process's affinity describes only one group
        allowed = sum(1 << cpu for cpu in psutil.Process().cpu_affinity())
        cores = [core for core in cores if core.mask & allowed]
    performance = sum(core.efficiency_class == fastest or core.multithreaded > 0 for core in cores)
    return Cores(performance=performance, efficiency=len(cores) - performance)


def _windows_core_records() -> bytes:
    if sys.platform == "win32":
        query, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32(0)
        query(_RELATION_PROCESSOR_CORE, None, ctypes.pointer(size))  # which fails, and gives the size
        records = ctypes.create_string_buffer(size.value)
        if query(_RELATION_PROCESSOR_CORE, records, ctypes.pointer(size)):
            return records.raw
    return b""


def _cpu_list(path: Path) -> set[int]:
    """From a file such as "0-7,16"."""
    spans = [span.split("-") for word in words_of(path) for span in word.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def words_of(path: Path) -> tuple[str, ...]:
    """Of one of Linux's files of settings, or none if it is missing."""
    with suppress(OSError):
        return tuple(path.read_text().split())
    return ()
