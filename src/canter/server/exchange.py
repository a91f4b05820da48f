"""The client's side of an exchange: its answer written, whole or streamed, and its work cancelled if it leaves."""

import asyncio
import time
import traceback
from collections.abc import Iterable, Iterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from canter.api.threads import ThreadPool
from canter.server import sizes
from canter.server.bodies import Object
from canter.server.budget import Claim
from canter.server.encoding import BATCH_BYTES, next_batch, pieces
from canter.server.failures import Failure, explain
from canter.server.generation import Backlog, Generation
from canter.server.monitoring import summary
from canter.server.options import GenerationBody
from canter.server.replies import send_body, send_headers, send_json
from canter.server.writers import Writer

_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_LIGHT_TOKENS = 1_000  # without logprobs, this many are written in less time than a thread takes to wake


class Exchange(Response):
    """One answer, in any dialect."""

    def __init__(
        self,
        generation: Generation,
        body: GenerationBody,
        writer: Writer,
        encoding: ThreadPool,
        keep_alive_seconds: float,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._request_body = body
        self._writer = writer
        self._encoding = encoding
        self._keep_alive_seconds = keep_alive_seconds
        self._failure: Failure | None = None
        self._over = False  # nothing more will join the backlog
        self._written_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, stream = self._generation, self._request_body.stream
        claim: Claim = scope["canter.claim"]
        self._task = asyncio.create_task(generation.run(claim, scope.get("canter.key"), stream))
        self._task.add_done_callback(self._ended)
        claim.farewell = self._interrupt
        watcher = asyncio.create_task(end_when_client_leaves(receive, claim))
        try:
            await generation.news.wait()
            self._writer.prompts = generation.prompts
            if stream and generation.prompts:
                await self._stream(send, claim)
                return
            await asyncio.wait([self._task])
            if self._failure:
                await self._failure.response(scope)(scope, receive, send)
            else:
                await self._whole(send)
        finally:
            watcher.cancel()
            self._task.cancel()
            generation.take()  # which frees it now, whatever still refers to this exchange
            scope["canter.log"]["summary"] = summary(generation.usages)
            if self._failure:
                scope["canter.log"]["status"] = self._failure.status_code

    def _interrupt(self, failure: Failure) -> None:
        """An answer that is complete may still be sent, if anyone is there to read it."""
        if self._task.cancel() or failure.status_code == 499:
            self._failure = failure

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error
            body = self._request_body
            names = {field: name for field, name in body.names.items() if field not in body.model_fields_set}
            self._failure = explain(cause, names)
            traceback.clear_frames(cause.__traceback__)  # they hold the prompts, in a cycle that is seldom collected
        self._over = True
        self._generation.news.set()

    async def _whole(self, send: Send) -> None:
        reply = await self._encoding.run(self._reply, self._generation.take())
        await send_json(send, reply, self._encoding)

    def _reply(self, backlog: Backlog) -> Iterator[bytes]:
        return pieces(self._writer.whole(backlog.whole()))

    async def _stream(self, send: Send, claim: Claim) -> None:
        writer, generation = self._writer, self._generation
        await send_headers(send, {"content-type": writer.media_type, **_UNBUFFERED})
        self._written_at = time.monotonic()
        await self._write_events(send, writer.start())
        while generation.backlog.chunks or not self._over:
            if not generation.backlog.chunks:
                await self._wait_for_news(self._written_at + self._keep_alive_seconds - time.monotonic())
            await self._write_backlog(send, claim)
            if not self._over and time.monotonic() - self._written_at >= self._keep_alive_seconds:
                await self._write(send, writer.keep_alive())
        ending = writer.fail(self._failure) if self._failure else writer.finish()
        await self._write_events(send, ending, heavy=generation.scored)
        await self._write(send, b"" if self._failure else writer.end, more=False)

    async def _wait_for_news(self, seconds: float) -> None:
        news = self._generation.news
        news.clear()
        timer = asyncio.get_running_loop().call_later(seconds, news.set)
        await news.wait()
        timer.cancel()

    async def _write_backlog(self, send: Send, claim: Claim) -> None:
        backlog = self._generation.take()
        events = (event for chunk in backlog.in_parts() for event in self._writer.add(chunk))
        await self._write_events(send, events, heavy=self._generation.scored or backlog.tokens > _LIGHT_TOKENS)
        claim.release(backlog.chunks * sizes.CHUNK)  # the tokens still count, since a writer may keep them

    async def _write_events(self, send: Send, events: Iterable[Object], heavy: bool = False) -> None:
        frames = map(self._writer.frame, events)
        while True:
            batch = await self._encoding.run(next_batch, frames) if heavy else next_batch(frames)
            if batch:
                await self._write(send, batch)
            if len(batch) < BATCH_BYTES:
                return
            heavy = True

    async def _write(self, send: Send, data: bytes, more: bool = True) -> None:
        await send_body(send, data, more)
        self._written_at = time.monotonic()


async def end_when_client_leaves(receive: Receive, claim: Claim) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    claim.end(Failure(499, "the client left"))
