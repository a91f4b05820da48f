"""Attention's products on a GPU. A thread is a place for the scores, and then an element of the values."""

from collections.abc import Iterator
from math import gcd

from canter.compiler.cuda import fetch
from canter.compiler.language import *
from canter.graph.batch import PAGE
from canter.kernels.attention import MAX_PARTIALS, SPAN, TRAILER, Partials, Tile, capped, folded, share_of
from canter.kernels.epilogue import Epilogue
from canter.kernels.math import LOWEST
from canter.kernels.pages import Heads

UNROLLED = 16  # loads that a thread has under way at once


class ThreadTile(Tile):
    most = 8

    def _runs(self) -> Iterator[tuple[Value, list[Var]]]:
        """The first query of each run that shares its loads, and a sum for each of its queries."""
        size = max(each for each in range(1, self.most + 1) if self.heads.group % each == 0)
        for query in nonempty_loop(self.count, size):
            yield query, [Var(0.0) for _ in range(size)]

    def score(self, first: Value, stop: Value, softcap: float | None) -> None:
        size = self.heads.size
        unrolled, lanes = gcd(size, UNROLLED), gcd(size, 4)
        for place in team_loop(first, stop):
            keys = self.heads.keys_at(self.layer, self.pages[place // PAGE], self.head) + place % PAGE
            for query, sums in self._runs():
                for start in nonempty_loop(size, unrolled):
                    key = [fetch(keys + start * PAGE + each * PAGE, 1).to(f32) for each in range(unrolled)]
                    for index, score in enumerate(sums):
                        own, total = self.queries + (query + index) * size + start, score.value
                        for element in range(0, unrolled, lanes):
                            x = fetch(own + element, lanes)
                            for lane in range(lanes):
                                total = fma(x[lane], key[element + lane], total)
                        score.value = total
                for index, score in enumerate(sums):
                    self.scores[(query + index) * SPAN + place - first] = capped(score.value, softcap)

    def mix(self, first: Value, stop: Value) -> None:
        heads = self.heads
        for element in team_loop(heads.value_size):
            for query, sums in self._runs():
                for start in loop(first, stop, UNROLLED):
                    page = self.pages[start // PAGE]
                    if heads.latent:
                        apart, values = 1, heads.keys_at(self.layer, page, self.head)
                        values += (heads.size - heads.latent + element) * PAGE
                    else:
                        apart, values = heads.size, heads.values_at(self.layer, page, self.head) + element
                    values += start % PAGE * apart
                    weights, totals = self.scores + query * SPAN + (start - first), [each.value for each in sums]
                    for place in range(UNROLLED):
                        value, present = fetch(values + place * apart, 1).to(f32), start + place < stop
                        for index, total in enumerate(totals):
                            totals[index] = where(present, fma(weights[index * SPAN + place], value, total), total)
                    for each, total in zip(sums, totals, strict=True):
                        each.value = total
                for index, mixed in enumerate(sums):
                    partial, factors = self.partial(query + index), self.factors + 2 * (query + index)
                    partial[element] = fma(partial[element], factors[0], mixed.value * factors[1])


@kernel
def finish_attention(
    count: Ptr[i64], partials: Table[Partials], results: Ptr[f32], sinks: Ptr[f32], buffers: Rest,
    *, heads: Heads, has_sinks: bool, epilogue: Epilogue,
) -> None:  # fmt: skip
    """Each thread folds one element of a row's partial results, with the arithmetic that `mix` folds by."""
    size, span = heads.value_size, epilogue.span(heads.value_size)
    spans = epilogue.width // span
    for item in parallel(count[0] * spans, threads_for(span)):
        row, start = item // spans, item % spans * span
        own = partials[row]

        def produce(_: int, column: Value, lanes: int) -> Value:
            query, element = (start + column) // size, (start + column) % size
            largest, weight, total = Var(LOWEST), Var(0.0), Var(0.0)
            for part in loop(own.number):
                index = query // heads.group * MAX_PARTIALS + own.first + part * own.step
                partial = results + (index * heads.group + query % heads.group) * (size + TRAILER)
                old, new = (largest.value, weight.value), (partial[size], partial[size + 1])
                largest.value, weight.value, factors = folded(old, new)
                total.value = fma(total.value, factors[0], partial[element] * factors[1])
            return total.value * share_of(largest.value, weight.value, sinks[query] if has_sinks else None)

        epilogue.emit(buffers, row, start, span, produce)
