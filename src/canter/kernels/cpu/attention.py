"""Attention's products in a CPU's registers."""

from collections.abc import Callable
from math import gcd

from canter.compiler.language import *
from canter.graph.batch import PAGE
from canter.kernels.attention import CHUNK, MAX_PARTIALS, SPAN, TRAILER, Partials, Tile, capped, clear, fold, share_of
from canter.kernels.cpu.tiles import FLOAT_ROWS, FloatTile, runs
from canter.kernels.epilogue import Epilogue, from_memory
from canter.kernels.pages import Heads


class RegisterTile(Tile):
    most = 48  # they share a pass over a chunk while it is in the first-level cache

    def _keys_after(self, place: Value, distance: int) -> Ptr[f16]:
        """The page to prefetch: that much further on, or past the end, the one that the next head will start with."""
        further = place + distance < self.after
        page = self.pages[
            where(further, place + distance, minimum(self.oldest + place % distance, self.after - 1)) // PAGE
        ]
        return self.heads.keys_at(self.layer, page, self.head + (~further).to(i64))

    def score(self, first: Value, stop: Value, softcap: float | None) -> None:
        heads = self.heads
        for place in loop(first, stop, PAGE):
            keys = heads.keys_at(self.layer, self.pages[place // PAGE], self.head)
            ahead = self._keys_after(place, PAGE) if heads.latent else keys + heads.size * PAGE  # else its values
            for query, size in runs(self.count, FLOAT_ROWS):
                tile, own = FloatTile(size, PAGE), self.queries + query * heads.size
                for column in tile.passes(PAGE):
                    for element in nonempty_loop(heads.size):
                        (ahead + column * heads.size).prefetch(element * tile.width)
                        tile.add(
                            lambda index: (own + element)[index * heads.size],
                            lambda lane, lanes: (keys + column + element * PAGE).load(lane, lanes).to(f32),
                        )
                    for (index, lane), score in tile.sums.items():
                        (self.scores + query * SPAN + (place - first + column)).store(index * SPAN + lane, score.value)
        if not softcap:
            return
        for query in loop(self.count):
            scores = self.scores + query * SPAN
            for place in loop(0, stop - first, 16):
                scores.store(place, capped(scores.load(place, 16), softcap))

    def _values(self, first: Value, stop: Value) -> Callable[[Value], Ptr[f16]]:
        """A function from a page's first place to its values. Latent ones are the keys, turned the other way round."""
        heads, size = self.heads, self.heads.value_size
        if not heads.latent:
            return lambda start: heads.values_at(self.layer, self.pages[start // PAGE], self.head)
        values = scratch(f16, SPAN * size)
        for place in loop(first, stop, 8):
            keys = heads.keys_at(self.layer, self.pages[place // PAGE], self.head) + (heads.size - size) * PAGE
            for element in loop(0, size, 8):
                square = [(keys + element * PAGE + place % PAGE).cast(u16).load(row * PAGE, 8) for row in range(8)]
                for row, turned in enumerate(transpose(square)):
                    (values + (place - first) * size + element).cast(u16).store(row * size, turned)
        return lambda start: values + (start - first) * size

    def mix(self, first: Value, stop: Value) -> None:
        heads = self.heads
        values_of = self._values(first, stop)
        for query, size in runs(self.count, FLOAT_ROWS):
            tile = FloatTile(size, gcd(heads.value_size, 32))
            for element in tile.passes(heads.value_size):
                for start in nonempty_loop(stop - first, PAGE):
                    values = values_of(first + start) + element
                    weights = self.scores + query * SPAN + start
                    ahead = self._keys_after(first + start, CHUNK) + element * PAGE
                    for place in nonempty_loop(minimum(PAGE, stop - first - start)):
                        ahead.prefetch(place * tile.width)
                        tile.add(
                            lambda index: (weights + place)[index * SPAN],
                            lambda lane, lanes: (values + place * heads.value_size).load(lane, lanes).to(f32),
                        )
                factors = [[self.factors[2 * (query + index) + part] for part in (0, 1)] for index in range(size)]
                for (index, lane), mixed in tile.sums.items():
                    sums, (old, new) = self.partial(query + index) + element, factors[index]
                    sums.store(lane, fma(sums.load(lane, tile.lanes), old, mixed.value * new))


@kernel
def finish_attention(
    count: Ptr[i64], partials: Table[Partials], results: Ptr[f32], sinks: Ptr[f32], buffers: Rest,
    *, heads: Heads, has_sinks: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Fold each row's partial results. Folding one into nothing changes no bit, so the split does not show."""
    size, lanes, span = heads.value_size, gcd(heads.value_size, 16), epilogue.span(heads.value_size * heads.group)
    spans = epilogue.width // span
    for item in parallel(count[0] * spans):
        row, column = item % count[0], item // count[0] * span
        own = partials[row]
        values = scratch(f32, span + TRAILER)
        for offset in loop(0, span, size):
            sums, query = values + offset, (column + offset) // size
            clear(sums, size)
            for part in loop(own.number):
                index = query // heads.group * MAX_PARTIALS + own.first + part * own.step
                partial = results + (index * heads.group + query % heads.group) * (size + TRAILER)
                old, new = fold(sums + size, partial[size], partial[size + 1])
                for element in loop(0, size, lanes):
                    sums.store(element, fma(sums.load(element, lanes), old, partial.load(element, lanes) * new))
            share = share_of(sums[size], sums[size + 1], sinks[query] if has_sinks else None)
            for element in loop(0, size, lanes):
                sums.store(element, sums.load(element, lanes) * share)
        epilogue.emit(buffers, row, column, span, from_memory(values))
