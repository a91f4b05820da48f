"""Where a tensor's bytes lie on disk."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from canter.errors import ModelError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def open_file(path: Path, least_bytes: int) -> FileIO:
    with reading(path):
        if not path.is_file():  # opening a pipe would block
            raise ModelError(f"{path} is not a file" if path.exists() else f"{path} is missing")
        if path.stat().st_size < least_bytes:
            raise ModelError(f"{path} is empty or cut off; download it again")
        return FileIO(path)


@dataclass(frozen=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def map(self, *, scattered: bool = False) -> NDArray[np.uint8]:
        """It is unmapped with the array. If its reads will be `scattered`, each fetches only its own page."""
        margin = self.offset % mmap.ALLOCATIONGRANULARITY
        with open_file(self.path, self.end) as file, reading(self.path):
            data = mmap.mmap(file.fileno(), margin + self.size, access=mmap.ACCESS_READ, offset=self.offset - margin)
            if scattered and hasattr(mmap, "MADV_RANDOM"):
                data.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(data, np.uint8, offset=margin)


@dataclass(frozen=True)
class StoredRows:
    """Rows that files hold just as they are wanted. Calling it reads them all."""

    extents: tuple[Extent, ...]  # each of whole rows
    row_bytes: int

    def __call__(self) -> NDArray[np.uint8]:
        if len(self.extents) == 1:
            return self.extents[0].map().reshape(-1, self.row_bytes)
        data, start = np.empty(sum(extent.size for extent in self.extents), np.uint8), 0
        for extent in self.extents:  # one at a time, since each mapping holds a file open
            data[start : start + extent.size] = extent.map()
            start += extent.size
        return data.reshape(-1, self.row_bytes)

    def take(self, runs: Iterable[range]) -> "StoredRows":
        """Only some runs of the rows, which rise."""
        taken, rest = [], iter(self.extents)
        extent, first = next(rest), 0  # with the number of bytes before it
        for run in runs:
            start, stop = run.start * self.row_bytes, run.stop * self.row_bytes
            while start < stop:
                while start >= first + extent.size:
                    extent, first = next(rest), first + extent.size
                size = min(stop, first + extent.size) - start
                taken.append(Extent(extent.path, extent.offset + start - first, size))
                start += size
        return StoredRows(tuple(taken), self.row_bytes)
