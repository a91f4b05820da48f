import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from canter.compiler import cache, host_target
from canter.compiler.language import Ptr, Value, f32, i64, kernel, parallel
from canter.compiler.trace import active
from canter.devices.cpu import Device, Launch
from canter.devices.linker import Linker

SCRIPT = """
import numpy as np
from canter.compiler.language import Ptr, i64, kernel, parallel
from canter.devices.cpu import Device, Launch

@kernel
def store(result: Ptr[i64]):
    for item in parallel(1):
        result[item] = {}

result = np.zeros(1, np.int64)
Device(1).run(Launch(store(), [result.ctypes.data]))
print(result[0])
"""


@kernel
def store(result: Ptr[i64], *, number: int):
    for item in parallel(1):
        result[item] = number


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path / "cache"))
    return cache.cache_folder()


@pytest.fixture
def compiled():
    """How often `store` has been compiled."""
    with mock.patch.object(cache, "object_code", wraps=cache.object_code) as spy:
        yield lambda: sum(call.args[0].name == "store" for call in spy.call_args_list)


def stored(number):
    result = np.zeros(1, np.int64)
    with closing(Device(1)) as device:
        device.run(Launch(store(number=number), [result.ctypes.data]))
    return result[0]


def file_of(number):
    return cache.cache_folder() / cache.symbol_of(store(number=number), host_target())


def test_a_kernel_is_compiled_once_for_each_setting(compiled):
    assert [stored(number) for number in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert compiled() == 2


def test_a_damaged_file_is_compiled_again_and_mended(compiled):
    stored(1), stored(2)
    good = file_of(1).read_bytes()
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    for count, damaged in enumerate([b"", good[:64], good[:-1], flipped, file_of(2).read_bytes()], start=3):
        file_of(1).write_bytes(damaged)
        assert (stored(1), compiled(), file_of(1).read_bytes()) == (1, count, good)


def test_a_cache_that_cannot_be_made_only_costs_time(folder):
    folder.parent.write_text("a file in the folder's place")
    assert stored(3) == 3


@pytest.mark.parametrize("error", [PermissionError(13, "read-only"), OSError(28, "full")], ids=["read-only", "full"])
def test_a_cache_that_cannot_be_written_is_still_read_and_left_clean(folder, compiled, error):
    stored(1)
    before = set(folder.iterdir())
    with mock.patch.object(Path, "write_bytes", side_effect=error):  # permissions would not stop root
        assert (stored(1), stored(2), compiled()) == (1, 2, 2)
    assert set(folder.iterdir()) == before


def test_a_full_cache_loses_its_oldest_kernels_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_FILES", 8)
    stored(1)
    current = set(folder.iterdir())  # with the workers' two kernels
    notes, draft = folder / "notes.txt", folder / f"crashed_{'a' * 32}.{'b' * 16}"
    for age, path in enumerate([notes, draft, *(folder / f"old_{index:032x}" for index in range(3))]):
        path.touch()
        os.utime(path, (age, age))
    assert stored(2) == 2
    assert set(folder.iterdir()) == {*current, file_of(2), notes}


def test_the_key_changes_with_the_target_and_with_llvm(monkeypatch):
    host = host_target()
    targets = [host, replace(host, cpu="other"), replace(host, features="+other"), replace(host, registers=7)]
    symbols = {cache.symbol_of(store(number=1), target) for target in targets}
    monkeypatch.setattr(cache.llvmlite, "__version__", "0.0")
    assert len(symbols | {cache.symbol_of(store(number=1), host)}) == 5


def test_processes_share_a_cold_cache_and_never_load_code_from_an_older_source(tmp_path, folder):
    def outputs(number, processes):
        script.write_text(SCRIPT.format(number))
        os.utime(script, (0, 0))  # only the contents may count
        started = [subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) for _ in range(processes)]
        return [int(process.communicate()[0]) for process in started]

    script = tmp_path / "script.py"
    assert outputs(5, processes=2) == [5, 5]
    assert all(path.is_file() for path in folder.iterdir())
    assert outputs(6, processes=1) == [6]


def test_an_unresolved_symbol_raises():
    @kernel
    def stray(result: Ptr[f32]):
        result[0] = Value(active().intrinsic("no_such_function", f32.llvm(), []), f32)

    with pytest.raises(RuntimeError, match=r"Failed to materialize symbols.*stray"):
        Linker(host_target()).address_of(stray())
