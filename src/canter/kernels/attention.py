"""Attention over paged keys, for trunks and trees alike.

A query's keys are taken in chunks of fixed positions. Each chunk has a softmax of its own, and the chunks are folded in
order, by one worker or by several with the same arithmetic. A guess may keep its keys at a place beyond its position,
but a hidden key adds exactly zero, ancestors come in order, and the weights are summed as integers. So it gets the bits
that it would get in a trunk.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import gcd, inf
from typing import ClassVar, NamedTuple

from canter.compiler.language import *
from canter.graph.batch import MAX_ROWS, PAGE, Row
from canter.kernels.math import LOWEST, decay, tanh
from canter.kernels.pages import Heads

CHUNK = 128
SPAN = CHUNK + MAX_ROWS + 2 * PAGE  # the places at which a chunk's keys may be kept, with the largest tree
MAX_PARTIALS = 4096
TRAILER = 16  # floats after a partial result's sums: its largest score, its total weight, and padding


class Work(NamedTuple):
    """Some rows of one sequence against some chunks, giving a partial result for each row."""

    row: int
    rows: int
    chunk: int
    chunks: int
    partial: int


class Partials(NamedTuple):
    """A row's partial results."""

    first: int
    number: int
    step: int


def _oldest(position: Value, window: int | None) -> Value:
    return position * 0 if window is None else maximum(position - window + 1, 0)


@kernel
def wanted_rows(count: Ptr[i64], wanted: Ptr[i64], rows: Table[Row], result: Table[Row]) -> None:
    """The wanted rows as a step of their own. They are the last of each segment, so its tree stays whole."""
    for _ in parallel(1):
        for index in loop(count[0]):
            row, dropped = rows[wanted[index]], wanted[index] - index
            result[index] = tuple(
                getattr(row, field) - dropped if field in ("end", "stop") else getattr(row, field)
                for field in Row._fields
            )


@kernel
def rows_ahead(count: Ptr[i64], rows: Table[Row], result: Table[Row]) -> None:
    """The same rows, seeing only the places before their own."""
    for _ in parallel(1):
        for index in loop(count[0]):
            row = rows[index]
            result[index] = row._replace(place=maximum(row.place - 1, 0))


@kernel
def plan_attention(
    count: Ptr[i64], rows: Table[Row], enough: Value, work_count: Ptr[i64], work: Table[Work],
    partials: Table[Partials], *, most: int, window: int | None, max_rows: int,
) -> None:  # fmt: skip
    """Cut the step into tiles of rows. With fewer than `enough` of them, each chunk is a piece of work too."""
    for _ in parallel(1):
        tiles, pieces, used = Var(0), Var(0), Var(0)
        for final in (False, True):
            row = Var(0)
            with repeat_while(lambda: row.value < count[0]):
                start = rows[row.value]
                size = minimum(most, start.stop - row.value)
                if final:
                    first = _oldest(minimum(start.position, start.trunk_end), window) // CHUNK
                    chunks = (start.place + size - 1) // CHUNK + 1 - first
                    split = (tiles.value < enough) & (used.value + size * chunks <= MAX_PARTIALS - max_rows)
                    parts = where(split, chunks, 1)
                    for part in loop(parts):
                        work[pieces.value + part] = (
                            row.value,
                            size,
                            first + part,
                            chunks // parts,
                            used.value + part * size,
                        )
                    for index in loop(size):
                        partials[row.value + index] = used.value + index, parts, size
                    pieces.value += parts
                    used.value += parts * size
                else:
                    tiles.value += 1
                row.value += size
        work_count[0] = pieces.value


def folded(old: tuple[Value, Value], new: tuple[Value, Value]) -> tuple[Value, Value, Value]:
    """From two pairs of a largest score and a total weight, those of both, and a factor for the sums of each."""
    overall = maximum(new[0], old[0])
    factors = decay(concatenate([old[0], new[0]]) - overall)
    return overall, fma(old[1], factors[0], new[1] * factors[1]), factors


def fold(state: Ptr[f32], largest: Value, weight: Value) -> tuple[Value, Value]:
    """Take in a chunk's largest score and total weight, and return the factors of the old and the new sums."""
    state[0], state[1], factors = folded((state[0], state[1]), (largest, weight))
    return factors[0], factors[1]


def share_of(largest: Value, weight: Value, sink: Value | None) -> Value:
    """The factor that makes a query's sums its result. A sink is one more key, with that score and a value of zero."""
    if sink is None:
        return 1.0 / weight
    _, weight, factors = folded((largest, weight), (sink, full(1.0, f32)))
    return factors[0] / weight


def capped(scores: Value, softcap: float | None) -> Value:
    return tanh(scores * (1 / softcap)) * softcap if softcap else scores


def clear(partial: Ptr[f32], size: int) -> None:
    lanes = vector_lanes(gcd(size, 16))
    for index in team_loop(0, size, lanes):
        partial.store(index, full(0.0, f32, lanes))
    with alone():
        partial[size], partial[size + 1] = LOWEST, 0.0


@kernel
def attend(
    work_count: Ptr[i64], work: Table[Work], count: Ptr[i64], rows: Table[Row], tables: Ptr[i32], layer: Ptr[u8],
    queries: Ptr[f32], results: Ptr[f32], *, tiling: "type[Tile]", heads: Heads, window: int | None,
    softcap: float | None,
) -> None:  # fmt: skip
    """Results are [KV head, partial, group, sums and trailer]."""
    for item in parallel(heads.keys * work_count[0], CHUNK):
        head, piece = item // work_count[0], work[item % work_count[0]]
        start = rows[piece.row]
        most, after = tiling.rows(heads) * heads.group, start.place + piece.rows
        oldest_place = _oldest(minimum(start.position, start.trunk_end), window)
        tile = tiling(
            heads, layer, head, heads.pages_of(tables, start), oldest_place, after, piece.rows * heads.group,
            queries + (head * count[0] + piece.row) * heads.group * heads.size,
            results + (head * MAX_PARTIALS + piece.partial) * heads.group * (heads.value_size + TRAILER),
            scratch(f32, most * SPAN), scratch(f32, 2 * most),
        )  # fmt: skip
        for query in warps(tile.count):
            clear(tile.partial(query), heads.value_size)
        for chunk in loop(piece.chunk, piece.chunk + piece.chunks):
            low, high = chunk * CHUNK, (chunk + 1) * CHUNK
            first = maximum(low, oldest_place) // PAGE * PAGE
            stop = where(high > start.trunk_end, after, minimum(high, after))
            tile.score(first, stop, softcap)
            for index in loop(piece.rows):
                row = rows[piece.row + index]
                oldest = maximum(low, _oldest(row.position, window))
                for place in team_loop(maximum(first, row.trunk_end), minimum(stop, row.place + 1)):
                    guess = rows[piece.row + (place - start.place)]
                    with when((guess.end <= piece.row + index) | (guess.position < oldest) | (guess.position >= high)):
                        for member in loop(heads.group):
                            tile.scores[(index * heads.group + member) * SPAN + place - first] = -inf
                for member in warps(heads.group):
                    tile.weigh(
                        index * heads.group + member, oldest - first, minimum(stop, row.place + 1) - first, stop - first
                    )
            tile.mix(first, stop)


@dataclass(frozen=True)
class Tile(ABC):
    """Queries that share a KV head, against one chunk after another."""

    most: ClassVar[int]  # queries, unless one row has more
    heads: Heads
    layer: Ptr[u8]
    head: Value
    pages: Ptr[i32]
    oldest: Value  # the first place that any row sees
    after: Value  # the place after the last row's
    count: Value
    queries: Ptr[f32]
    partials: Ptr[f32]
    scores: Ptr[f32]  # [query, place], and then the weights
    factors: Ptr[f32]  # [query, (old, new)]

    @classmethod
    def rows(cls, heads: Heads) -> int:
        return max(cls.most // heads.group, 1)

    @abstractmethod
    def score(self, first: Value, stop: Value, softcap: float | None) -> None:
        """Fill `scores` for the places from `first`, which begins a page, to `stop`."""

    @abstractmethod
    def mix(self, first: Value, stop: Value) -> None:
        """Sum those places' values by their weights, in order, and fold the sums into the partial results."""

    def partial(self, query: Index) -> Ptr[f32]:
        return self.partials + query * (self.heads.value_size + TRAILER)

    def weigh(self, query: Value, low: Value, high: Value, places: Value) -> None:
        """Turn a query's scores from `low` to `high` into weights, and the others into zeros."""
        scores, lanes = self.scores + query * SPAN, target().lanes
        with when((low > 0) | (high < (places + lanes - 1) // lanes * lanes)):
            for place in team_loop(0, places, lanes):
                each = iota(lanes) + place.to(i32)
                scores.store(
                    place, where((each >= low.to(i32)) & (each < high.to(i32)), scores.load(place, lanes), -inf)
                )
        peaks, weights = Var(full(LOWEST, f32, lanes)), Var(full(0, i32, lanes))
        for place in team_loop(0, places, lanes):
            peaks.value = maximum(scores.load(place, lanes), peaks.value)
        largest = across(maximum, reduce(maximum, peaks.value))
        for place in team_loop(0, places, lanes):
            weight = decay(scores.load(place, lanes) - largest)
            scores.store(place, weight)
            weights.value += (weight + 1.0).view(i32) - full(1.0, f32).view(i32)  # in units of 2⁻²³
        weight = across(Value.__add__, total(weights.value)).to(f32) * 2.0**-23
        with alone():
            old, new = fold(self.partial(query) + self.heads.value_size, largest, weight)
            self.factors[2 * query], self.factors[2 * query + 1] = old, new
