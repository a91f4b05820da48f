"""What the runtime asks of a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from canter.compiler import Target
from canter.compiler.kernel import Kernel


class Stream(NamedTuple):
    """Weights that a launch reads once, item after item, from several places at a time."""

    address: int = 0
    places: int = 0
    apart: int = 0
    items: int = 0
    item_bytes: int = 0


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: Sequence["int | Kernel"]  # numbers and addresses; a kernel stands for its address
    stream: Stream | None = None
    narrow: bool = False  # it runs on the wanted rows only, which profiles need to know


class Memory(Protocol):
    """Zeroed bytes that kernels address, for as long as this is kept and its device is open."""

    address: int

    def release(self, start: int, size: int) -> None:
        """The range's contents are no longer needed."""


class SharedMemory(Memory, Protocol):
    """Python may use these between runs, at the same address as kernels."""

    bytes: NDArray[np.uint8]


class Device(Protocol):
    """One model's hold on a CPU or GPU: its code and memory there. One thread at a time may use it."""

    target: Target
    threads: int  # of the CPU
    commits_reservations: bool  # what `reserve` gives counts as used before it is touched

    @property
    def workers(self) -> int:
        """How many items it works on at once."""

    def available_memory(self) -> int: ...

    def allocate(self, size: int) -> int:
        """The address of zeroed bytes that last as long as the device, aligned to 64."""

    def reserve(self, size: int, *, huge: bool = True) -> Memory:
        """For memory of which most may never be used. It is `huge` if what is used is read in long runs."""

    def share(self, size: int) -> SharedMemory: ...

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> NDArray[np.uint8]:
        """The result may change with the next run."""

    def lend(self, address: int, size: int) -> int:
        """Where the kernels of the next run find some of Python's bytes, which must stay as they are until then."""

    def staging(self, address: int, size: int) -> AbstractContextManager[int]:
        """Zeroed memory of the CPU, for `prepare` to fill. Afterwards its contents are at `address`."""

    def prepare(self, launch: Launch) -> None:
        """Run a kernel on the CPU, in its memory."""

    def bind(self, launches: Sequence[Launch], clocks: int = 0) -> Callable[[], None]:
        """A function that runs the launches in order, and waits for them. The caller keeps their memory alive."""

    def close(self) -> None: ...
