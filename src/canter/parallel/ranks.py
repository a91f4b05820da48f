"""The processes that an MPI launcher started. Rank 0 leads: it sends orders, and the others answer some of them."""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from canter.devices.machine import usable_cores
from canter.devices.scheduling import yield_function
from canter.errors import UnsupportedError

SPIN_SECONDS = 0.001
ALERT_SECONDS = 0.02  # of waiting for a message before a rank starts to nap: well over the gap between two steps
NAP_SECONDS = 0.005
SILENCE_SECONDS = 300  # within a step, after which a rank counts as lost, though the launcher has not seen it die
_yield_core = ctypes.CFUNCTYPE(ctypes.c_int)(yield_function())


class Ranks:
    """One thread at a time may use it. MPI's own waits spin, so every wait here polls instead."""

    def __init__(self) -> None:
        if (local := os.environ.get("MPI_LOCALNRANKS")) and local == os.environ.get("PMI_SIZE"):
            os.environ.setdefault("UCX_TLS", "self,sm")  # or MPICH listens on every interface, even on one host
        try:
            import mpi4py

            mpi4py.rc.thread_level = "serialized"
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:  # the second is mpi4py's, when it finds no MPI library
            cause = str(error).partition("\n")[0]
            raise UnsupportedError(
                f"tensor parallelism needs MPI ({cause}): in Canter's checkout, pip install '.[mpi]'"
            ) from None
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise UnsupportedError("tensor parallelism needs MPI to be initialized with MPI_THREAD_SERIALIZED or above")
        self._mpi, self._world = MPI, MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self.in_use = threading.Lock()  # by a model: the ranks hold one at a time
        self._unanswered: list[int] = []
        host, cores = MPI.Get_processor_name(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        neighbours = [theirs for where, theirs in self._world.allgather((host, cores)) if where == host]
        self.on_machine = len(neighbours)  # ranks, this one among them
        self._rivals = sum(not cores.isdisjoint(theirs) for theirs in neighbours)
        if self.rank == 0:
            atexit.register(self.order, None)

    def cores(self) -> int:
        """This rank's share of those that it may run on."""
        return max(usable_cores() // self._rivals, 1)

    def order(self, message: object, *, answered: bool = False) -> None:
        """From rank 0 to all the others. `None` makes them exit."""
        self.answers()  # to an order that rank 0 gave up on
        for rank in range(1, self.size):
            self._world.send(message, rank)
            self._unanswered += [rank] if answered else []

    def answers(self) -> list[Any]:
        answers = []
        while self._unanswered:
            answers.append(self._receive(self._unanswered[0]))
            del self._unanswered[0]
        return answers

    def next_order(self) -> Any:
        if (message := self._receive(0)) is None:
            raise SystemExit(0)
        return message

    def answer(self, message: object) -> None:
        _doze(self._world.isend(message, 0).Test)

    def gather(self, pieces: NDArray[np.float32], counts: Sequence[int]) -> None:
        """`pieces` has room for each rank's count of floats in turn. This rank's are there; fill in the others'."""
        for waited in _polls(self._world.Iallgatherv(self._mpi.IN_PLACE, [pieces, counts]).Test):
            if waited > SILENCE_SECONDS:
                raise TimeoutError(f"another rank has been silent for {SILENCE_SECONDS} seconds")

    def abort(self, error: BaseException) -> NoReturn:
        """End every rank: after a fault in the middle of a step, they can no longer keep in step."""
        print(f"canter: rank {self.rank} failed: {str(error) or type(error).__name__}", file=sys.stderr, flush=True)
        self._mpi.COMM_WORLD.Abort(1)
        raise SystemExit(1)  # MPI promises only its best attempt

    def _receive(self, rank: int) -> Any:
        _doze(lambda: self._world.iprobe(rank))
        return self._world.recv(source=rank)


@cache
def world() -> Ranks:
    """MPI starts once in a process, and all ranks must start it together."""
    return Ranks()


def _polls(ready: Callable[[], bool]) -> Iterator[float]:
    """The seconds waited so far, each time that it is not ready."""
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > SPIN_SECONDS:
            _yield_core()  # the rank that it waits for may need this very core
        yield waited


def _doze(ready: Callable[[], bool]) -> None:
    for waited in _polls(ready):
        if waited > ALERT_SECONDS:
            time.sleep(NAP_SECONDS)
