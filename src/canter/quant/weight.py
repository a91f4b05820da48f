"""A stored tensor, read only when it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from canter.errors import ModelError
from canter.quant.decode import decode
from canter.quant.extents import Extent, StoredRows
from canter.quant.format import Format
from canter.quant.formats import F32


@dataclass(frozen=True, eq=False)
class Weight:
    """`shape` is outermost first, so a linear map is (outputs, inputs). Blocks run along the last axis.

    `read` gives the bytes as [rows, row bytes], where rows are all the axes but the last. The array may map a file,
    so a caller drops it as soon as it can. While it is a `StoredRows`, the weight can be used from disk.
    """

    name: str
    format: Format
    shape: tuple[int, ...]
    read: Callable[[], NDArray[np.uint8]] = field(repr=False)

    @staticmethod
    def of(name: str, values: ArrayLike) -> "Weight":
        """Float32 values that are already in memory."""
        array = np.ascontiguousarray(values, np.float32)
        return Weight(name, F32, array.shape, lambda: array.reshape(-1, array.shape[-1]).view(np.uint8))

    @staticmethod
    def joined(name: str, parts: Sequence["Weight"]) -> "Weight":
        """A matrix of the parts' rows, one part below another."""
        first = parts[0]
        for part in parts:
            if (part.format, part.columns) != (first.format, first.columns):
                raise ModelError(f"the tensors {first.name} and {part.name} have different formats or widths")
        rows, row_bytes = sum(part.rows for part in parts), first.format.row_bytes(first.columns)

        def read() -> NDArray[np.uint8]:
            data, start = np.empty((rows, row_bytes), np.uint8), 0
            for part in parts:  # one at a time, since each mapping holds a file open
                data[start : start + part.rows] = part.read()
                start += part.rows
            return data

        stored = StoredRows(tuple(extent for part in parts for extent in part.extents), row_bytes)
        on_disk = all(part.extents for part in parts)
        return Weight(name, first.format, (rows, first.columns), stored if on_disk else read)

    def take(self, run: range, blocks: int = 1) -> "Weight":
        """The rows are so many equal `blocks`, and this is the same run of each."""
        shape = (len(run), self.columns) if blocks == 1 else (blocks, len(run), self.columns)
        if isinstance(self.read, StoredRows):
            runs = (range(first + run.start, first + run.stop) for first in range(0, self.rows, self.rows // blocks))
            return replace(self, shape=shape, read=self.read.take(runs))

        def read() -> NDArray[np.uint8]:
            data = self.read()
            return data.reshape(blocks, -1, data.shape[1])[:, run.start : run.stop].reshape(-1, data.shape[1])

        return replace(self, shape=shape, read=read)

    @property
    def extents(self) -> tuple[Extent, ...]:
        """Where files hold its rows, in order. A weight that is computed has none."""
        return self.read.extents if isinstance(self.read, StoredRows) else ()

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def values(self) -> NDArray[np.float32]:
        """The whole tensor as floats: for vectors, and for tests."""
        return decode(self.format, self.read()).reshape(self.shape)
