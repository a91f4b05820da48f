"""The CPU as a device: it loads kernels, and runs a list of launches in one native call on a team of threads."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from canter.compiler import Target, host_target
from canter.compiler.cache import cached_code, symbol_of
from canter.compiler.codegen import target_machine
from canter.compiler.kernel import Kernel
from canter.compiler.trace import SCRATCH_BYTES
from canter.devices import machine, scheduling, workers
from canter.devices.device import Launch, Stream
from canter.devices.memory import Arena, Buffer, bytes_at
from canter.errors import ResourceError

PATIENCE = 100_000  # spins before a helper sleeps: a few milliseconds, well over the gap between two steps
_Native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Device:
    """See `devices.device.Device`. Its memory is the host's, so little has to be copied."""

    def __init__(self, threads: int | None = None, target: Target | None = None) -> None:
        self.threads = threads or machine.usable_cores()
        self.target = target or host_target()
        self._jit = llvm.create_lljit_compiler(target_machine(self.target), suppress_errors=True)
        self._libraries: list[llvm.ResourceTracker] = []  # code is unloaded when these are dropped
        self._addresses: dict[Kernel, int] = {}
        self._arena = Arena()
        self._team = Buffer(8 * (workers.CLAIMS + workers.SPACING * self.threads))
        self._team.bytes.view(np.int64)[workers.YIELD] = scheduling.yield_function()
        # For a kernel, and for a routine that it calls.
        self._scratch = [Buffer(2 * SCRATCH_BYTES, huge=False) for _ in range(self.threads)]
        self._lead = _Native(self.address_of(workers.lead()))
        self._closed = self._stepping = False
        self._leader: threading.Thread | None = None  # the thread that ran the last step
        self._asleep: list[threading.Event] = []
        assist = _Native(self.address_of(workers.assist()))
        self._helpers: list[threading.Thread] = []
        for worker in range(1, self.threads):
            helper = threading.Thread(
                target=self._help, args=(assist, worker), name=f"canter-worker-{worker}", daemon=True
            )
            try:
                helper.start()
            except RuntimeError:
                self.close()
                raise ResourceError(f"threads is {self.threads}, and the system would start only {worker}") from None
            self._helpers.append(helper)

    @property
    def workers(self) -> int:
        return self.threads

    def available_memory(self) -> int:
        return machine.available_memory()

    def affordable(self, budget: int, pools: int) -> int:
        return budget // max(pools, 1) if machine.charges_for_addresses() else budget

    def allocate(self, size: int) -> int:
        return int(self._arena.take(size).ctypes.data)

    def reserve(self, size: int, *, huge: bool = True) -> Buffer:
        return Buffer(size, huge=huge)

    def share(self, size: int) -> Buffer:
        return Buffer(size, huge=False)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> NDArray[np.uint8]:
        return bytes_at(address, size)

    def lend(self, address: int, size: int) -> int:
        return address

    def staging(self, address: int, size: int) -> AbstractContextManager[int]:
        return nullcontext(address)

    def prepare(self, launch: Launch) -> None:
        self.run(launch)

    def address_of(self, kernel: Kernel) -> int:
        """Load a kernel, compiling it first unless it is cached. The linker raises on a symbol that it lacks."""
        if kernel not in self._addresses:
            symbol = symbol_of(kernel, self.target)
            library = llvm.JITLibraryBuilder().add_object_img(cached_code(kernel, symbol, self.target))
            self._libraries.append(library.export_symbol(symbol).link(self._jit, symbol))
            self._addresses[kernel] = self._libraries[-1][symbol]
        return self._addresses[kernel]

    def bind(self, launches: Sequence[Launch], clocks: int = 0) -> Callable[[], None]:
        """A function that runs the launches in order. The caller keeps their memory alive.

        See `workers.lead` for `clocks`.
        """
        words = [
            self.address_of(each) if isinstance(each, Kernel) else each
            for launch in launches
            for each in launch.arguments
        ]
        arguments = np.array(words, np.int64)
        stages, stream, end = [], Stream(), arguments.ctypes.data + arguments.nbytes
        for launch in reversed(launches):
            stream = launch.stream or stream  # a stage without weights reads ahead for the next one that has them
            end -= 8 * len(launch.arguments)
            stages.append(workers.Stage(self.address_of(launch.kernel), end, *stream))
        table = np.array(stages[::-1], np.int64)
        call = self._arguments(0, table.ctypes.data, len(table), clocks)

        def run(_alive: object = (arguments, table)) -> None:
            if self._leader is not threading.current_thread():
                self._leader = threading.current_thread()
                scheduling.forbid_throttling()
            self._stepping = True
            try:
                self._wake()
                self._lead(call, 0, None)
            finally:
                self._stepping = False

        return run

    def run(self, *launches: Launch) -> None:
        self.bind(launches)()

    def close(self) -> None:
        self._closed = True
        self._wake()
        for helper in self._helpers:
            helper.join()

    def _wake(self) -> None:
        while self._asleep:
            self._asleep.pop().set()

    def _arguments(self, worker: int, *rest: int) -> "ctypes.Array[ctypes.c_int64]":
        return (ctypes.c_int64 * 6)(self._team.address, self.threads, self._scratch[worker].address, *rest)

    def _help(self, assist: Callable[..., int], worker: int) -> None:
        """A helper sleeps in Python, so an idle model uses no CPU, with no system's own calls for it."""
        scheduling.forbid_throttling()
        call, wake = self._arguments(worker, worker, PATIENCE), threading.Event()
        while True:
            self._asleep.append(wake)
            if self._closed:
                return
            if not self._stepping:  # a step may have begun while this thread waited for the GIL
                wake.wait()
            wake.clear()
            if not self._closed:
                assist(call, 0, None)
