"""Running prepared requests on whichever replicas are up."""

import asyncio
import pickle
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import astuple, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from canter.api.encoding import PreparedTexts
from canter.api.protocol import Chunk, PreparedRequest
from canter.api.replay import Transcript
from canter.api.running import Mailbox
from canter.cluster.link import Inbox, Link, Remote
from canter.cluster.replica import Description
from canter.cluster.routing import Router
from canter.decoding.job import Load
from canter.errors import CanterError, ResourceError

_ATTEMPTS = 3  # a request that kills its replica must not go on to kill them all for ever
_OUTAGE_SECONDS = 120.0  # how long a request waits for any replica
_ALL_DIED = f"{_ATTEMPTS} replicas in turn died while they were answering this request"

T = TypeVar("T")


class Fleet:
    """Its links live on a thread of its own, so callers may be on any thread or event loop."""

    def __init__(self, remotes: Sequence[Remote]) -> None:
        """Returns once every replica has loaded the model."""
        self._router = Router(len(remotes))
        self._links: list[Link] = []
        self._changes = asyncio.Event()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="canter-fleet", daemon=True)
        self._thread.start()
        try:
            smallest = self._spawn(self._connect(remotes)).result()
        except BaseException:
            self.close()
            raise
        self.info, self.limits = smallest.info, smallest.limits

    async def chunks(self, prepared: PreparedRequest, stream: bool, paced: bool) -> AsyncGenerator[Chunk, None]:
        pickled = await asyncio.to_thread(self._pickled, prepared)  # where a long prompt holds up no other request
        mailbox = Mailbox(prepared.n)
        work = self._spawn(self._answer(prepared, pickled, stream, mailbox.post))
        try:
            async with aclosing(mailbox.chunks(paced)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            if mailbox.unfinished:  # otherwise it is ending by itself, and the replica need not be told
                work.cancel()

    async def encode(self, prepared: PreparedTexts) -> NDArray[np.float32]:
        pickled = await asyncio.to_thread(pickle.dumps, prepared)
        return await asyncio.wrap_future(self._spawn(self._encode(pickled, len(prepared.texts))))

    def load(self) -> Load:
        loads = [astuple(link.load) for link in self._links]
        return Load(*(sum(figures) for figures in zip(*loads, strict=True)))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _pickled(self, prepared: PreparedRequest) -> bytes:
        """Without its constraint, which the replica compiles for itself."""
        job = prepared.job
        room = self.limits.context - len(job.prompt)  # or a replica with more memory would go further
        job = replace(job, max_tokens=room if job.max_tokens is None else min(job.max_tokens, room))
        return pickle.dumps(replace(prepared, job=job, constraint=None))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels every task as it ends
            runner.run(self._closing.wait())

    def _spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _connect(self, remotes: Sequence[Remote]) -> Description:
        descriptions = await asyncio.gather(*map(_open, remotes))
        smallest = min(descriptions, key=lambda description: description.limits.context)
        self._links = [Link(i, remote, descriptions[i].load, self._changed) for i, remote in enumerate(remotes)]
        self._tasks = [asyncio.create_task(link.maintain(smallest.limits.context)) for link in self._links]
        await self._until(lambda: all(link.up for link in self._links))
        return smallest

    def _changed(self, link: Link) -> None:
        self._router.forget(link.index)
        self._changes.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(_OUTAGE_SECONDS):
                while not condition():
                    self._changes.clear()
                    await self._changes.wait()
        except TimeoutError:
            raise ResourceError(f"the replicas have been down for {_OUTAGE_SECONDS:g} seconds") from None

    async def _answer(
        self, prepared: PreparedRequest, pickled: bytes, stream: bool, post: Callable[[Chunk | Exception], None]
    ) -> None:
        transcripts = [Transcript() for _ in range(prepared.n)]
        try:
            for _ in range(_ATTEMPTS):
                await self._until(lambda: any(link.up for link in self._links))
                loads = {link.index: link.samples for link in self._links if link.up}
                chosen = self._links[self._router.route(prepared.job.prompt, loads, prepared.job.salt)]
                with chosen.running(pickled, stream, prepared.n) as inbox:
                    while (item := await _next(inbox)) is not None:
                        assert isinstance(item, Chunk)
                        if news := transcripts[item.index].news(item):
                            post(news)
                        if item.finish_reason and all(transcript.finished for transcript in transcripts):
                            return
                for transcript in transcripts:
                    transcript.rewind()
            raise ResourceError(_ALL_DIED)
        except Exception as error:
            post(error)
        except asyncio.CancelledError:  # a caller who cancels has stopped reading
            post(CanterError("the replicas were closed before the answer was finished"))
            raise

    async def _encode(self, pickled: bytes, texts: int) -> NDArray[np.float32]:
        for _ in range(_ATTEMPTS):
            await self._until(lambda: any(link.up for link in self._links))
            chosen = min((link for link in self._links if link.up), key=lambda link: link.samples)
            with chosen.running(pickled, False, texts) as inbox:
                if isinstance(rows := await _next(inbox), np.ndarray):
                    return rows
        raise ResourceError(_ALL_DIED)


async def _next(inbox: Inbox) -> Chunk | NDArray[np.float32] | None:
    if isinstance(item := await inbox.get(), Exception):
        raise item
    return item


async def _open(remote: Remote) -> Description:
    try:
        description = await remote.open()
    except Exception as error:
        raise ResourceError(f"a replica died as it loaded the model: {error}") from error
    if isinstance(description, CanterError):
        raise description
    return description
