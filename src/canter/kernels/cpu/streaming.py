"""Multiplying by experts that are read from disk, and so lie in memory as their file stores them.

Each strip is packed just before it is used, into memory that stays in the core's cache. The product is then the same
routine on the same bytes as for a resident expert, so no bit differs.
"""

from collections.abc import Sequence

from canter.compiler.language import *
from canter.compiler.values import shuffle
from canter.kernels.cpu.matmul import multiply_group
from canter.kernels.epilogue import Epilogue
from canter.kernels.experts import Group
from canter.kernels.matrices import Shape
from canter.kernels.panels import STRIP, Packed, Streams, panel_rows
from canter.quant import Float, Format
from canter.quant.format import Field

PIECE = 16  # bytes of a row that are moved at once: the part of a register within which shuffles are cheap


@kernel
def await_experts(used: Ptr[i64], groups: Table[Group], first: Value, function: Routine, stage: Value) -> None:
    """If the step has groups from `first` on, call the `function` that waits for a wave of them."""
    for _ in parallel(where(used[0] > first, 1, 0)):
        function(stage, first, used[0], groups.start)


@kernel
def streamed_matmul(
    used: Ptr[i64], groups: Table[Group], members: Ptr[i32], first: Value, wave: Value, places: Ptr[i64],
    pack: Routine, product: Routine, inputs: Rows[u8], buffers: Rest,
    *, matrices: Shape, shared_input: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    """For up to `wave` groups from `first` on. `places` has the address of each group's matrix for each product."""
    format, strips, products = matrices.format, matrices.strips, matrices.products
    streams = Streams.of(format, products, matrices.columns, target())
    for item in parallel(minimum(maximum(used[0] - first, 0), wave) * strips):
        index, strip = first + item // strips, item % strips
        packed = scratch(u8, streams.count * streams.stream_bytes)
        weights = Packed(format, packed, streams.stream_bytes, matrices.columns // format.size)
        rows = minimum(STRIP, matrices.outputs - strip * STRIP)
        for each in range(products):
            source = places[index * products + each] + strip * STRIP * format.row_bytes(matrices.columns)
            pack(source, rows, weights.strip(each).start, streams.stream_bytes)
        group = groups[index]
        multiply_group(matrices, product, weights, group, members, strip, inputs, shared_input, epilogue, buffers)


@kernel
def pack_strip(
    source: Ptr[u8], rows: Value, start: Ptr[u8], stream_bytes: Value, *, format: Format, columns: int, ragged: bool
) -> None:
    """A panel's rows at a time. A `ragged` matrix may give fewer than a strip of `rows`, and the last is repeated."""
    blocks, row_bytes, lanes = columns // format.size, format.row_bytes(columns), panel_rows(target())
    run = PIECE // format.block_bytes if isinstance(format, Float) else 1  # blocks that are moved together
    weights = Packed(format, start, stream_bytes, blocks)

    def move(first: Value, sources: Sequence[Ptr[u8]], block: Index, count: int) -> None:
        # The rows are too short for the hardware to fetch ahead in each, so the next panel is asked for as a whole.
        for line in range(0, count * weights.step, 64):
            source.prefetch((first + lanes) * row_bytes + block * weights.step + line)
        stored = [row + block * format.block_bytes for row in sources]
        for field in format.fields:
            offset = format.locate(field.name)[1]
            for index, words in enumerate(_turned([row + offset for row in stored], field, count * field.count)):
                packed = weights.block(first, block + index // field.count).element(field.name, index % field.count)
                packed.store(0, field.arrange(words.to(u32)) if field.arrange else words)

    for first in loop(0, STRIP, lanes):
        if ragged:
            sources = [source + minimum(first + lane, rows - 1) * row_bytes for lane in range(lanes)]
        else:  # one register and constants, which is much quicker
            sources = [source + first * row_bytes + lane * row_bytes for lane in range(lanes)]
        for block in loop(0, blocks - blocks % run, run):
            move(first, sources, block, run)
        if blocks % run:
            move(first, sources, blocks - blocks % run, blocks % run)


def _turned(rows: Sequence[Ptr[u8]], field: Field, count: int) -> list[Value]:
    """For each of `count` words from these addresses on, a vector of every row's copy."""
    turned: list[Value] = []
    while left := count - len(turned):
        size = min(PIECE // field.size, 1 << left.bit_length() - 1, len(rows))
        pieces = [row.cast(UNSIGNED[field.size]).load(len(turned), size) for row in rows]
        turned += _transposed([concatenate(pieces[first::size]) for first in range(size)])
    return turned


def _transposed(vectors: list[Value]) -> list[Value]:
    """These n vectors are squares of n words a side, next to each other. Each is turned, by rounds of interleaving."""
    size, lanes = len(vectors), vectors[0].lanes
    low = [lane // size * size + lane % size // 2 + lane % 2 * lanes for lane in range(lanes)]
    halves = low, [lane + size // 2 for lane in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
        vectors = [shuffle(one, other, half) for one, other in pairs for half in halves]
    return vectors
