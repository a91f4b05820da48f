"""Register tiles that matrix products and attention share."""

from collections.abc import Callable, Iterator
from functools import cache

from canter.compiler.language import *


def runs(count: Value, most: int, least: int = 1) -> Iterator[tuple[Value, int]]:
    """Cover `count` rows, which are at least `least`, with (first, size) runs of at most `most`.

    The last two share what is left evenly.
    """
    first = Var(0)
    with repeat_while(lambda: first.value < count):
        left = count - first.value
        size = where((left > most) & (left < 2 * most), (left + 1) // 2, minimum(left, most))
        for known in cases(size, range(min(least, (most + 1) // 2), most + 1)):
            yield first.value, known
        first.value += size


FLOAT_ROWS = 6  # the most in a tile


class FloatTile:
    """sums[row][lane] += scalar[row] × vector[lane], one term after another, so the tile's shape never shows."""

    def __init__(self, rows: int, width: int) -> None:
        """As many of `width` columns as leave a register spare, without which LLVM spills."""
        self.lanes = min(width, target().lanes)
        while rows * (vectors := width // self.lanes) + min(rows, vectors) + 2 > target().registers:
            width //= 2
        self._rows, self.width = rows, width
        self._columns = range(0, width, self.lanes)
        self.sums = {(row, column): Var(full(0.0, f32, self.lanes)) for row in range(rows) for column in self._columns}

    def passes(self, width: int) -> Iterator[Value]:
        """The first column of each pass that the tile needs to cover `width`, with its sums cleared."""
        for column in nonempty_loop(width, self.width):
            for each in self.sums.values():
                each.value = pin(full(0.0, f32, self.lanes))
            yield column

    def add(self, scalar: Callable[[int], Value], vector: Callable[[int, int], Value]) -> None:
        """`vector(column, lanes)` is a register of float32. The shorter side is held as the longer streams by."""
        scalars = cache(lambda row: pin(scalar(row).spread(self.lanes)))
        vectors = cache(lambda column: pin(vector(column, self.lanes)))
        by_column = self._rows < len(self._columns)
        for row, column in sorted(self.sums, key=lambda key: key[::-1] if by_column else key):
            self.sums[row, column].value = fma(scalars(row), vectors(column), self.sums[row, column].value)
