"""Reading many pieces of files at once, straight into memory."""

import ctypes
import mmap
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from queue import SimpleQueue
from typing import NamedTuple

ALIGNMENT = mmap.PAGESIZE  # of the place in the file, the address and the length of a read that bypasses the cache
THREADS = 4  # reads of a few hundred kilobytes, of which so many keep a solid-state disk busy


class DiskRead(NamedTuple):
    file: FileIO
    offset: int
    into: memoryview
    needed: int  # bytes; the file may end before the rest


def advice_function() -> int:
    """The address of `madvise`, or 0 on Windows."""
    return 0 if sys.platform == "win32" else ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value or 0


def bypass_cache(file: FileIO) -> None:
    """The system's cache would cost a copy, and push other memory out for bytes that the reader keeps anyway."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):  # some file systems read only through the cache
            if sys.platform == "darwin":
                fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
            else:
                fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_DIRECT)


class Reads:
    """Some that have been started."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.outcomes: SimpleQueue[Exception | None] = SimpleQueue()

    def wait(self) -> Exception | None:
        """Until all have ended. The result is why one failed, if any did."""
        errors = [self.outcomes.get() for _ in range(self._count)]
        self._count = 0
        return next(filter(None, errors), None)


class DiskReader:
    """Its threads are its own, since an executor's take no more work once the main thread has ended."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[DiskRead, Reads] | None] = SimpleQueue()
        self._seeking = threading.Lock()
        self._threads = [threading.Thread(target=self._serve, name="canter-disk", daemon=True) for _ in range(THREADS)]
        for thread in self._threads:
            thread.start()

    def start(self, reads: Sequence[DiskRead]) -> Reads:
        started = Reads(len(reads))
        for read in reads:
            self._queue.put((read, started))
        return started

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        for read, started in iter(self._queue.get, None):
            try:
                self._read(read)
                started.outcomes.put(None)
            except Exception as error:
                started.outcomes.put(error)

    def _read(self, read: DiskRead) -> None:
        done = 0
        while done < read.needed:
            if sys.platform == "win32":
                with self._seeking:
                    read.file.seek(read.offset + done)
                    count = read.file.readinto(read.into[done:])
            else:
                count = os.preadv(read.file.fileno(), [read.into[done:]], read.offset + done)
            if not count:
                raise EOFError("the file ends too soon")
            done += count
