"""Hybrid CPUs, macOS and Windows, through stand-ins for the files and functions that they have."""

import ctypes
import os
import struct
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from canter.devices import scheduling
from canter.devices.cpu import Device
from canter.devices.machine import available_memory, usable_cores

GIB = 1 << 30
CPU = "sys/devices/system/cpu/cpu{}/{}"
# Eight performance cores of two threads each, and then eight efficiency cores.
ALDER_LAKE = {"sys/devices/cpu_core/cpus": "0-15", "sys/devices/cpu_atom/cpus": "16-23"} | {
    CPU.format(cpu, "topology/thread_siblings_list"): f"{cpu & ~1}-{cpu | 1}" if cpu < 16 else cpu for cpu in range(24)
}


def capacities(*values):
    return {CPU.format(cpu, "cpu_capacity"): value for cpu, value in enumerate(values)}


def quota(cores):
    return {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{cores}00 100"}


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 128)


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (ALDER_LAKE, range(24), 8),
        (ALDER_LAKE, range(8, 20), 4),
        (ALDER_LAKE, range(18, 24), 6),
        (ALDER_LAKE | quota(3), range(24), 3),
        (ALDER_LAKE | quota(12), range(24), 8),
        (ALDER_LAKE | quota(3), range(16, 24), 3),
        ({"sys/devices/cpu_core/cpus": "0,3-5"}, range(14), 4),
        (capacities(*[414] * 4, *[1024] * 4), range(8), 4),
        (capacities(*[414] * 4, *[1024] * 4), range(3), 3),
        (capacities(*[280] * 3, *[855] * 4, 1024), range(8), 5),
        (capacities(1024, 1008, 997, 1024), range(4), 4),
    ],
)
def test_linux_counts_efficiency_cores_only_where_there_are_no_others(tmp_path, monkeypatch, files, allowed, cores):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def on_macos(monkeypatch, **functions):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**functions))


def on_windows(monkeypatch, **functions):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=SimpleNamespace(**functions)), raising=False)


@pytest.mark.parametrize(
    ("levels", "cores"),
    [
        ([("Performance", 8), ("Efficiency", 2)], 8),
        ([("Super", 4), ("Efficiency", 6)], 4),
        ([("Super", 6), ("Performance", 12)], 18),
        ([(None, 4), (None, 4)], 4),
        ([], 128),
    ],
)
def test_macos_leaves_out_the_efficiency_level(tmp_path, monkeypatch, levels, cores):
    values = {"hw.nperflevels": struct.pack("i", len(levels))} if levels else {}
    for level, (name, count) in enumerate(levels):
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("i", count)
        values[f"hw.perflevel{level}.name"] = name and f"{name}\0".encode()

    def sysctlbyname(name, buffer, size, new, new_size):
        if not (value := values.get(name.decode())):
            return -1
        buffer.raw, size.contents.value = value, len(value)
        return 0

    on_macos(monkeypatch, sysctlbyname=sysctlbyname)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("kinds", "allowed", "cores"),
    [
        ([(1, 2)] * 6 + [(0, 1)] * 8, range(20), 6),
        ([(1, 2)] * 6 + [(0, 1)] * 8, range(12, 17), 5),
        ([(1, 1)] * 4 + [(0, 1)] * 4, range(8), 4),
        ([(1, 2)] * 4 + [(0, 2)] * 8, range(24), 12),  # AMD's compact cores
        ([(0, 2)] * 96, range(64), 96),
        ([], range(8), 128),
    ],
)
def test_windows_leaves_out_the_lower_efficiency_classes(tmp_path, monkeypatch, kinds, allowed, cores):
    """A kind is a core's efficiency class and its threads."""
    records, first = b"", 0
    for efficiency_class, threads in kinds:
        affinity = struct.pack("<QH6x", (2**threads - 1) << first % 64, first // 64)
        records += struct.pack("<IIBB20xH", 0, 48, threads > 1, efficiency_class, 1) + affinity
        first += threads

    def query(relation, buffer, size):
        assert relation == 0
        fits = buffer is not None and size.contents.value >= len(records) > 0
        size.contents.value = len(records)
        if fits:
            buffer.raw = records
        return fits

    on_windows(monkeypatch, GetLogicalProcessorInformationEx=query)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: list(allowed)))
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("own", "gibibytes"), [(0, 11), (4, 7), (9, 5)])
def test_macos_counts_the_active_pages_of_other_processes(tmp_path, monkeypatch, own, gibibytes):
    on_macos(monkeypatch)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5 * GIB, active=6 * GIB))
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(rss=own * GIB)))
    assert available_memory(tmp_path) == gibibytes * GIB


def test_macos_yields_without_losing_priority(monkeypatch):
    on_macos(monkeypatch, swtch=ctypes.c_void_p(60), sched_yield=ctypes.c_void_p(59))
    assert scheduling.yield_function() == 60


def test_windows_is_told_not_to_throttle_the_calling_thread(monkeypatch):
    calls = []
    on_windows(monkeypatch, SetThreadInformation=lambda *arguments: calls.append(arguments))
    scheduling.forbid_throttling()
    [(thread, information_class, state, size)] = calls
    assert (thread.value, information_class, bytes(state), size) == (2**64 - 2, 3, struct.pack("3I", 1, 1, 0), 12)


def test_each_thread_that_works_on_a_step_forbids_throttling_once(monkeypatch):
    threads = []
    monkeypatch.setattr(scheduling, "forbid_throttling", lambda: threads.append(threading.current_thread()))
    with closing(Device(3)) as device:
        device.run()
        device.run()
    assert len(threads) == len(set(threads)) == 3
    assert threading.current_thread() in threads
