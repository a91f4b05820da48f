"""The life of a model on its host's thread."""

import atexit
import os
import threading
from abc import ABC, abstractmethod
from collections import abc
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TypeVar

from canter.devices.host import Host
from canter.errors import CanterError

T = TypeVar("T")


class HostedModel(ABC):
    """Every method may be called from any thread. The work is done on the host's, in turn with its other models."""

    def __init__(self, host: Host, resources: ExitStack) -> None:
        """It takes over `resources`, and closes them last. From here on the host may step the model."""
        self.host = host
        self._lock, self._closing, self._process = threading.RLock(), False, os.getpid()
        self._closed: Future[None] = Future()
        self._resources = resources.pop_all()
        host.post(self._begin)
        atexit.register(self.close)  # the interpreter must not free memory under a running kernel

    def close(self, *, wait: bool = True) -> None:
        """Fail the sequences that are left, and give the memory back.

        A finalizer must not `wait`: it may have interrupted any thread, with any lock held.
        """
        if self._process != os.getpid():
            return
        with self._lock:
            if not self._closing:
                self._closing = True
                self.host.post(self._end)
        if wait and not self.host.is_current():
            self._closed.result()
            self.host.join()

    def _post(self, function: abc.Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()

        def command() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        if self._process != os.getpid():
            raise CanterError("a model's threads do not survive a fork: load it in the process that uses it")
        with self._lock:
            if self._closing:
                raise CanterError("the model has been closed")
            self.host.post(command)
        return result

    @abstractmethod
    def _begin(self) -> None:
        """Join the host's steppers."""

    @abstractmethod
    def _stop(self) -> None:
        """Leave them, and fail the work that is left."""

    def _end(self) -> None:
        try:
            with self._resources:
                self._stop()
        finally:
            atexit.unregister(self.close)
            self._closed.set_result(None)
