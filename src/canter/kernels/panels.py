"""How weights are laid out in memory for a CPU.

Rows are taken in strips of 32, and a strip in panels of a register's worth. A panel holds its rows' blocks in turn, and
in a block the rows' copies of each word stand side by side. So a lane is an output, nothing is summed across lanes, and
packing moves bytes but adds none.

The first panels of all strips follow one another in memory, then the second panels, and so on. A kernel therefore reads
several long streams at once, which hardware prefetchers serve half as fast again as one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from canter.compiler import Target
from canter.compiler.language import *
from canter.quant import Block, Format, Quantized
from canter.quant.format import Entries

STRIP = 32
IN_FLIGHT = 10_240  # bytes that a core must have asked for to keep memory busy


def panel_rows(target: Target) -> int:
    return max(target.lanes, 8)


@dataclass(frozen=True)
class Streams:
    """The room that a packed matrix takes."""

    count: int
    strip_bytes: int  # in one stream
    stream_bytes: int

    @staticmethod
    def of(format: Format, strips: int, columns: int, target: Target) -> "Streams":
        strip_bytes = panel_rows(target) * format.row_bytes(columns)
        # Streams a multiple of 4 KiB apart would compete for the same sets of the cache.
        stream_bytes = strips * strip_bytes + (1088 - strips * strip_bytes) % 4096
        return Streams(STRIP // panel_rows(target), strip_bytes, stream_bytes)


@dataclass(frozen=True)
class PackedBlock:
    """One block of `lanes` rows of a panel, from its row `lane` on."""

    format: Format
    start: Ptr[u8]
    lane: Index
    lanes: int

    def element(self, field: str, index: int) -> Ptr[DType]:
        found, offset = self.format.locate(field)
        return (self.start + (offset + index * found.size) * panel_rows(target())).cast(
            UNSIGNED[found.size]
        ) + self.lane

    def word(self, field: str, index: int = 0) -> Value:
        return self.element(field, index).load(0, self.lanes).to(u32)

    def number(self, index: Index) -> Value:
        return full(index, u32)

    def half(self, word: Value) -> Value:
        return word.to(u16).view(f16).to(f32)

    def single(self, word: Value) -> Value:
        return word.view(f32)

    def real(self, word: Value) -> Value:
        return word.view(i32).to(f32)

    def translate(self, table: tuple[int, ...], quad: Value) -> Value:
        return translate(table, quad)

    def gather(self, table: Entries, index: Callable[[Block], Value]) -> list[Value]:
        assert isinstance(self.format, Quantized)
        # Shorter groups leave even a small table no registers.
        if can_permute(self.lanes) and self.format.group == 32 and len(table) <= 256:
            return [permute(words.tolist(), index(self)) for words in table.T]
        count = table.shape[1]
        entries = constants(table, UNSIGNED[4 * count])
        if len(table) > 256 and self.lanes > 1:  # such an index is put together from pieces, best for all rows at once
            fours = pin(index(self)).to(u16).view(i64)  # an extraction is slow, so each takes four
            indices = [fours[lane // 4] >> lane % 4 * 16 & 0xFFFF for lane in range(self.lanes)]
        else:  # a byte is read row by row, which is quicker than taking a vector of them apart
            indices = [index(replace(self, lane=self.lane + lane, lanes=1)) for lane in range(self.lanes)]
        words = concatenate([entries[each] for each in indices]).view(u32)
        return [words[first::count] for first in range(count)]


@dataclass(frozen=True)
class Packed:
    """A packed matrix, from some strip on."""

    format: Format
    start: Ptr[u8]
    stream_bytes: Index
    blocks: Index  # in a row

    @property
    def step(self) -> int:
        """Bytes between a panel's blocks."""
        return panel_rows(target()) * self.format.block_bytes

    @property
    def ahead(self) -> int:
        """How far to prefetch each stream. A block's fields are read out of order, so the next one must be whole."""
        return max(IN_FLIGHT * panel_rows(target()) // STRIP, 2 * self.step)

    def strip(self, index: Index) -> "Packed":
        return Packed(self.format, self.start + index * self.blocks * self.step, self.stream_bytes, self.blocks)

    def block(self, row: Index, block: Index, lanes: int = 1) -> PackedBlock:
        """Of a row in the first strip."""
        rows = panel_rows(target())
        start = self.start + row // rows * self.stream_bytes + block * self.step
        return PackedBlock(self.format, start, row % rows, lanes)

    def vector(self, index: Index, block: Index) -> PackedBlock:
        """Of a register's worth of rows in the first strip."""
        lanes = target().lanes
        if lanes < panel_rows(target()):
            return self.block(index * lanes, block, lanes)
        return PackedBlock(self.format, self.start + index * self.stream_bytes + block * self.step, 0, lanes)

    def prefetch(self, offset: Index) -> None:
        """A cache line of each stream."""
        for stream in range(STRIP // panel_rows(target())):
            self.start.prefetch(stream * self.stream_bytes + offset, once=True)
