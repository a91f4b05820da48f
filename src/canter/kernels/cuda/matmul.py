"""Multiplying by packed weights. An item is a strip of each product, for a few inputs.

A thread has two rows of the strip and every so many of their blocks. The four threads of a quartet have the same rows,
and a warp has half of a strip. Their sums are added in a fixed order, first in the quartet and then among the warps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import gcd
from typing import TypeAlias

from canter.compiler.cuda import WARP, fetch, mma
from canter.compiler.language import *
from canter.kernels.activations import Activations, row_bytes
from canter.kernels.cuda.pieces import Pieced, run_of
from canter.kernels.epilogue import Epilogue
from canter.kernels.experts import Group
from canter.kernels.matrices import Shape
from canter.kernels.panels import STRIP
from canter.quant import Float, Quantized, Separate

Sums: TypeAlias = dict[tuple[int, int], Var]  # by (which of the thread's rows, input)
Source: TypeAlias = Callable[[Index], Ptr[u8]]  # where each of an item's inputs starts


@dataclass(frozen=True)
class _Split:
    """How a product is dealt to threads. A row's units are its blocks, or runs of floats."""

    shape: Shape

    @property
    def units(self) -> int:
        return -(-self.shape.columns // (self.shape.format.size * run_of(self.shape.format)))

    @property
    def warps(self) -> int:
        """That share a row."""
        return min(1 << ((self.units - 1) // 4).bit_length(), 4 // self.shape.products)

    @property
    def inputs(self) -> int:
        """The most in an item. With long blocks, more would not fit the registers."""
        format = self.shape.format
        return 8 if format.size <= 32 else 4 if format.block_bytes < 200 else 2

    @property
    def threads(self) -> int:
        return 2 * WARP * self.warps * self.shape.products


@kernel
def matmul(
    count: Ptr[i64], start: Ptr[u8], stream_bytes: Value, inputs: Rows[u8], buffers: Rest,
    *, shape: Shape, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Items that follow one another have the same strip, so all but the first find it in the cache."""
    weights = Pieced(shape.format, start, stream_bytes, shape.columns // shape.format.size)
    most = _Split(shape).inputs
    tiles, strips = (count[0] + most - 1) // most, epilogue.width // shape.outputs * shape.strips
    for item in parallel(strips * tiles, _Split(shape).threads):
        block, strip, first = item // tiles // shape.strips, item // tiles % shape.strips, item % tiles * most
        _multiply(
            shape, weights, block, strip, lambda index: inputs[first + index] + block * shape.input_bytes,
            minimum(most, count[0] - first), epilogue, buffers, lambda index: (first + index, block),
        )  # fmt: skip


@kernel
def expert_matmul(
    used: Ptr[i64], groups: Table[Group], members: Ptr[i32], start: Ptr[u8], stream_bytes: Value, inputs: Rows[u8],
    buffers: Rest, *, shape: Shape, shared_input: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    chosen, most = epilogue.width // shape.outputs, _Split(shape).inputs
    weights = Pieced(shape.format, start, stream_bytes, shape.columns // shape.format.size)
    for item in parallel(used[0] * shape.strips, _Split(shape).threads):
        group, strip = groups[item // shape.strips], item % shape.strips
        for first in loop(group.first, group.stop, most):

            def destination(index: Index) -> tuple[Value, Value]:
                choice = members[first + index].to(i64)
                return choice // chosen, choice % chosen

            def source(index: Index) -> Ptr[u8]:
                row, choice = destination(index)
                return inputs[row] + (0 if shared_input else choice * shape.input_bytes)

            count = minimum(most, group.stop - first)
            _multiply(shape, weights, group.expert, strip, source, count, epilogue, buffers, destination)


def _multiply(
    shape: Shape, weights: Pieced, block: Value, strip: Value, source: Source, count: Value, epilogue: Epilogue,
    buffers: Rest, destination: Callable[[Value], tuple[Value, Value]],
) -> None:  # fmt: skip
    split, warp, lane = _Split(shape), member() // WARP, member() % WARP
    most = split.inputs
    share = warp // 2  # product × split.warps + which of those
    own = weights.strip((block * shape.strips + strip) * shape.products + share // split.warps)
    rows = [warp % 2 * 16 + lane // 4 + offset for offset in (0, 8)]
    results = Rows(scratch(f32, shape.products * split.warps * most * STRIP), 4 * most * STRIP)
    few, parts = 1 if isinstance(shape.format, Float) else 2, 4 * split.warps
    rounds = -(-split.units // parts)
    # A missing input repeats the last one. An input's arithmetic is the same in both cases.
    for size in cases(where(count <= few, few, most), sorted({few, most})):
        sums = {(row, index): Var(0.0) for row in range(2) for index in range(size)}
        add = (_floats if isinstance(shape.format, Float) else _codes)(
            shape, own, rows, lambda index: source(minimum(index, count - 1)), sums
        )
        # With little to compute, only several loads under way at once keep the memory busy.
        unrolled = gcd(rounds, 4) if size == few and shape.format.size <= 32 else 1
        for turn in nonempty_loop(rounds, unrolled):
            for ahead in range(unrolled):
                unit = (turn + ahead) * parts + share % split.warps * 4 + lane % 4
                add(minimum(unit, split.units - 1), unit < split.units if split.units % parts else None)
        totals = {key: butterfly(Value.__add__, each.value, 4) for key, each in sums.items()}
        with when(lane % 4 == 0):
            for (row, index), total in totals.items():
                results[share][index * STRIP + rows[row]] = total
    barrier()
    for input in warps(count):

        def produce(product: int, column: Value, lanes: int) -> Value:
            shares = range(product * split.warps, (product + 1) * split.warps)
            first, *rest = (results[each][input * STRIP + column] for each in shares)
            return sum(rest, first)

        shape.finish(epilogue, buffers, *destination(input), strip, produce)


def _floats(
    shape: Shape, weights: Pieced, rows: Sequence[Value], source: Source, sums: Sums
) -> Callable[[Value, Value | None], None]:
    """A function that adds a unit's products to `sums`, if it is there. Tensor cores would round the inputs."""
    format, run = shape.format, run_of(shape.format)
    assert isinstance(format, Float)
    inputs = [source(index).cast(f32) for index in range(len(sums) // 2)]
    lanes = gcd(shape.columns, 4) if shape.aligned else 1

    def add(unit: Value, present: Value | None) -> None:
        values = [format.value(weights.block(row, unit * run, run)) for row in rows]
        for index, start in enumerate(inputs):
            x = concatenate([fetch(start + unit * run + column, lanes) for column in range(0, run, lanes)])
            if shape.columns % run:
                x = where(iota(run) + (unit * run).to(i32) < shape.columns, x, 0.0)
            for row in range(2):
                total = before = sums[row, index].value
                for column in range(run):
                    total = fma(values[row][column], x[column], total)
                sums[row, index].value = total if present is None else where(present, total, before)

    return add


def _codes(
    shape: Shape, weights: Pieced, rows: Sequence[Value], source: Source, sums: Sums
) -> Callable[[Value, Value | None], None]:
    """The same for quantized weights, on tensor cores.

    `mma` sums over a quartet, whose threads here have different blocks with different scales. So each thread gets two
    columns of B to itself, for a pair of inputs, and they are zero where they would meet the others' codes. It then
    receives the products of its own codes, and formats are unpacked by the very lines that a CPU runs.
    """
    format, layout, lane = shape.format, Activations.of(shape.format), member() % WARP
    assert isinstance(format, Quantized) and layout
    inputs = [source(index) for index in range(len(sums) // 2)]
    fed = [source(first + lane // 4 % 2) for first in range(0, len(inputs), 2)]  # column g of B is input g % 2's
    feeds, lanes, zero = lane // 8 == lane % 4, gcd(layout.block_bytes, 8) // 4, full(0, i32)
    summed = format.groups > 1 and not isinstance(format, Separate)  # its groups add up as integers

    def add(unit: Value, present: Value | None) -> None:
        blocks, offset = [weights.block(row, unit) for row in rows], unit * row_bytes(layout, format.size)
        dots: dict[tuple[int, int], Value] = {}
        shifts: dict[tuple[int, int], Value] = {}  # what the zero point or the offset adds

        def add_scaled(row: int, scale: Value, shift: Value, trailers: list[Ptr[f32]]) -> None:
            for index, trailer in enumerate(trailers):
                before = sums[row, index].value
                total = fma(dots[row, index].to(f32), scale * fetch(trailer, 1), before)
                total = fma(shifts[row, index], shift, total)
                sums[row, index].value = total if present is None else where(present, total, before)

        for group in range(format.groups):
            upper, lower = (list(format.group_codes(block, group)) for block in blocks)
            places = [layout.locate(start + offset, group) for start in inputs]
            trailers = [(start + layout.size).cast(f32) for start, _ in places]
            found: dict[tuple[int, int], Value] = {}
            for pair, (start, within) in enumerate(layout.locate(start + offset, group) for start in fed):
                tile, quads = [zero] * 4, (start + within * format.group).cast(u32)
                for quad in range(0, len(upper), 2):
                    x = concatenate([fetch(quads + quad + each, lanes) for each in range(0, 2, lanes)])
                    b = [where(feeds, x[each], 0) for each in range(2)]
                    tile = mma([upper[quad], lower[quad], upper[quad + 1], lower[quad + 1]], b, tile)
                found |= {(place // 2, 2 * pair + place % 2): dot for place, dot in enumerate(tile)}
            group_sums = [fetch(trailer + 1 + within, 1) for trailer in trailers]
            for row, block in enumerate(blocks):
                if summed:
                    scale = format.group_scale(block, group).view(i32)
                    factor = block.real(scale if format.zero else format.group_offset(block, group))
                for index, group_sum in enumerate(group_sums):
                    key = row, index
                    if summed:
                        dots[key] = found[key] * scale + dots.get(key, 0)
                        shifts[key] = fma(factor, group_sum, shifts.get(key, 0.0))
                    else:
                        dots[key], shifts[key] = found[key], group_sum
                if isinstance(format, Separate):
                    scale = format.own_scale(block, group)
                    add_scaled(row, scale, scale, trailers)
        for row, block in enumerate(() if isinstance(format, Separate) else blocks):
            scale = format.scale(block)
            add_scaled(row, scale, scale if format.zero else format.offset(block), trailers)

    return add
