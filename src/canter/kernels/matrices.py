"""Packing weights, and looking rows up in them. `packing` is the device's layout; packing itself runs on the CPU."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from canter.compiler.language import *
from canter.graph.batch import MAX_ROWS, Row
from canter.kernels.activations import Activations, row_bytes
from canter.kernels.epilogue import Epilogue, Producer, from_memory
from canter.kernels.panels import STRIP, Packed, PackedBlock
from canter.quant import Float, Format, Quantized


@dataclass(frozen=True)
class Shape:
    """`products` matrices, whose strips alternate in memory. Each block of `outputs` rows is padded to whole strips."""

    format: Format
    columns: int
    outputs: int
    products: int
    aligned: bool = True  # the inputs' rows start at multiples of 16 bytes
    max_rows: int = MAX_ROWS

    @property
    def strips(self) -> int:
        return -(-self.outputs // STRIP)

    @property
    def input_bytes(self) -> int:
        return row_bytes(Activations.of(self.format), self.columns)

    def finish(
        self, epilogue: Epilogue, buffers: Rest, row: Value, run: Value, strip: Value, produce: Producer
    ) -> None:
        """Emit a strip of a row's `run`th run of `outputs` columns."""
        only = (minimum(STRIP, self.outputs - strip * STRIP), self.outputs) if self.outputs % STRIP else None
        epilogue.emit(buffers, row, run * self.outputs + strip * STRIP, STRIP, produce, only)


@kernel
def embed(
    count: Ptr[i64], rows: Table[Row], start: Ptr[u8], stream_bytes: Value, buffers: Rest,
    *, format: Format, packing: type[Packed], by_position: bool, epilogue: Epilogue, held: range | None = None,
) -> None:  # fmt: skip
    """It reads the packed table, so a model whose output shares the table keeps one copy.

    A table that has only the `held` tokens gives any other the nearest one's row.
    """
    weights = packing(format, start, stream_bytes, epilogue.width // format.size)
    for row in parallel(count[0], threads_for(epilogue.width // 32)):
        index = rows[row].position if by_position else rows[row].token
        index = minimum(maximum(index, held.start), held[-1]) - held.start if held else index
        values = scratch(f32, epilogue.width)
        for block in team_loop(weights.blocks):
            _decode(format, weights.strip(index // STRIP).block(index % STRIP, block), values + block * format.size)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(values))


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


@kernel
def pack(
    source: Ptr[u8], rows: Value, blocks: Value, start: Ptr[u8], stream_bytes: Value, first: Value, every: Value,
    *, format: Format, packing: type[Packed],
) -> None:  # fmt: skip
    """Lay `rows` rows out as rows `first` on of a packed matrix that has only each `every`th strip."""
    weights = packing(format, start, stream_bytes, blocks)
    run = -(-64 // format.block_bytes)  # blocks in a cache line
    for item in parallel((rows + STRIP - 1) // STRIP):
        for column in loop(0, blocks, 8 * run):
            for row in loop(item * STRIP, minimum(rows, (item + 1) * STRIP)):
                strip = weights.strip((first + row) // STRIP * every)
                for block in loop(column, minimum(blocks, column + 8 * run)):
                    stored, packed = (
                        source + (row * blocks + block) * format.block_bytes,
                        strip.block((first + row) % STRIP, block),
                    )
                    for field in format.fields:
                        words = (stored + format.locate(field.name)[1]).cast(UNSIGNED[field.size])
                        for index in range(field.count):
                            word = words[index].to(u32)
                            packed.element(field.name, index)[0] = field.arrange(word) if field.arrange else word


@kernel
def quantize(source: Ptr[u8], blocks: Value, result: Ptr[u8], *, stored: Float, format: Format) -> None:
    """Floats to blocks of Q8_0 or Q4_0 as a file has them, rounded as ggml's own quantizer rounds."""
    for item in parallel((blocks + 1023) // 1024):
        for index in loop(item * 1024, minimum(blocks, (item + 1) * 1024)):
            values = stored.value(PackedBlock(stored, source + index * 32 * stored.block_bytes, 0, 32))
            block = result + index * format.block_bytes
            magnitude = reduce(maximum, absolute(values).view(i32)).view(f32)
            if format.name == "Q8_0":
                scale = magnitude / 127.0
                scaled = values * where(scale != 0.0, 1.0 / scale, 0.0)
                codes = (scaled + where(scaled < 0.0, -0.49999997, 0.49999997)).to(i32).to(i8).view(u8)
            else:
                first = reduce(minimum, where(absolute(values) == magnitude, 2 * iota(32) + (values < 0.0).to(i32), 64))
                scale = where(first % 2 == 1, magnitude, -magnitude) / 8.0
                nibbles = minimum((values * where(scale != 0.0, 1.0 / scale, 0.0) + 8.5).to(i32), 15).to(u8)
                codes = nibbles[:16] | nibbles[16:] << 4
            block.cast(f16)[0] = scale
            block.store(2, codes)
