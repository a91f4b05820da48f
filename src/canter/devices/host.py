"""A device, as all the models in a process share it."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from canter.compiler import Target
from canter.devices import cpu
from canter.devices.device import Device
from canter.devices.ledger import Account, Demand, Ledger
from canter.devices.team import Team
from canter.errors import UnsupportedError

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Host:
    """One team of threads, one ledger of memory, and one thread on which the models take turns to step.

    The ledger, the steppers and all that those touch belong to that thread. Other threads `post` or `call` to it.
    """

    def __init__(self, name: str) -> None:
        if name not in ("cpu", "cuda"):
            raise UnsupportedError(f"device {name!r} is not supported: Canter runs on 'cpu' and 'cuda'")
        self.name, self.ledger, self.team = name, Ledger(), Team()
        # Each says whether it did anything. Once none does, nothing can change until a command comes.
        self.steppers: list[Callable[[], bool]] = []
        # With this, models come and go. A crowded load calls it, and it closes another model or says that it cannot.
        self.make_room: Callable[[], bool] | None = None
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="canter-host", daemon=True)
        self._thread.start()

    @contextmanager
    def device(self, threads: int | None = None, target: Target | None = None) -> Iterator[Device]:
        """One model's code and memory, which last until the block ends."""
        device: Device
        if self.name == "cpu":
            device = cpu.Device(threads, target, self.team)
        else:
            from canter.devices import cuda

            device = cuda.Device(threads, self.team)
        try:
            yield device
        finally:
            device.close()

    @contextmanager
    def account(self, demand: Demand, available: Callable[[], int]) -> Iterator[Account]:
        make_room = self.make_room

        def open_account(insist: bool) -> Account | None:
            if not insist and self.ledger.is_crowded(demand, available()):
                return None
            return self.ledger.open(demand, available(), others_may_leave=make_room is not None)

        insist = make_room is None
        while (account := self.call(partial(open_account, insist))) is None:
            insist = not (make_room and make_room())
        try:
            yield account
        finally:
            self.call(lambda: self.ledger.close(account))

    def post(self, command: Callable[[], None]) -> None:
        """Have it run before the next step. This takes no lock, so even a finalizer may call it."""
        self._commands.put(command)

    def call(self, function: Callable[[], T]) -> T:
        """Wait for its result, or its error."""
        if self.is_current():
            return function()
        result: Future[T] = Future()

        def command() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self.post(command)
        return result.result()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        self._closed = True
        self._commands.put(None)
        self.join()

    def join(self) -> None:
        """If it has been closed, wait for its threads to end."""
        if self._closed and not self.is_current():
            self._thread.join()

    def _serve(self) -> None:
        while True:
            busy = sum(step() for step in self.steppers)  # a loop's variable would keep a closed model's memory
            # Only the commands that have come so far, so that a flood of them cannot hold the steps up.
            for _ in range(self._commands.qsize() or not busy):
                if not self._obey(self._commands.get()):
                    self.team.close()
                    return

    def _obey(self, command: Callable[[], None] | None) -> bool:
        try:
            if command:
                command()
        except Exception:
            logger.exception("a command failed on the host's thread")
        return command is not None


class _Shared:
    """The process's hosts. Each lasts for as long as a model uses it."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._hosts: dict[str, tuple[Host, int]] = {}  # with the number of their users

    @contextmanager
    def use(self, name: str) -> Iterator[Host]:
        with self._lock:
            host, users = self._hosts.get(name) or (Host(name), 0)
            self._hosts[name] = host, users + 1
        try:
            yield host
        finally:
            with self._lock:
                _, users = self._hosts.pop(name)
                if users > 1:
                    self._hosts[name] = host, users - 1
            if users == 1:
                host.close()


_shared = _Shared()
shared_host = _shared.use
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.forget)  # threads do not survive a fork
