"""Kernels over whole texts.

In attention a lane is a query. So keys and values are read where the matmul left them, and a softmax sums nothing
across lanes. Tiles and chunks are counted from the start of their text, which gives it the same bits in any batch.
"""

from math import gcd, inf
from typing import NamedTuple

from canter.compiler.language import *
from canter.graph.batch import Row
from canter.graph.outliers import BLOCK, ROUNDS
from canter.graph.texts import TextAttention
from canter.kernels.cpu.tiles import FLOAT_ROWS, FloatTile, runs
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.math import LOWEST, decay
from canter.kernels.pages import turn

QUERIES = 32  # in a tile
CHUNK = 96  # keys, whose scores stay in the first-level cache


class Queries(NamedTuple):
    """A tile: it begins at row `first`, in the text that has the rows from `start` to `stop`."""

    first: int
    start: int
    stop: int


@kernel
def rotate(
    count: Ptr[i64], angles: Ptr[f32], inputs: Rows[f32], buffers: Rest, *, size: int, half: int, epilogue: Epilogue
) -> None:
    for row in parallel(count[0]):
        turned = scratch(f32, epilogue.width)
        for head in loop(0, epilogue.width, size):
            turn(inputs[row] + head, turned + head, angles + 2 * row * half, size, half, 1.0)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(turned))


@kernel
def hadamard(count: Ptr[i64], inputs: Rows[f32], buffers: Rest, *, epilogue: Epilogue) -> None:
    for row in parallel(count[0]):
        spread = scratch(f32, epilogue.width)
        for column in loop(0, epilogue.width, BLOCK):
            x = inputs[row].load(column, BLOCK)
            for _ in range(ROUNDS):
                x = concatenate([x[::2] + x[1::2], x[::2] - x[1::2]])
            spread.store(column, x)
        epilogue.emit(buffers, row, 0, epilogue.width, from_memory(spread))


@kernel
def pool(
    count: Ptr[i64], wanted: Ptr[i64], rows: Table[Row], inputs: Rows[f32], buffers: Rest,
    *, mode: str, epilogue: Epilogue,
) -> None:  # fmt: skip
    lanes, combine = gcd(epilogue.width, 16), maximum if mode == "max" else Value.__add__
    for text in parallel(count[0]):
        own, pooled = rows[wanted[text]], scratch(f32, epilogue.width)
        start = wanted[text] - own.position
        for column in loop(0, epilogue.width, lanes):
            pooled.store(column, inputs[start].load(column, lanes))
        for row in loop(start + 1, own.stop):
            for column in loop(0, epilogue.width, lanes):
                pooled.store(column, combine(pooled.load(column, lanes), inputs[row].load(column, lanes)))
        for column in loop(0, epilogue.width, lanes) if mode == "mean" else ():
            pooled.store(column, pooled.load(column, lanes) / (own.stop - start).to(f32))
        epilogue.emit(buffers, wanted[text], 0, epilogue.width, from_memory(pooled))


@kernel
def attend_texts(
    count: Ptr[i64], tiles: Table[Queries], queries: Rows[f32], keys: Rows[f32], values: Rows[f32], buffers: Rest,
    *, op: TextAttention, epilogue: Epilogue,
) -> None:  # fmt: skip
    """An item is a tile's queries for one head, or for as many as fill a block of the result."""
    size, span = op.head_size, epilogue.span(op.head_size)
    for item in parallel(epilogue.width // span * count[0]):
        tile, column = tiles[item % count[0]], item // count[0] * span
        rows = minimum(QUERIES, tile.stop - tile.first)
        low = maximum(tile.start, tile.first - op.window + 1) if op.window else tile.start
        high = tile.stop if op.both_ways else tile.first + rows
        high = minimum(high, tile.first + rows + op.window - 1) if op.window else high
        results, head = scratch(f32, QUERIES * span), _Head(op)
        for offset in loop(0, span, size):
            shared = (column + offset) // size // (op.heads // op.kv_heads) * size
            head.begin(Rows(queries[tile.first] + column + offset, queries.stride), rows)
            for first in loop(low, high, CHUNK):
                chunk = minimum(CHUNK, high - first)
                head.score(Rows(keys[first] + shared, keys.stride), chunk)
                head.hide(first - tile.first, chunk)
                head.weigh(chunk)
                head.mix(Rows(values[first] + shared, values.stride), chunk)
            head.finish(Rows(results + offset, 4 * span))
        for row in loop(rows):
            epilogue.emit(buffers, tile.first + row, column, span, from_memory(results + row * span))


class _Head:
    """One head of a tile, against one chunk after another. The last axis of each array is the tile's queries."""

    def __init__(self, op: TextAttention) -> None:
        self.op, self.side = op, gcd(op.head_size, target().lanes)  # of the squares that are transposed
        self.queries, self.sums = (scratch(f32, op.head_size * QUERIES) for _ in range(2))
        self.scores = scratch(f32, CHUNK * QUERIES)
        self.largest, self.weight, self.factor = (scratch(f32, QUERIES) for _ in range(3))

    def begin(self, queries: Rows[f32], rows: Value) -> None:
        """The lanes past a text's end repeat its last query."""
        for query in loop(0, QUERIES, self.side):
            for element in loop(0, self.op.head_size, self.side):
                square = [queries[minimum(query + row, rows - 1)].load(element, self.side) for row in range(self.side)]
                for row, turned in enumerate(transpose(square)):
                    self.queries.store((element + row) * QUERIES + query, turned * self.op.scale)
        for element in loop(self.op.head_size):
            self.sums.store(element * QUERIES, full(0.0, f32, QUERIES))
        self.largest.store(0, full(LOWEST, f32, QUERIES))
        self.weight.store(0, full(0.0, f32, QUERIES))

    def score(self, keys: Rows[f32], count: Value) -> None:
        for first, size in runs(count, FLOAT_ROWS):
            tile, own = FloatTile(size, QUERIES), [keys[first + key] for key in range(size)]
            for query in tile.passes(QUERIES):
                for element in nonempty_loop(self.op.head_size):
                    tile.add(
                        lambda key: own[key][element],
                        lambda lane, lanes: (self.queries + element * QUERIES + query).load(lane, lanes),
                    )
                for (key, lane), score in tile.sums.items():
                    (self.scores + first * QUERIES + query).store(key * QUERIES + lane, score.value)

    def hide(self, first: Value, count: Value) -> None:
        """The chunk begins `first` positions after the tile."""
        window, both_ways = self.op.window, self.op.both_ways
        for key in loop(count) if window or not both_ways else ():
            age = iota(QUERIES) - (first + key).to(i32)
            seen = age > -window if window and both_ways else age >= 0
            seen = seen & (age < window) if window else seen
            self.scores.store(key * QUERIES, where(seen, self.scores.load(key * QUERIES, QUERIES), -inf))

    def weigh(self, count: Value) -> None:
        """Turn the scores into weights, and find the factor that brings the earlier sums to their scale."""
        before = self.largest.load(0, QUERIES)
        largest = Var(before)
        for key in loop(count):
            largest.value = maximum(self.scores.load(key * QUERIES, QUERIES), largest.value)
        factor = decay(before - largest.value)
        total = Var(self.weight.load(0, QUERIES) * factor)
        for key in loop(count):
            weight = decay(self.scores.load(key * QUERIES, QUERIES) - largest.value)
            self.scores.store(key * QUERIES, weight)
            total.value += weight
        self.largest.store(0, largest.value)
        self.weight.store(0, total.value)
        self.factor.store(0, factor)

    def mix(self, values: Rows[f32], count: Value) -> None:
        size = gcd(self.op.head_size, target().registers // 4)
        for first in loop(0, self.op.head_size, size):
            tile = FloatTile(size, QUERIES)
            for query in tile.passes(QUERIES):
                for key in nonempty_loop(count):
                    tile.add(
                        lambda element: (values[key] + first)[element],
                        lambda lane, lanes: (self.scores + key * QUERIES + query).load(lane, lanes),
                    )
                for (element, lane), mixed in tile.sums.items():
                    sums = self.sums + (first + element) * QUERIES + query + lane
                    sums.store(
                        0, fma(sums.load(0, tile.lanes), self.factor.load(query + lane, tile.lanes), mixed.value)
                    )

    def finish(self, results: Rows[f32]) -> None:
        for query in loop(0, QUERIES, self.side):
            share = 1.0 / self.weight.load(query, self.side)
            for element in loop(0, self.op.head_size, self.side):
                square = [self.sums.load((element + row) * QUERIES + query, self.side) for row in range(self.side)]
                for row, turned in enumerate(transpose([sums * share for sums in square])):
                    results[query + row].store(element, turned)
