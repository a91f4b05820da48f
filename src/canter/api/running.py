"""Running prepared requests: the host's thread posts chunks, and the caller's thread or event loop collects them."""

import time
from collections import abc, deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from canter.api.protocol import Chunk, FinishReason, PreparedRequest, ToolCallDelta
from canter.api.results import merge
from canter.api.sampling import sample_seed
from canter.decoding.job import Ending, Token, Usage
from canter.decoding.sequence import Sequence
from canter.errors import CanterError
from canter.text.answer import AnswerParser
from canter.text.spellings import Spellings

if TYPE_CHECKING:
    from canter.engine import Engine

_INTERRUPT_SECONDS = 0.25  # on Windows, Ctrl-C does not end a wait
# Each time a reader wakes it takes a core from the engine. A paced one rests for this share of its age, up to a limit.
_REST_SHARE = 0.25
_REST_SECONDS = 0.03
_UNSTREAMED_TOKENS = 256  # even an answer that does not stream is handed over in parts, so that its size can be watched


@contextmanager
def running(
    engine: "Engine", spellings: Spellings, batch: abc.Sequence[PreparedRequest], stream: bool
) -> Iterator["Mailbox"]:
    """Submit a sequence for each sample. However the caller leaves, those that are left are cancelled."""
    mailbox = Mailbox(sum(prepared.n for prepared in batch))
    sequences: list[Sequence] = []
    for prepared in batch:
        shown = spellings.showing(prepared.answer_format.stops)
        for sample in range(prepared.n):
            job = replace(prepared.job, seed=sample_seed(prepared.job.seed, sample))
            listener = _Listener(len(sequences), AnswerParser(shown, prepared.answer_format), mailbox, stream)
            sequences.append(Sequence(job, listener, engine.limits, prepared.constraint))
    try:
        engine.submit(sequences)
        yield mailbox
    finally:
        for index in mailbox.unfinished:
            engine.cancel(sequences[index])


class _Waiter:
    """Waits on an event loop, and is woken from any thread."""

    def __init__(self) -> None:
        import asyncio  # which a caller with no event loop need not wait for

        self._loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._loop.call_soon_threadsafe(self._event.set)

    async def wait(self, seconds: float | None = None) -> None:
        timer = None if seconds is None else self._loop.call_later(seconds, self._event.set)
        await self._event.wait()
        self._event.clear()
        if timer:
            timer.cancel()


class Mailbox:
    """Posting never waits. A reader that falls behind gets each sample's backlog as one chunk."""

    def __init__(self, samples: int) -> None:
        self.unfinished = set(range(samples))
        self._queue: SimpleQueue[Chunk | Exception] = SimpleQueue()
        self._waiter: deque[_Waiter] = deque(maxlen=1)  # for the next post
        self._resting: _Waiter | None = None  # for each post that ends a sample
        self._error: Exception | None = None

    def post(self, item: Chunk | Exception) -> None:
        self._queue.put(item)
        if self._waiter:
            with suppress(IndexError):  # the reader has just found the item by itself
                self._waiter.pop().wake()
        if self._resting and (isinstance(item, Exception) or item.finish_reason):
            self._resting.wake()

    def receive(self) -> list[Chunk]:
        while self._error is None:
            with suppress(Empty):
                return self._collect(self._queue.get(timeout=_INTERRUPT_SECONDS))
        raise self._error

    async def chunks(self, paced: bool) -> AsyncGenerator[Chunk, None]:
        """All that is posted, for a reader on an event loop."""
        resting = self._resting = _Waiter()
        began = None
        while self.unfinished:
            if began and paced:
                age = time.monotonic() - began
                await resting.wait(min(age * _REST_SHARE, _REST_SECONDS))
            for chunk in await self._receive_async():
                yield chunk
            began = began or time.monotonic()

    async def _receive_async(self) -> list[Chunk]:
        while self._error is None:
            self._waiter.append(waiter := _Waiter())  # before looking, so that no post is missed
            if not self._queue.empty():
                self._waiter.clear()
                return self._collect(self._queue.get())
            await waiter.wait()
        raise self._error

    def _collect(self, first: Chunk | Exception) -> list[Chunk]:
        """An error waits for the next call, so that the text before it is delivered."""
        backlog: dict[int, list[Chunk]] = {}
        others = [self._queue.get() for _ in range(self._queue.qsize())]
        for item in (first, *others):
            if isinstance(item, Exception):
                self._error = item
                break
            backlog.setdefault(item.index, []).append(item)
            if item.finish_reason:
                self.unfinished.remove(item.index)
        return [merge(chunks) for chunks in backlog.values()]


class _Listener:
    """Reads one sample's tokens on the host's thread, since a stop string must end the job at its own token."""

    def __init__(self, index: int, answer: AnswerParser, mailbox: Mailbox, stream: bool) -> None:
        self._index = index
        self._mailbox = mailbox
        self._stream = stream
        self._answer = answer
        self._tokens: list[Token] = []
        self._prompt_tokens: abc.Sequence[Token] = ()

    def scored(self, tokens: list[Token]) -> None:
        self._prompt_tokens = tokens

    def accept(self, token: Token) -> bool:
        self._tokens.append(token)
        return self._answer.add(token.id)

    def flush(self) -> None:
        if len(self._tokens) >= (1 if self._stream else _UNSTREAMED_TOKENS):
            self._post()

    def finish(self, ending: Ending, usage: Usage) -> None:
        if ending == "cancelled":  # a caller who cancels has stopped reading
            self.fail(CanterError("the model was closed before the answer was finished"))
            return
        answer = self._answer
        answer.end(cut=ending == "length")
        if ending == "length" and answer.stop is None:
            self._post("length", None, usage)
        else:
            self._post("tool_calls" if answer.called else "stop", answer.stop, usage)

    def fail(self, error: Exception) -> None:
        self._mailbox.post(error)

    def _post(self, reason: FinishReason | None = None, stop: str | None = None, usage: Usage | None = None) -> None:
        text, reasoning, calls = self._answer.take()
        chunk = Chunk(
            index=self._index,
            text=text,
            reasoning=reasoning,
            tool_calls=[ToolCallDelta(*call) for call in calls] if calls else (),
            tokens=self._tokens,
            prompt_tokens=self._prompt_tokens,
            finish_reason=reason,
            stop=stop,
            usage=usage,
        )
        self._mailbox.post(chunk)
        self._tokens, self._prompt_tokens = [], ()
