"""The files that a loaded model goes on reading."""

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from canter.compiler.cache import cache_folder
from canter.errors import ModelError, ResourceError
from canter.quant.extents import Extent, open_file

SPARE_BYTES = 1 << 30  # of a disk, which a copy must leave free

logger = logging.getLogger(__name__)


class OpenFiles:
    """An open file outlives its name, so deleting it or renaming another over it does no harm. Writing into it does."""

    def __init__(self) -> None:
        self._files: dict[Path, tuple[FileIO, tuple[int, int]]] = {}
        self._closing = ExitStack()
        self.close = weakref.finalize(self, self._closing.close)

    def __len__(self) -> int:
        return len(self._files)

    def hold(self, extent: Extent) -> FileIO:
        if extent.path not in self._files:
            file = self._closing.enter_context(open_file(extent.path, extent.end))
            self._files[extent.path] = file, _version(file)
        return self._files[extent.path][0]

    def begin_copy(self, size: int) -> None:
        """Make the file that `copy` fills. It has no name, so no other process finds it and none is left behind."""
        with _writing() as folder:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if size + SPARE_BYTES > (free := shutil.disk_usage(folder).free):
                raise OSError(f"it needs {(size + SPARE_BYTES) / 1e9:.1f} GB free, and there is {free / 1e9:.1f} GB")
            logger.warning("Writing %.1f GB of converted experts to %s, until the model closes.", size / 1e9, folder)
            self._copy: FileIO = self._closing.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115

    def copy(self, data: NDArray[np.uint8]) -> tuple[FileIO, int]:
        """The file and the offset that these bytes now have."""
        offset, rest = self._copy.tell(), data.reshape(-1).data
        with _writing():
            while rest:
                rest = rest[self._copy.write(rest) :]
            os.fsync(self._copy.fileno())  # pages that are not yet written would count against a cap on memory
        return self._copy, offset

    def check(self) -> None:
        for path, (file, version) in self._files.items():
            if _version(file) != version:  # only a checksum of it all, taken at load, could tell a touch from a write
                raise ModelError(f"{path} was written to or touched while the model was using it: load the model again")


@contextmanager
def _writing() -> Iterator[Path]:
    folder = cache_folder().parent
    try:
        yield folder
    except OSError as error:
        raise ResourceError(
            f"the experts do not fit in memory, and a converted copy of them cannot be written to {folder}: {error};"
            " set CANTER_CACHE to another folder, or use a GGUF file, which needs no copy"
        ) from None


def _version(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
