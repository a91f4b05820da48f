"""Attention over chosen blocks of keys, and the choosing of them.

Each row lists the keys that it sees, by rising position, and its arithmetic follows that list alone. So it does not
matter where the keys are kept, or what else the step holds.

The indexer keeps one vector for each token: the token's own key, or if it ends a block, the block's. A guess that ends
a block makes that from its own ancestors, and the vector moves with it like any other key.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd

from canter.compiler.language import *
from canter.graph.batch import PAGE, Row
from canter.kernels.attention import CHUNK, MAX_PARTIALS, SPAN, TRAILER, Partials, Tile, clear
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.pages import Heads, finite_halves, turn

SUM_LANES = 16  # the width of a dot product's sum is part of its definition, so no CPU may choose it
SCORE_PARTS = 16  # that a row's blocks are dealt in, when a step has few rows
AHEAD = 8  # keys between a prefetch and its use


@dataclass(frozen=True)
class _History:
    """What a row sees of one head's keys."""

    heads: Heads
    layer: Ptr[u8]
    tables: Ptr[i32]
    rows: Table[Row]
    row: Value
    head: Index = 0

    def key(self, position: Value) -> Ptr[f16]:
        rows, place = self.rows, Var(position)
        with when(position >= rows[self.row].trunk_end):
            ancestor = Var(self.row)  # guesses are in depth-first order, so it is the last one at that depth
            with repeat_while(lambda: rows[ancestor.value].position > position):
                ancestor.value -= 1
            place.value = rows[ancestor.value].place
        page = self.heads.pages_of(self.tables, rows[self.row])[place.value // PAGE]
        return self.heads.keys_at(self.layer, page, self.head) + self.heads.key_index(place.value % PAGE, 0)


def _keys_together() -> int:
    return vector_lanes(4)


def _dot_products(queries: Ptr[f32], count: int, keys: Sequence[Ptr[f16]], size: int) -> Iterator[tuple[Value, Value]]:
    """Each query's number, and its products with the keys, a lane for each."""
    width = vector_lanes(gcd(size, SUM_LANES))
    lanes, run = min(width, target().lanes), gcd(count, 4 if target().registers >= 32 else 2)
    for first in nonempty_loop(count, run):
        parts = []
        for lane in range(0, width, lanes):  # a register's worth of each sum at a time
            sums = [[Var(full(0.0, f32, lanes)) for _ in keys] for _ in range(run)]
            for element in nonempty_loop(size, width):
                loaded = [(key + element).load(lane, lanes).to(f32) for key in keys]
                for index, own in enumerate(sums):
                    query = (queries + (first * size + element)).load(index * size + lane, lanes)
                    for each, key in zip(own, loaded, strict=True):
                        each.value = fma(query, key, each.value)
            parts.append(_totals([each.value for own in sums for each in own]))
        while len(parts) > 1:
            parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
        for index in range(run):
            yield first + index, parts[0][index * len(keys) : (index + 1) * len(keys)]


def _totals(vectors: Sequence[Value]) -> Value:
    """A lane for each vector, with the sum of its lanes: of neighbours first, then of neighbouring pairs, and so on."""
    joined = concatenate(vectors)
    while joined.lanes > len(vectors):
        joined = joined[::2] + joined[1::2]
    return joined


@kernel
def store_index_keys(
    count: Ptr[i64], rows: Table[Row], tables: Ptr[i32], layer: Ptr[u8], angles: Ptr[f32], norm: Ptr[f32],
    keys: Rows[f32], *, heads: Heads, half: int, block: int, eps: float,
) -> None:  # fmt: skip
    """The rows go in order, since one may need those before it. `angles` are for `block` − 1 positions earlier."""
    size, lanes = heads.size, vector_lanes(gcd(heads.size, SUM_LANES))
    for _ in parallel(1, threads_for(size)):
        key, normed = scratch(f32, size), scratch(f32, size)
        for row in loop(count[0]):
            position, history = rows[row].position, _History(heads, layer, tables, rows, row)
            for element in team_loop(0, size, lanes):
                key.store(element, keys[row].load(element, lanes))
            with when(position % block == block - 1):
                for earlier in loop(position - (block - 1), position):
                    other = history.key(earlier)
                    for element in team_loop(0, size, lanes):
                        key.store(element, key.load(element, lanes) + other.load(element, lanes).to(f32))
                squares = Var(full(0.0, f32, lanes))
                for element in team_loop(0, size, lanes):
                    squares.value = fma(key.load(element, lanes), key.load(element, lanes), squares.value)
                # The norm of a sum is that of the mean, but for its epsilon.
                inverse = 1.0 / sqrt(across(Value.__add__, total(squares.value)) / size + eps * block**2)
                for element in team_loop(0, size, lanes):
                    normed.store(element, key.load(element, lanes) * inverse * norm.load(element, lanes))
                turn(normed, key, angles + 2 * row * half, size, half, 1.0)
            kept = history.key(position)
            for element in team_loop(0, size, lanes):
                kept.store(element, finite_halves(key.load(element, lanes)))


@kernel
def score_blocks(
    count: Ptr[i64], rows: Table[Row], tables: Ptr[i32], layer: Ptr[u8], enough: Value, queries: Ptr[f32],
    scores: Rows[f32], *, heads: Heads, block: int, chosen: int,
) -> None:  # fmt: skip
    """Only for the rows that have more blocks than they may choose. No score is negative or NaN."""
    parts, together = where(count[0] < enough, SCORE_PARTS, 1), _keys_together()
    for item in parallel(count[0] * parts, CHUNK):
        row, part = item // parts, item % parts
        blocks, history = (rows[row].position + 1) // block, _History(heads, layer, tables, rows, row)
        share = where(blocks > chosen, (blocks + parts * together - 1) // (parts * together) * together, 0)
        for first in team_loop(part * share, minimum((part + 1) * share, blocks), together):
            ends = [minimum(first + index, blocks - 1) * block + (block - 1) for index in range(together)]
            keys = [history.key(end) for end in ends]
            score = Var(full(0.0, f32, together))
            own = queries + row * (heads.queries * heads.size)
            for _, products in _dot_products(own, heads.queries, keys, heads.size):
                score.value += where(products > 0.0, products, 0.0)
            scores[row].store(first, score.value)


@kernel
def choose_blocks(
    count: Ptr[i64], rows: Table[Row], scores: Rows[i32], buffers: Rest, *, block: int, epilogue: Epilogue
) -> None:
    """Scores compare as their bits do, so the lowest one that is chosen is found a bit at a time."""
    most, lanes = epilogue.width, vector_lanes(target().lanes)
    for row in parallel(count[0], CHUNK):
        blocks, chosen = (rows[row].position + 1) // block, scratch(f32, most + 1)

        def reaching(bar: Value) -> Value:
            found = Var(full(0, i32, lanes))
            for first in team_loop(0, blocks, lanes):
                present = iota(lanes) + first.to(i32) < blocks.to(i32)
                found.value += (present & (scores[row].load(first, lanes) >= bar)).to(i32)
            return across(Value.__add__, total(found.value))

        for index in team_loop(most):
            chosen[index] = index.to(f32)
        with when(blocks > most):
            bar = Var(full(0, i32))
            for bit in loop(31):
                higher = bar.value | (1 << (30 - bit)).to(i32)
                bar.value = where(reaching(higher) >= most, higher, bar.value)
            ties, taken = Var(most - reaching(bar.value + 1)), Var(0)
            with alone():
                for index in loop(blocks):
                    score = scores[row][index]
                    tie = (score == bar.value) & (ties.value > 0)
                    chosen[taken.value] = index.to(f32)
                    taken.value += ((score > bar.value) | tie).to(i64)
                    ties.value -= tie.to(i32)
        epilogue.emit(buffers, row, 0, most, from_memory(chosen))


@dataclass(frozen=True)
class _ListedTile(Tile):
    """One row's queries for a KV head. Its places are the entries of a list."""

    keys: Ptr[i64]  # the address of each, with more to prefetch after the last

    def _key(self, entry: Value) -> Ptr[f16]:
        return pointer(self.keys[entry], f16)

    def _value(self, entry: Value) -> Ptr[f16]:
        return self._key(entry) + PAGE * self.heads.size

    def score(self, first: Value, stop: Value, softcap: float | None) -> None:
        size, together = self.heads.size, _keys_together()
        for entry in team_loop(first, stop, together):
            for index in range(together) if together > 1 else ():
                for element in range(0, size, 32):
                    self._key(entry + index + AHEAD).prefetch(element)
                    self._value(entry + index).prefetch(element)
            keys = [self._key(entry + index) for index in range(together)]
            for query, products in _dot_products(self.queries, self.heads.group, keys, size):
                self.scores.store(query * SPAN + entry, products)

    def mix(self, first: Value, stop: Value) -> None:
        size, group = self.heads.size, self.heads.group
        lanes = vector_lanes(gcd(size, 2 * target().lanes))
        run = max(each for each in range(1, min(target().registers // 4, 8) + 1) if group % each == 0)
        for element in team_loop(0, size, lanes):
            for query in nonempty_loop(group, run):
                sums = [Var(full(0.0, f32, lanes)) for _ in range(run)]
                for entry in loop(first, stop):
                    value = self._value(entry).load(element, lanes).to(f32)
                    for index, each in enumerate(sums):
                        each.value = fma((self.scores + (query * SPAN + entry))[index * SPAN], value, each.value)
                for index, each in enumerate(sums):
                    partial, factors = self.partial(query + index), self.factors + 2 * (query + index)
                    partial.store(element, fma(partial.load(element, lanes), factors[0], each.value * factors[1]))


@kernel
def attend_blocks(
    count: Ptr[i64], rows: Table[Row], tables: Ptr[i32], layer: Ptr[u8], enough: Value, queries: Ptr[f32],
    blocks: Rows[f32], partials: Table[Partials], results: Ptr[f32], *, heads: Heads, block: int, chosen: int,
) -> None:  # fmt: skip
    """It leaves partial results as `attend` does. With fewer than `enough` rows, each chunk of a list is an item."""
    most_chunks = -(-((chosen + 1) * block - 1) // CHUNK)
    split = (count[0] < enough) & (count[0] * most_chunks <= MAX_PARTIALS)
    parts, zero = where(split, most_chunks, 1), full(0, i64)
    for item in parallel(heads.keys * count[0] * parts, CHUNK):
        head, row, part = item // parts // count[0], item // parts % count[0], item % parts
        seen, history = rows[row].position + 1, _History(heads, layer, tables, rows, row, head)
        in_blocks = minimum(seen // block, chosen) * block
        length = in_blocks + seen % block
        chunks = (length + CHUNK - 1) // CHUNK
        tile = _ListedTile(
            heads, layer, head, tables, zero, length, zero + heads.group,
            queries + (head * count[0] + row) * heads.group * heads.size,
            results + (head * MAX_PARTIALS + row * parts + part) * heads.group * (heads.size + TRAILER),
            scratch(f32, heads.group * SPAN), scratch(f32, 2 * heads.group), scratch(i64, CHUNK + 2 * AHEAD),
        )  # fmt: skip
        with when((head == 0) & (part == 0)), alone():
            partials[row] = row * parts, where(split, chunks, 1), 1
        with when(part < chunks):
            for query in warps(heads.group):
                clear(tile.partial(query), heads.size)
            for start in loop(part * CHUNK, where(split, (part + 1) * CHUNK, length), CHUNK):
                entries = minimum(length - start, CHUNK)
                for index in team_loop(entries + 2 * AHEAD):
                    entry = minimum(start + index, length - 1)
                    in_block = blocks[row][minimum(entry // block, chosen - 1)].to(i64) * block + entry % block
                    position = where(entry < in_blocks, in_block, seen - (length - entry))
                    tile.keys[index] = history.key(position).address
                tile.score(zero, entries, None)
                for query in warps(heads.group):
                    tile.weigh(query, zero, entries, entries)
                tile.mix(zero, entries)
