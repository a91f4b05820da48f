"""Keys and values in pages: their layout, and the kernels that write them."""

import math
from dataclasses import dataclass

from canter.compiler.language import *
from canter.graph.batch import PAGE, Move, Row
from canter.kernels.math import cosine_and_sine

LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class Heads:
    """A layer's part of a page holds, for each KV head, keys as [element, place] and then values as [place, element].

    Both are the way round that lets a lane be an output: a place's score, or an element of the result. Latent attention
    keeps only the keys, whose last elements are the values.
    """

    queries: int
    keys: int
    size: int
    latent: int | None
    page_bytes: int
    table: int  # which of a sequence's page tables the layer uses
    whole_keys: bool = False  # keys are [place, element] too, so that a few can be read without the rest of their page

    @property
    def group(self) -> int:
        return self.queries // self.keys

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    def keys_at(self, layer: Ptr[u8], page: Value, head: Index) -> Ptr[f16]:
        return (layer + page.to(i64) * self.page_bytes).cast(f16) + head * (
            (1 if self.latent else 2) * PAGE * self.size
        )

    def key_index(self, place: Value, element: Index) -> Value:
        return place * self.size + element if self.whole_keys else element * PAGE + place

    def values_at(self, layer: Ptr[u8], page: Value, head: Index) -> Ptr[f16]:
        return self.keys_at(layer, page, head) + PAGE * self.size

    def pages_of(self, tables: Ptr[i32], row: Traced) -> Ptr[i32]:
        """The row's sequence's page for each 32 places."""
        return tables + tables[row.tables + self.table]


@kernel
def rope_angles(
    count: Ptr[i64], rows: Table[Row], frequencies: Ptr[f32], angles: Ptr[f32],
    *, half: int, magnitude: float, lag: int = 0,
) -> None:  # fmt: skip
    """Each row's cosines and then its sines, once a step for all the layers. The long frequencies follow the short.

    They are those of the position that is `lag` before the row's.
    """
    lanes = vector_lanes(math.gcd(half, 8))
    for row in parallel(count[0], threads_for(half)):
        for index in team_loop(0, half, lanes):
            turns = frequencies.load(rows[row].long * half + index, lanes).to(f64) * (
                (rows[row].position - lag).to(f64) / math.tau
            )
            for part, value in enumerate(cosine_and_sine(turns)):
                angles.store((2 * row + part) * half + index, value * magnitude)


@kernel
def store_keys(
    count: Ptr[i64], rows: Table[Row], tables: Ptr[i32], layer: Ptr[u8], angles: Ptr[f32], turned_queries: Ptr[f32],
    queries: Rows[f32], keys: Rows[f32], values: Rows[f32],
    *, heads: Heads, half: int, scale: float,
) -> None:  # fmt: skip
    """Rotate queries and keys, and put keys and values in their pages.

    Queries leave as [KV head, row, group, element].
    """
    size, lanes = heads.size, vector_lanes(math.gcd(heads.size, half, 16))
    for item in parallel(heads.keys * count[0], threads_for(size)):
        head, row = item // count[0], item % count[0]
        page, place = heads.pages_of(tables, rows[row])[rows[row].place // PAGE], rows[row].place % PAGE
        key, value = scratch(f32, size), values[row] + head * size
        turn(keys[row] + head * size, key, angles + 2 * row * half, size, half, 1.0)
        for index in team_loop(0, size, lanes):
            halves = finite_halves(key.load(index, lanes))
            for lane in range(lanes):
                heads.keys_at(layer, page, head)[heads.key_index(place, index + lane)] = halves[lane]
            if not heads.latent:
                heads.values_at(layer, page, head).store(place * size + index, finite_halves(value.load(index, lanes)))
        _turn_group(item, count[0], queries, turned_queries, angles, heads, half, scale)


@kernel
def turn_queries(
    count: Ptr[i64], angles: Ptr[f32], turned_queries: Ptr[f32], queries: Rows[f32],
    *, heads: Heads, half: int, scale: float,
) -> None:  # fmt: skip
    """What is left of `store_keys` for a layer that reads another's keys."""
    for item in parallel(heads.keys * count[0], threads_for(heads.size)):
        _turn_group(item, count[0], queries, turned_queries, angles, heads, half, scale)


def _turn_group(
    item: Value, rows: Value, queries: Rows[f32], result: Ptr[f32], angles: Ptr[f32], heads: Heads, half: int,
    scale: float,
) -> None:  # fmt: skip
    """An item is one row's queries for one KV head."""
    head, row, size = item // rows, item % rows, heads.size
    for member in warps(heads.group):
        query = queries[row] + (head * heads.group + member) * size
        turn(query, result + (item * heads.group + member) * size, angles + 2 * row * half, size, half, scale)


def turn(source: Ptr[f32], result: Ptr[f32], angles: Ptr[f32], size: int, half: int, factor: float) -> None:
    lanes = vector_lanes(math.gcd(size, half, 16))
    for index in team_loop(0, half, lanes):
        cosine, sine = angles.load(index, lanes), angles.load(half + index, lanes)
        x, y = source.load(index, lanes), source.load(half + index, lanes)
        result.store(index, fma(x, cosine, -(y * sine)) * factor)
        result.store(half + index, fma(y, cosine, x * sine) * factor)
    for index in team_loop(2 * half, size, lanes):
        result.store(index, source.load(index, lanes) * factor)


def finite_halves(x: Value) -> Value:
    """A hidden value has a weight of zero, and zero times infinity would not be."""
    return minimum(LARGEST_HALF, maximum(-LARGEST_HALF, x)).to(f16)


@kernel
def move_keys(
    count: Ptr[i64], moves: Table[Move], pool: Ptr[u8], offsets: Ptr[i64], layers: Value, *, heads: Heads
) -> None:
    """The moves are made in order, since one may empty the place that the next fills."""
    for item in parallel(where(count[0] > 0, layers * heads.keys, 0), threads_for(heads.size)):
        layer, head = pool + offsets[item // heads.keys], item % heads.keys
        for index in loop(count[0]):
            move = moves[index]
            old_keys, new_keys = (heads.keys_at(layer, page, head) for page in (move.source_page, move.target_page))
            old_values, new_values = (
                heads.values_at(layer, page, head) for page in (move.source_page, move.target_page)
            )
            for element in team_loop(heads.size):
                new_keys[heads.key_index(move.target, element)] = old_keys[heads.key_index(move.source, element)]
                if not heads.latent:
                    new_values[move.target * heads.size + element] = old_values[move.source * heads.size + element]
