"""The threads that run kernels on the CPU: whichever thread calls, and its helpers."""

import ctypes
import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from canter.compiler import host_target
from canter.compiler.trace import SCRATCH_BYTES
from canter.devices import scheduling, workers
from canter.devices.linker import Linker
from canter.devices.memory import Buffer
from canter.errors import ResourceError

MAX_THREADS = 1024
PATIENCE = 100_000  # spins before a helper sleeps: a few milliseconds, well over the gap between two steps
_Native = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class Team:
    """Any thread may call. Runs take turns, and each says how many of the threads it uses."""

    def __init__(self) -> None:
        self._linker = Linker(host_target())
        self._lead = _Native(self._linker.address_of(workers.lead()))
        self._assist = _Native(self._linker.address_of(workers.assist()))
        self._memory = Buffer(8 * (workers.CLAIMS + workers.SPACING * MAX_THREADS), huge=False)
        self._memory.bytes.view(np.int64)[workers.YIELD] = scheduling.yield_function()
        self._scratch = _new_scratch()
        self._running, self._next = threading.Lock(), threading.Lock()
        self._leader = 0  # the thread that led the last run
        self._wanted = 0  # threads, by the run in progress
        self._helpers: list[threading.Thread] = []
        self._asleep: dict[int, threading.Event] = {}
        self._closed = False

    def grow(self, threads: int) -> None:
        """To at least this many."""
        with self._running:
            for worker in range(len(self._helpers) + 1, threads):
                helper = threading.Thread(
                    target=self._help, args=(worker, _new_scratch()), name=f"canter-worker-{worker}", daemon=True
                )
                try:
                    helper.start()
                except RuntimeError:
                    raise ResourceError(f"threads is {threads}, and the system would start only {worker}") from None
                self._helpers.append(helper)

    def bind(self, tasks: NDArray[np.int64], threads: int, clocks: int, keep: object) -> Callable[[], None]:
        """A function that runs a table of `workers.Task`, and holds on to `keep`. See `workers.lead` for `clocks`."""
        words = self._memory.address, threads, self._scratch.address, tasks.ctypes.data, len(tasks), clocks
        arguments = (ctypes.c_int64 * len(words))(*words)

        def run(_alive: object = (tasks, keep)) -> None:
            with self._next:  # or a thread that runs step after step could keep another out for ever
                self._running.acquire()
            try:
                if self._leader != threading.get_ident():
                    self._leader = threading.get_ident()
                    scheduling.forbid_throttling()
                self._wanted = threads
                if self._asleep:
                    self._wake(threads)
                self._lead(arguments, 0, None)
            finally:
                self._wanted = 0
                self._running.release()

        return run

    def close(self) -> None:
        self._closed = True
        self._wake(MAX_THREADS)
        for helper in self._helpers:
            helper.join()

    def _wake(self, threads: int) -> None:
        for worker in list(self._asleep):
            if worker < threads:
                self._asleep.pop(worker).set()

    def _help(self, worker: int, scratch: Buffer) -> None:
        """A helper sleeps in Python, so an idle model uses no CPU, with no system's own calls for it."""
        scheduling.forbid_throttling()
        arguments = (ctypes.c_int64 * 4)(self._memory.address, scratch.address, worker, PATIENCE)
        wake = threading.Event()
        while True:
            self._asleep[worker] = wake
            if self._closed:
                return
            if worker >= self._wanted:  # or else a run began while this thread waited for the GIL
                wake.wait()
            wake.clear()
            if not self._closed:
                self._assist(arguments, 0, None)


def _new_scratch() -> Buffer:
    """For a kernel, and for a routine that it calls."""
    return Buffer(2 * SCRATCH_BYTES, huge=False)
