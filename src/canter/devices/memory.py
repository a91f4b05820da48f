"""Memory that kernels address."""

import ctypes
import mmap
import sys
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from canter.errors import ResourceError

HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18
_MEM_RESET, _PAGE_READWRITE = 0x80000, 4  # Windows' VirtualAlloc


def bytes_at(address: int, size: int) -> NDArray[np.uint8]:
    """A view of the CPU's memory, which does not keep it alive."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Buffer:
    """Zeroed bytes, which the system provides only as they are first touched, and takes back when this is dropped."""

    def __init__(self, size: int, *, huge: bool = True, inherited: bool = True) -> None:
        """What a disk writes straight into must not be `inherited` by a fork, whose copy could get the bytes."""
        # Huge pages spare a streaming kernel its TLB misses. They need alignment, and small buffers would waste them.
        alignment = HUGE_PAGE if huge and size >= HUGE_PAGE else 1
        try:
            if sys.platform == "win32":
                self._map = mmap.mmap(-1, size + alignment)
            else:
                self._map = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise ResourceError(f"could not reserve {size / 1e9:.1f} GB of memory: {error}") from None
        whole = np.frombuffer(self._map, np.uint8)
        self._start = -whole.ctypes.data % alignment
        self.bytes: NDArray[np.uint8] = whole[self._start : self._start + size]
        self.address: int = self.bytes.ctypes.data
        if alignment == HUGE_PAGE and sys.platform == "linux":
            with suppress(OSError):  # only advice, which not every kernel takes
                self._map.madvise(mmap.MADV_HUGEPAGE, self._start, size - size % mmap.PAGESIZE)
        if not inherited and sys.platform == "linux":
            with suppress(OSError):  # before Linux 4.14
                self._map.madvise(_MADV_WIPEONFORK)

    def release(self, start: int, size: int) -> None:
        """Give a range's memory back. It may be used again, with any contents."""
        first = start + -start % mmap.PAGESIZE
        length = (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if length <= 0:
            return
        if sys.platform == "win32":
            address = ctypes.c_void_p(self.address + first)
            ctypes.windll.kernel32.VirtualAlloc(address, ctypes.c_size_t(length), _MEM_RESET, _PAGE_READWRITE)
        else:
            # On macOS, MADV_DONTNEED keeps the contents, and so the memory.
            advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
            with suppress(OSError):  # locked pages stay
                self._map.madvise(advice, self._start + first, length)


class Arena:
    """Many allocations that live and die together, and so can share huge pages."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._rest = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        """Zeroed, and aligned to a cache line."""
        if size > len(self._rest):
            self._buffers.append(Buffer(max(size, 32 * HUGE_PAGE)))
            self._rest = self._buffers[-1].bytes
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken
