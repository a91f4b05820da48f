"""An NVIDIA GPU as a device: it loads kernels as PTX, and runs a list of launches as one CUDA graph.

Everything goes to the default stream, so a copy is ordered before the run that reads it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from canter.compiler.cache import cached_code, symbol_of
from canter.compiler.kernel import Kernel
from canter.compiler.target import CUDA
from canter.compiler.trace import GPU_WORDS, SCRATCH_BYTES
from canter.devices import cpu
from canter.devices.device import Launch
from canter.devices.driver import Driver
from canter.devices.memory import Buffer, bytes_at
from canter.devices.team import Team
from canter.errors import CanterError, UnsupportedError

ALL_SCRATCH_BYTES = 8 * SCRATCH_BYTES  # for what does not fit shared memory; a kernel gets the blocks that this serves
_STREAM = 0


@dataclass
class _Memory:
    address: int

    def release(self, start: int, size: int) -> None:
        """A GPU's memory is kept until the device closes."""


@dataclass
class _Pinned(_Memory):
    bytes: NDArray[np.uint8]


class _Function(NamedTuple):
    handle: Any
    blocks: int
    threads: int


class Device:
    """See `devices.device.Device`. The CPU's `threads` only pack the weights."""

    def __init__(self, threads: int | None = None, team: Team | None = None) -> None:
        self.target, self.commits_reservations = CUDA, True
        with ExitStack() as self._cleanup:
            self._driver = self._cleanup.enter_context(closing(Driver()))
            self._cpu = self._cleanup.enter_context(closing(cpu.Device(threads, team=team)))
            self._scratch = self._take(ALL_SCRATCH_BYTES)
            self._cleanup = self._cleanup.pop_all()
        self.threads, self.workers = self._cpu.threads, self._driver.attribute("MULTIPROCESSOR_COUNT")
        self.name = f"{self._driver.name}, CUDA {self._driver.version // 1000}.{self._driver.version % 1000 // 10}"
        self._functions: dict[Kernel, _Function] = {}
        self._loans = self._loans_size = self._lent = 0

    def available_memory(self) -> int:
        return int(self._driver("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        address = self._take(size)
        self._driver("cuMemsetD8", address, 0, size)
        return address

    def reserve(self, size: int, *, huge: bool = True) -> _Memory:
        return _Memory(self.allocate(size))

    def share(self, size: int) -> _Pinned:
        """With unified addressing, kernels find pinned memory at the CPU's own address."""
        address = int(self._driver("cuMemHostAlloc", size, self._driver.api.CU_MEMHOSTALLOC_DEVICEMAP))
        self._at_close("cuMemFreeHost", address)
        pinned = _Pinned(address, bytes_at(address, size))
        pinned.bytes[:] = 0
        return pinned

    def write(self, address: int, data: bytes) -> None:
        self._upload(address, np.frombuffer(data, np.uint8).ctypes.data, len(data))

    def read(self, address: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        if size:
            self._driver("cuMemcpyDtoH", data.ctypes.data, address, size)
        return data

    def lend(self, address: int, size: int) -> int:
        if self._lent + size > self._loans_size:  # earlier loans stay where they are
            self._loans_size = 2 * (self._loans_size + size)
            self._loans, self._lent = self._take(self._loans_size), 0
        self._upload(copy := self._loans + self._lent, address, size)
        self._lent += size + -size % 8
        return copy

    @contextmanager
    def staging(self, address: int, size: int) -> Iterator[int]:
        buffer = Buffer(size)
        yield buffer.address
        self._upload(address, buffer.address, size)

    def prepare(self, launch: Launch) -> None:
        self._cpu.run(launch)

    def bind(self, launches: Sequence[Launch], clocks: int = 0) -> Callable[[], None]:
        if clocks:
            raise UnsupportedError("Canter profiles on the CPU only; NVIDIA's Nsight Systems times a GPU's kernels")
        graph, before = self._driver("cuGraphCreate", 0), list[Any]()
        self._at_close("cuGraphDestroy", graph)
        for launch in launches:
            function, node = self._load(launch.kernel), self._driver.api.CUDA_KERNEL_NODE_PARAMS()
            if len(launch.arguments) >= GPU_WORDS:
                raise UnsupportedError(f"a stage of the model takes more than {GPU_WORDS - 1} arguments")
            words = np.array([self._scratch, *launch.arguments, *[0] * GPU_WORDS][:GPU_WORDS], np.int64)
            parameters = np.array([words.ctypes.data], np.uintp)  # the driver copies them as it adds the node
            node.func, node.kernelParams = function.handle, parameters.ctypes.data
            node.gridDimX, node.gridDimY, node.gridDimZ = function.blocks, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = function.threads, 1, 1
            before = [self._driver("cuGraphAddKernelNode", graph, before, len(before), node)]
        executable = self._driver("cuGraphInstantiate", graph, 0)
        self._at_close("cuGraphExecDestroy", executable)

        def run() -> None:
            self._lent = 0
            self._driver("cuGraphLaunch", executable, _STREAM)
            self._driver("cuStreamSynchronize", _STREAM)

        return run

    def copy(self, destination: int, source: int, size: int) -> None:
        self._driver("cuMemcpyDtoD", destination, source, size)
        self._driver("cuStreamSynchronize", _STREAM)

    def close(self) -> None:
        with suppress(CanterError):  # after a kernel's fault every call fails, and that has been reported
            self._cleanup.close()

    def _at_close(self, function: str, handle: object) -> None:
        self._cleanup.callback(self._driver, function, handle)

    def _take(self, size: int) -> int:
        address = self._driver("cuMemAlloc", max(size, 1))  # it refuses a size of zero
        self._at_close("cuMemFree", address)
        return int(address)

    def _upload(self, destination: int, source: int, size: int) -> None:
        """The source may be dropped as soon as this returns."""
        if size:
            self._driver("cuMemcpyHtoD", destination, source, size)

    def _load(self, kernel: Kernel) -> _Function:
        """Its grid is the blocks that the GPU runs at once, whatever the count of items."""
        if kernel not in self._functions:
            symbol = symbol_of(kernel, self.target)
            code = cached_code(kernel, symbol, self.target)
            module = self._driver("cuModuleLoadData", code + b"\0")
            self._at_close("cuModuleUnload", module)
            handle = self._driver("cuModuleGetFunction", module, symbol.encode())
            threads = int(re.findall(rb"\.reqntid (\d+)", code)[0])
            blocks = self.workers * self._driver("cuOccupancyMaxActiveBlocksPerMultiprocessor", handle, threads, 0)
            if scratch := re.search(rb"scratch_bytes = ([1-9]\d*)", code):
                blocks = min(blocks, ALL_SCRATCH_BYTES // int(scratch[1]))
            self._functions[kernel] = _Function(handle, blocks, threads)
        return self._functions[kernel]
