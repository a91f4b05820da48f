"""The files that a loaded model goes on reading."""

import os
import weakref
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

from canter.errors import ModelError
from canter.quant.extents import Extent, open_file


class OpenFiles:
    """An open file outlives its name, so deleting it or renaming another over it does no harm. Writing into it does."""

    def __init__(self) -> None:
        self._files: dict[Path, tuple[FileIO, tuple[int, int]]] = {}
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close)

    def hold(self, extent: Extent) -> None:
        if extent.path not in self._files:
            file = self._closing.enter_context(open_file(extent.path, extent.end))
            self._files[extent.path] = file, _version(file)

    def check(self) -> None:
        for path, (file, version) in self._files.items():
            if _version(file) != version:
                raise ModelError(f"{path} was written to while the model was using it: load the model again")


def _version(file: FileIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns
