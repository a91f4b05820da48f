"""Looking rows up in a table: in one that lies as its file stores it, or in a packed matrix."""

import mmap
from collections.abc import Iterable
from typing import Any, NamedTuple

from canter.compiler.language import *
from canter.compiler.target import CUDA
from canter.graph.batch import Row
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.panels import STRIP, Packed, PackedBlock
from canter.quant import Float, Format, Quantized

REQUESTED = 16  # embeddings that are asked of the disk together
_MADV_WILLNEED = 3


class Shard(NamedTuple):
    """A run of a table's rows. A table is its shards in order, and the last one stops at its number of rows."""

    first: int
    stop: int
    address: int
    advise: int  # the address of `madvise` if the rows are mapped from a file and the system has it, or else 0


class StoredBlock(PackedBlock):
    """One block of one row, as a file has it."""

    def word(self, field: str, index: int = 0) -> Value:
        found, offset = self.format.locate(field)
        # It is loaded as bytes, since a file does not align its words.
        word = self.start.load(offset + index * found.size, found.size).view(UNSIGNED[found.size]).to(u32)
        return found.arrange(word) if found.arrange else word


def read_row(shards: Table[Shard], index: Value, values: Ptr[f32], *, format: Format, columns: int) -> None:
    """Decode a row of a table from `WeightStore.table` into `values`. The row must exist."""
    _, start = _locate(shards, index, format.row_bytes(columns))
    for block in team_loop(columns // format.size):
        _decode(format, StoredBlock(format, start + block * format.block_bytes, 0, 1), values + block * format.size)


def request_row(shards: Table[Shard], index: Value, *, format: Format, columns: int) -> None:
    """Have the system start reading a row, so that the disk works on several while `read_row` waits for the first."""
    if target() is not CUDA:
        shard, start = _locate(shards, index, format.row_bytes(columns))
        margin = start.address % mmap.PAGESIZE
        with when(shard.advise != 0):  # its three arguments take the places of a kernel's
            page, advice = pointer(start.address - margin, i64), pointer(full(_MADV_WILLNEED, i64), u8)
            Routine(shard.advise).launch(page, margin + format.row_bytes(columns), advice)


def _locate(shards: Table[Shard], index: Value, row_bytes: int) -> tuple[Traced, Ptr[u8]]:
    found = Var(0)
    with repeat_while(lambda: shards[found.value].stop <= index):
        found.value += 1
    shard = shards[found.value]
    return shard, pointer(shard.address, u8) + (index - shard.first) * row_bytes


@kernel
def embed(
    count: Ptr[i64], rows: Table[Row], shards: Table[Shard], buffers: Rest,
    *, format: Format, by_position: bool, epilogue: Epilogue, held: range | None = None,
) -> None:  # fmt: skip
    for row in parallel(count[0], threads_for(epilogue.width // 32)):
        with when(row % REQUESTED == 0):
            for later in loop(row, minimum(row + REQUESTED, count[0])):
                request_row(shards, _index(rows[later], by_position, held), format=format, columns=epilogue.width)
        values = scratch(f32, epilogue.width)
        read_row(shards, _index(rows[row], by_position, held), values, format=format, columns=epilogue.width)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(values))


@kernel
def embed_packed(
    count: Ptr[i64], rows: Table[Row], start: Ptr[u8], stream_bytes: Value, buffers: Rest,
    *, format: Format, packing: type[Packed], by_position: bool, epilogue: Epilogue, held: range | None = None,
) -> None:  # fmt: skip
    """For a table that is also the output layer, so that the model keeps one copy."""
    weights = packing(format, start, stream_bytes, epilogue.width // format.size)
    for row in parallel(count[0], threads_for(epilogue.width // 32)):
        index, values = _index(rows[row], by_position, held), scratch(f32, epilogue.width)
        for block in team_loop(weights.blocks):
            _decode(format, weights.strip(index // STRIP).block(index % STRIP, block), values + block * format.size)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(values))


def _index(row: Traced, by_position: bool, held: range | None) -> Value:
    """A table that has only the `held` tokens gives any other the nearest one's row."""
    index: Value = row.position if by_position else row.token
    return minimum(maximum(index, held.start), held[-1]) - held.start if held else index


def _decode(format: Format, block: PackedBlock, values: Ptr[f32]) -> None:
    if isinstance(format, Float):
        values[0] = format.value(block)
        return
    assert isinstance(format, Quantized)
    groups: Iterable[Any] = loop(format.groups) if format.rolled else range(format.groups)
    for group in groups:
        scale, offset = format.factors(block, group)
        for quad, word in enumerate(format.group_codes(block, group)):
            codes = word.view(u8).to(i32) - format.zero
            values.store(group * format.group + 4 * quad, fma(codes.to(f32), scale, offset))
