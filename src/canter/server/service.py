"""What all routes share."""

import time
from collections.abc import Sequence

from starlette.responses import Response

from canter.api.protocol import Backend, Request
from canter.api.threads import ThreadPool
from canter.server.admission import Queue
from canter.server.bodies import Object
from canter.server.budget import MemoryBudget
from canter.server.exchange import Exchange
from canter.server.generation import Generation
from canter.server.monitoring import Metrics
from canter.server.options import GenerationBody
from canter.server.preparing import Preparer
from canter.server.replies import LongReply
from canter.server.settings import Settings
from canter.server.writers import Writer


class Service:
    """Only the event loop touches it."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.started = int(time.time())
        self.queue = Queue(settings)
        self.budget = MemoryBudget(settings.budget)
        self.metrics = Metrics(backend, self.budget)
        self.tokenizing = ThreadPool(2)  # tokenizing alone passes no queue, and a long text takes much memory
        self.parsing = ThreadPool(1)  # so does parsing a large body
        self._preparer = Preparer(backend, settings)
        self._encoding = ThreadPool(2)

    def answer(self, body: GenerationBody, requests: Sequence[Request], writer: Writer) -> Response:
        generation = Generation(requests, self._preparer, self.queue, self.metrics)
        return Exchange(generation, body, writer, self._encoding, self.settings.keep_alive_seconds)

    def long_reply(self, value: Object, held_bytes: int) -> Response:
        return LongReply(value, held_bytes, self._encoding)
