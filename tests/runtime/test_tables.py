import ctypes
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from canter.checkpoint.files import stored_weight
from canter.errors import ModelError
from canter.graph import ops
from canter.graph.graph import Graph
from canter.quant import FORMATS, Weight
from canter.runtime import Plan
from tests.kernels.running import loaded, run
from tests.quant.blocks import gguf_values, random_weight

ROWS, COLUMNS = 200, 64
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a mapped file")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def on_disk(weight, folder, shards=1):
    """In two files, at odd offsets, and with later shards before earlier ones."""
    parts = []
    for index, rows in reversed(list(enumerate(np.array_split(weight.read(), shards)))):
        with (path := folder / f"{index % 2}.bin").open("ab") as file:
            file.write(b"gap" + rows.tobytes())
            shape, end = (len(rows), weight.columns), file.tell()
        parts.append(stored_weight(f"shard {index}", weight.format, shape, path, end, end - rows.nbytes))
    return Weight.joined("table", parts[::-1])


def table_of(name="Q4_0"):
    return random_weight(np.random.default_rng(0), name, ROWS, COLUMNS)


@pytest.mark.parametrize("name", ["BF16", "Q5_0"])
def test_rows_are_found_in_their_shards(tmp_path, name):
    table = on_disk(table_of(name), tmp_path, shards=7)
    np.testing.assert_array_equal(run(ops.embed(table, ROWS, COLUMNS), ROWS), gguf_values(table_of(name)))


def test_a_run_of_each_block_stays_on_disk(tmp_path):
    part = on_disk(table_of(), tmp_path, shards=7).take(range(3, 41), blocks=4)
    assert sum(extent.size for extent in part.extents) == part.nbytes
    np.testing.assert_array_equal(part.values(), gguf_values(table_of()).reshape(4, -1, COLUMNS)[:, 3:41])


def test_a_table_is_neither_quantized_nor_resident_unless_it_is_also_a_matrix(tmp_path):
    table = on_disk(table_of("BF16"), tmp_path)
    rows = ops.embed(table, ROWS, COLUMNS)
    alone, tied = (Plan.of(Graph({"logits": each}), "q4_0") for each in (rows, ops.linear(rows, table)))
    assert (alone.formats[table], tied.formats[table]) == (FORMATS["BF16"], FORMATS["Q8_0"])
    assert (alone.footprint.weight_bytes, alone.footprint.table_bytes) == (0, ROWS * COLUMNS * 2)
    assert (tied.footprint.weight_bytes, tied.footprint.table_bytes) == (ROWS * COLUMNS // 32 * 34, 0)


@linux_only
def test_many_shards_take_one_mapping_a_file_with_no_reading_ahead(tmp_path):
    with loaded(ops.embed(on_disk(table_of(), tmp_path, shards=100), ROWS, COLUMNS), ROWS):
        mappings = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1:]
        assert ["rr" in each.partition("VmFlags:")[2].splitlines()[0].split() for each in mappings] == [True, True]
        assert sum(str(tmp_path) in file.path for file in psutil.Process().open_files()) <= 4


@posix_only
def test_a_step_asks_for_its_rows_together_and_for_no_others(tmp_path, monkeypatch):
    asked = []
    spy = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)(lambda *arguments: asked.append(arguments) or 0)
    monkeypatch.setattr("canter.runtime.store.advice_function", lambda: ctypes.cast(spy, ctypes.c_void_p).value)
    table = on_disk(table_of(), tmp_path)
    with loaded(ops.embed(table, ROWS, COLUMNS), ROWS) as read:
        read(20)
        for (page, length, advice), row in zip(asked, table.read()[:20], strict=True):
            assert (page % mmap.PAGESIZE, advice) == (0, mmap.MADV_WILLNEED)
            assert ctypes.string_at(page, length).endswith(row.tobytes())


@posix_only
def test_a_file_may_be_replaced_or_deleted_while_it_is_used(tmp_path):
    with loaded(ops.embed(on_disk(table_of(), tmp_path, shards=2), ROWS, COLUMNS), ROWS) as read:
        (tmp_path / "new").write_bytes(b"other")
        (tmp_path / "new").replace(tmp_path / "0.bin")
        (tmp_path / "1.bin").unlink()
        np.testing.assert_array_equal(read(ROWS), gguf_values(table_of()))


@posix_only
@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_a_file_that_is_written_to_is_an_error_and_no_crash(tmp_path, mode):
    table = on_disk(table_of(), tmp_path)
    os.utime(tmp_path / "0.bin", (0, 0))  # a file system's clock may be too coarse to tell two writes apart
    with loaded(ops.embed(table, ROWS, COLUMNS), ROWS) as read:
        with (tmp_path / "0.bin").open(mode) as file:
            file.write(b"other")
        with pytest.raises(ModelError, match=r"0\.bin was written to"):
            read(ROWS)
