"""What all routes share, and what a route gets once a request has picked its model."""

import time
from collections.abc import Sequence
from functools import partial

from starlette.responses import Response

from canter.api.protocol import Backend, Request
from canter.api.threads import ThreadPool
from canter.server.admission import Queue
from canter.server.bodies import Object
from canter.server.budget import MemoryBudget
from canter.server.exchange import Exchange
from canter.server.generation import Generation
from canter.server.library import Library, ServedModel
from canter.server.monitoring import Metrics
from canter.server.options import GenerationBody
from canter.server.preparing import Preparer, PreparingThreads
from canter.server.replies import LongReply
from canter.server.settings import Settings
from canter.server.writers import Writer


class Commons:
    """There is one for a server. Only the event loop touches it."""

    def __init__(self, library: Library, settings: Settings) -> None:
        self.library = library
        self.settings = settings
        self.started = int(time.time())
        self.queue = Queue(settings)
        self.budget = MemoryBudget(settings.budget)
        self.metrics = Metrics(library, self.budget)
        self.tokenizing = ThreadPool(2)  # tokenizing alone passes no queue, and a long text takes much memory
        self.parsing = ThreadPool(1)  # so does parsing a large body
        self.preparing = PreparingThreads()
        self.encoding = ThreadPool(2)


class Service:
    """There is one for a request, and its model stays loaded until the reply has been sent."""

    def __init__(self, commons: Commons, model: ServedModel, backend: Backend) -> None:
        self.backend = backend
        self.settings = commons.settings
        self.queue = commons.queue
        self.metrics = commons.metrics.of(model.name)
        self.tokenizing = commons.tokenizing
        self._preparer = Preparer(backend, commons.settings, commons.preparing)
        self._encoding = commons.encoding
        self._make_room = partial(commons.library.make_room, model) if commons.library.several else None

    def answer(self, body: GenerationBody, requests: Sequence[Request], writer: Writer) -> Response:
        generation = Generation(requests, self._preparer, self.queue, self.metrics, self._make_room)
        return Exchange(generation, body, writer, self._encoding, self.settings.keep_alive_seconds)

    def long_reply(self, value: Object, held_bytes: int) -> Response:
        return LongReply(value, held_bytes, self._encoding)
