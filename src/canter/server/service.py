"""What all routes share."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.responses import Response

from canter.api.protocol import Backend, Request
from canter.api.threads import ThreadPool
from canter.server.admission import Queue
from canter.server.budget import MemoryBudget
from canter.server.exchange import Exchange
from canter.server.generation import Generation
from canter.server.monitoring import Metrics
from canter.server.options import GenerationBody
from canter.server.preparing import Preparer
from canter.server.settings import Settings
from canter.server.writers import Writer

T = TypeVar("T")
U = TypeVar("U")


class Service:
    """Only the event loop touches it."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.started = int(time.time())
        self.queue = Queue(settings)
        self.budget = MemoryBudget(settings.budget)
        self.metrics = Metrics(backend, self.budget)
        self.counting = asyncio.Semaphore(2)  # tokenizing alone passes no queue, and a long text takes much memory
        self.parsing = ThreadPool(1)  # so does parsing a large body
        self._preparer = Preparer(backend, settings)
        self._encoding = ThreadPool(2)
        self._chores = ThreadPool(4)

    def answer(self, body: GenerationBody, requests: Sequence[Request], writer: Writer) -> Response:
        generation = Generation(requests, self._preparer, self.queue, self.metrics)
        return Exchange(generation, body, writer, self._encoding, self.settings.keep_alive_seconds)

    async def off_loop(self, function: Callable[[T], U], argument: T) -> U:
        """Starlette's threads would not do, since a wait for one of those cannot be cancelled."""
        return await self._chores.run(function, argument)
