"""A strip of packed weights times rows of activations: compiled once for each format, and called by every matmul."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from canter.compiler.language import *
from canter.kernels.activations import Activations, row_bytes
from canter.kernels.cpu.tiles import FLOAT_ROWS, FloatTile, runs
from canter.kernels.cpu.unpacking import Unpacked, Unpacking
from canter.kernels.panels import STRIP, Packed, panel_rows
from canter.quant import Float, Format, Quantized, Separate

REREAD_BYTES = 1536  # of each stream, that one tile of tokens unpacks before the next tile has its turn
UNPACKED_BYTES = 20_000  # what fits any first-level cache beside the inputs
MOST_TOKENS = 6  # in a tile: x86 has no registers for more inputs' addresses


@kernel
def product(
    start: Ptr[u8], stream_bytes: Value, blocks: Value, inputs: Ptr[u8], stride: Value, rows: Value, result: Ptr[f32],
    *, format: Format,
) -> None:  # fmt: skip
    """result[row, output] = Σ weight[output] × input[row], summed block after block."""
    weights = Packed(format, start, stream_bytes, blocks)
    if isinstance(format, Float):
        _float_product(format, weights, inputs, stride, rows, result)
    else:
        assert isinstance(format, Quantized)
        _IntegerProduct(format, weights, inputs, stride, result, rows, Var(0)).run()


def _float_product(
    format: Float, weights: Packed, inputs: Ptr[u8], stride: Value, rows: Value, result: Ptr[f32]
) -> None:
    for first, tokens in runs(rows, FLOAT_ROWS):
        tile = FloatTile(tokens, STRIP)
        starts = [(inputs + (first + token) * stride).cast(f32) for token in range(tokens)]
        for start in tile.passes(STRIP):
            for column in nonempty_loop(weights.blocks):
                # Each line is asked for several times: one prefetch that hops between streams misleads the hardware's.
                for row in range(0, tile.width, panel_rows(target())):
                    weights.block(start + row, column).start.prefetch(weights.ahead, once=True)
                tile.add(
                    lambda token: starts[token][column],
                    lambda row, lanes: format.value(weights.block(start + row, column, lanes)),
                )
            for (token, row), total in tile.sums.items():
                result.store((first + token) * STRIP + start + row, total.value)


def _zeros(vectors: int, tokens: int) -> dict[tuple[int, int], Var]:
    return {(vector, token): Var(full(0, i32, target().lanes)) for vector in range(vectors) for token in range(tokens)}


@dataclass(frozen=True)
class _IntegerProduct:
    format: Quantized
    weights: Packed
    inputs: Ptr[u8]
    stride: Value
    result: Ptr[f32]
    rows: Value
    fetched: Var  # how far each stream has been prefetched

    @property
    def share(self) -> int:
        """The bytes of each stream that fall to one group of a usual tile."""
        return self.weights.step * self.vectors * target().lanes // STRIP // self.format.groups

    @cached_property
    def pace(self) -> Value:
        """Each token's part of that share."""
        return (self.share + self.rows - 1) // self.rows

    @property
    def vectors(self) -> int:
        """Registers of weights in a usual tile."""
        return max(16 // target().lanes, 2)

    @property
    def most_tokens(self) -> int:
        """Half the registers hold sums; fewer where a block's own sums stay in registers beside each group's."""
        most = target().registers // 2 // self.vectors
        return min(most if self.format.groups == 1 or target().dot == "avx2" else most * 3 // 4, MOST_TOKENS)

    def run(self) -> None:
        rows, _ = self.rows, self.pace  # divided once, before any loop
        for row in loop(rows):
            self.result.store(row * STRIP, full(0.0, f32, STRIP))
        if self.format.groups == 1:  # as timed: the wider the registers, the less it costs to unpack for each tile
            tile = self.most_tokens + (target().dot == "avx2")
            few = tile * (4 if target().lanes == 16 else 2)
        else:  # long blocks unroll to much code, and take so much unpacking that a few tokens repay doing it once
            tile = few = min(2 // planes(self.format.highest), self.most_tokens // 2)
        with when(rows <= few):
            self._run_unpacking(tile)
        with when(rows > few):
            self._run_unpacked(rows, few + 1)

    def _run_unpacking(self, tile: int) -> None:
        blocks = self.weights.blocks
        burst = where(self.rows <= tile, blocks, max(REREAD_BYTES // self.weights.step, 1))
        for start in loop(0, blocks, burst):
            self.fetched.value = start * self.weights.step + self.weights.ahead
            for first, tokens in runs(self.rows, tile):
                for block in loop(start, minimum(start + burst, blocks)):
                    self._add_block(Unpacking(self.format, self.weights, block), block, first, tokens)

    def _run_unpacked(self, rows: Value, least: int) -> None:
        words = Unpacked.words(self.format)
        room = max(UNPACKED_BYTES // (4 * words), 1)
        memory = scratch(u32, room * words)
        # While memory still sets the pace, short bursts of unpacking let its reads overlap the arithmetic.
        burst = where(rows <= 2 * self.most_tokens, min(room, max(256 // self.format.size, 1)), room)
        for start in loop(0, self.weights.blocks, burst):
            count = minimum(burst, self.weights.blocks - start)
            for block in loop(count):
                Unpacked(self.format, memory + block * words).fill(Unpacking(self.format, self.weights, start + block))
            self.fetched.value = start * self.weights.step + maximum(count * self.weights.step, self.weights.ahead)
            for first, tokens in runs(rows, self.most_tokens, least):
                for block in loop(count):
                    self._add_block(Unpacked(self.format, memory + block * words), start + block, first, tokens)

    def _add_block(self, source: Unpacking | Unpacked, block: Value, first: Index, tokens: int) -> None:
        """Add one block's share to the results of some tokens, and prefetch those tokens' share of a later block."""
        format, layout, lanes = self.format, Activations.of(self.format), target().lanes
        assert layout
        offset, result = block * row_bytes(layout, format.size), self.result + first * STRIP
        inputs = [self.inputs + (first + token) * self.stride + offset for token in range(tokens)]
        short, across = format.groups == 1, STRIP // lanes
        # With half the tokens there are registers for more vectors, and so fewer inputs to broadcast.
        width = min(4, across) if short and 2 * tokens <= self.most_tokens else self.vectors
        unrolled = width == across or (short and isinstance(source, Unpacking))
        starts: Iterable[Index] = range(0, across, width) if unrolled else loop(0, across, width)
        for start in starts:
            vectors = [start + vector for vector in range(width)]
            sums = _zeros(width, tokens)
            for group in source.groups():
                for line in range(0, max(self.share * width // self.vectors - 16, 1), 64):
                    self.weights.prefetch(self.fetched.value + line)
                self.fetched.value += self.pace * (tokens * width // self.vectors)
                if isinstance(format, Separate):
                    self._add_separate(source, layout, vectors, inputs, group, result)
                    continue
                operands = Operands(
                    width,
                    tokens,
                    format.highest,
                    lambda vector, quad, plane: source.codes(vectors[vector], group, quad, plane),
                    lambda token, quad: layout.quad(inputs[token] + group * format.group, quad),
                    None if short else lambda vector: source.group_scale(vectors[vector], group),
                )
                dot(operands, range(format.group // 4), sums)
            if not isinstance(format, Separate):
                self._add_scaled(source, layout, vectors, inputs, sums, result)

    def _add_separate(
        self, source: Unpacking | Unpacked, layout: Activations, vectors: list[Index], inputs: list[Ptr[u8]],
        group: int, result: Ptr[f32],
    ) -> None:  # fmt: skip
        """A group that has a real scale takes the steps of a short block."""
        format, lanes = self.format, target().lanes
        places = [layout.locate(first, group) for first in inputs]
        quads = [block + within * format.group for block, within in places]
        sums = _zeros(len(vectors), len(inputs))
        operands = Operands(
            len(vectors),
            len(inputs),
            format.highest,
            lambda vector, quad, plane: source.codes(vectors[vector], group, quad, plane),
            lambda token, quad: layout.quad(quads[token], quad),
        )
        dot(operands, range(format.group // 4), sums)
        scales = [source.group_factor(vector, group) for vector in vectors]
        for token, (block, within) in enumerate(places):
            input_scale, input_sum = layout.scale(block), layout.group_sum(block, within)
            for vector, start in enumerate(vectors):
                total, exact = result + token * STRIP + start * lanes, sums[vector, token].value.to(f32)
                total.store(0, fma(fma(exact, input_scale, input_sum), scales[vector], total.load(0, lanes)))

    def _add_scaled(
        self, source: Unpacking | Unpacked, layout: Activations, vectors: list[Index], inputs: list[Ptr[u8]],
        sums: dict[tuple[int, int], Var], result: Ptr[f32],
    ) -> None:  # fmt: skip
        """The float steps, which have one order on every target."""
        format, lanes = self.format, target().lanes
        shifts = {key: Var(full(0.0, f32, lanes)) for key in sums}  # what the zero point or the offsets add
        for group in source.groups() if format.groups > 1 else ():
            factors = [source.group_factor(vector, group) for vector in vectors]
            for (vector, token), shift in shifts.items():
                shift.value = fma(factors[vector], layout.group_sum(inputs[token], group), shift.value)
        scales = [source.scale(vector) for vector in vectors]
        offsets = [] if format.zero else [source.offset(vector) for vector in vectors]
        for token, block in enumerate(inputs):
            input_scale, input_sum = layout.scale(block), layout.group_sum(block, 0)
            for vector, start in enumerate(vectors):
                total = result + token * STRIP + start * lanes
                exact, before = sums[vector, token].value.to(f32), total.load(0, lanes)
                shift_ = shifts[vector, token].value if format.groups > 1 else input_sum
                if format.zero:
                    total.store(0, fma(fma(exact, input_scale, shift_), scales[vector], before))
                else:
                    total.store(0, fma(shift_, offsets[vector], fma(exact * input_scale, scales[vector], before)))
