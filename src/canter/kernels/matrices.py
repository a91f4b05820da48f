"""Packing weights. `packing` is the device's layout; packing itself runs on the CPU."""

from dataclasses import dataclass

from canter.compiler.language import *
from canter.graph.batch import MAX_ROWS
from canter.kernels.activations import Activations, row_bytes
from canter.kernels.epilogue import Epilogue, Producer
from canter.kernels.panels import STRIP, Packed, PackedBlock
from canter.quant import Float, Format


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
