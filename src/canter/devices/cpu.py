"""The CPU as a device: it loads kernels, and runs a list of launches in one native call on a team of threads."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from canter.compiler import Target, host_target
from canter.compiler.kernel import Kernel
from canter.devices import machine, workers
from canter.devices.device import Launch, Stream
from canter.devices.linker import Linker
from canter.devices.memory import Arena, Buffer, bytes_at
from canter.devices.team import Team


class Device:
    """See `devices.device.Device`. Its memory is Python's own, so little has to be copied."""

    def __init__(self, threads: int | None = None, target: Target | None = None, team: Team | None = None) -> None:
        """Without a `team` to share, it has one of its own."""
        self.threads = threads or machine.usable_cores()
        self.target = target or host_target()
        self.commits_reservations = machine.charges_for_addresses()
        self._linker, self._arena = Linker(self.target), Arena()
        self._team, self._owns_team = team or Team(), team is None
        try:
            self._team.grow(self.threads)
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        return self.threads

    def available_memory(self) -> int:
        return machine.available_memory()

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

    def bind(self, launches: Sequence[Launch], clocks: int = 0) -> Callable[[], None]:
        """A function that runs the launches in order. The caller keeps their memory alive.

        See `workers.lead` for `clocks`.
        """
        address_of = self._linker.address_of
        given = [each for launch in launches for each in launch.arguments]
        arguments = np.array([address_of(each) if isinstance(each, Kernel) else each for each in given], np.int64)
        tasks, stream, end = [], Stream(), arguments.ctypes.data + arguments.nbytes
        for launch in reversed(launches):
            stream = launch.stream or stream  # a stage without weights reads ahead for the next one that has them
            end -= 8 * len(launch.arguments)
            tasks.append(workers.Task(address_of(launch.kernel), end, *stream))
        return self._team.bind(np.array(tasks[::-1], np.int64), self.threads, clocks, keep=arguments)

    def run(self, *launches: Launch) -> None:
        self.bind(launches)()

    def close(self) -> None:
        if self._owns_team:
            self._team.close()
