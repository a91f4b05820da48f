"""A model that reads whole texts, and gives a row of numbers for each: an embedder or a reranker."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from canter.decoding.job import Load
from canter.decoding.limits import Limits
from canter.devices.host import Host, shared_host
from canter.devices.ledger import Account, Demand
from canter.engine.hosted import HostedModel
from canter.engine.settings import EngineSettings
from canter.errors import CanterError, ModelError, ResourceError, UnsupportedError
from canter.runtime import Plan, WeightStore
from canter.runtime.buffers import bytes_per_row
from canter.runtime.texts import TextProgram, WholeText

BATCH_ROWS = 512  # unless one text is longer. Any more would push the buffers out of the CPU's caches.

logger = logging.getLogger(__name__)

Finish = Callable[[NDArray[np.float32]], NDArray[np.float32]]


@dataclass
class _Work:
    """One request."""

    texts: Sequence[WholeText]
    finish: Finish
    rows: NDArray[np.float32]
    taken: int = 0
    result: Future[NDArray[np.float32]] = field(default_factory=Future)

    def end(self, error: Exception | None = None) -> None:
        if not self.result.done() and self.result.set_running_or_notify_cancel():
            if error:
                self.result.set_exception(error)
            else:
                self.result.set_result(self.rows)


class Encoder(HostedModel):
    """Requests take turns to add a text to the batch, so a short one never waits for all of a long one.

    A step is one native call. A batch that is much work takes several, between which the host's other models step.
    """

    def __init__(
        self, host: Host, program: TextProgram, account: Account, row_bytes: int, resources: ExitStack
    ) -> None:
        self.limits = Limits(context=program.context, vocabulary=program.tokens, readable=program.tokens)
        self.weight_bytes, self.width = account.weight_bytes, program.outputs["pooled"].width
        self.held_bytes = self.used_bytes = 0  # of the buffers, which take memory as they are first touched
        self._program, self._account, self._row_bytes = program, account, row_bytes
        self._waiting: deque[_Work] = deque()
        self._batch: list[tuple[_Work, int]] = []  # each with its text's number
        self._calls: deque[Callable[[], None]] = deque()
        super().__init__(host, resources)

    def submit(self, texts: Sequence[WholeText], finish: Finish) -> Future[NDArray[np.float32]]:
        """Each row passes through `finish`. Cancelling the future withdraws the texts that have not begun."""
        width = finish(np.empty((0, self.width), np.float32)).shape[1]
        work = _Work(texts, finish, np.empty((len(texts), width), np.float32))
        self._post(lambda: self._waiting.append(work) if texts else work.end())
        return work.result

    def load(self) -> Load:
        return Load(len(self._batch), len(self._waiting), self.held_bytes, 0, self._account.ceiling(), 0)

    def evict(self) -> bool:
        return False

    def _step(self) -> bool:
        if not (self._batch or self._waiting):
            return False
        try:
            if not self._batch:
                self._begin_batch()
            if self._batch:
                self._program.store.check()  # reading a mapped file that has been cut short would end the process
                self._calls.popleft()()
                if not self._calls:
                    self._finish_batch()
        except Exception as error:
            self._fail([work for work, _ in self._batch], error)
        return True

    def _begin_batch(self) -> None:
        rows = 0
        while self._waiting:
            work = self._waiting.popleft()
            if work.result.done():
                continue
            length = len(work.texts[work.taken].tokens)
            if rows and rows + length > BATCH_ROWS:
                self._waiting.appendleft(work)
                break
            self._batch.append((work, work.taken))
            work.taken, rows = work.taken + 1, rows + length
            if work.taken < len(work.texts):
                self._waiting.append(work)
        if (more := rows * self._row_bytes - self.held_bytes) > 0:
            self._account.ledger.make_room(more)
            self.held_bytes = self.used_bytes = self.held_bytes + more
        if rows:
            self._calls.extend(self._program.begin([work.texts[number] for work, number in self._batch]))

    def _finish_batch(self) -> None:
        self._program.store.check()
        pooled = self._program.outputs["pooled"][: len(self._batch)]
        for (work, number), row in zip(self._batch, pooled, strict=True):
            if not np.isfinite(row).all():
                work.end(ModelError(f"the model gives text {number} numbers that are not finite: it may be damaged"))
                continue
            work.rows[number] = work.finish(row[None])[0]
            if number == len(work.texts) - 1:
                work.end()
        self._batch.clear()

    def _fail(self, works: list[_Work], error: Exception) -> None:
        for work in works:
            work.end(error)
        self._batch.clear()
        self._calls.clear()

    def _begin(self) -> None:
        self._account.holder = self
        self.host.steppers.append(self._step)

    def _stop(self) -> None:
        self.host.steppers.remove(self._step)
        self._fail([*self._waiting, *(work for work, _ in self._batch)], CanterError("the model was closed"))
        del self._program


def open_encoder(plan: Plan, settings: EngineSettings, *, last: bool) -> Encoder:
    """For a plan with the output "pooled", which is that of each text's first row, or of its `last`."""
    if settings.device != "cpu":
        raise UnsupportedError(f"models that embed or rerank run on the CPU, and not on {settings.device}")
    row_bytes = bytes_per_row(plan.stages, plan.graph)
    with ExitStack() as resources:
        host = resources.enter_context(shared_host(settings.device))
        device = resources.enter_context(host.device(settings.threads, settings.target))
        demand = Demand(
            weight_bytes=plan.footprint.weight_bytes,
            least_cache_bytes=row_bytes * (BATCH_ROWS if settings.context_may_shrink else settings.context),
            cache_bytes=settings.cache_memory,
            device_bytes=settings.memory,
        )
        account = resources.enter_context(host.account(demand, device.available_memory))
        context = min(settings.context, account.budget // row_bytes)
        if context < settings.context:
            needed = f"a text of {settings.context:,} tokens needs {settings.context * row_bytes:,} bytes"
            needed += f", and there are {account.budget:,}"
            if context < BATCH_ROWS or not settings.context_may_shrink:
                raise ResourceError(f"{needed}: ask for a shorter context, or give more cache_memory")
            logger.warning("The context is %s tokens, since %s. cache_memory sets that.", f"{context:,}", needed)
        store = resources.enter_context(closing(WeightStore(device)))
        program = TextProgram(plan, store, context, max(context, BATCH_ROWS), last=last)
        return Encoder(host, program, account, row_bytes, resources)
