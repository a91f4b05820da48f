"""The model's side of an exchange: admitted, prepared and run."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from canter.api.protocol import Chunk, PreparedRequest, Request
from canter.api.replay import Transcript
from canter.api.results import merge
from canter.decoding.job import Usage
from canter.errors import ResourceError
from canter.server import sizes
from canter.server.admission import Queue
from canter.server.budget import Claim
from canter.server.monitoring import ModelMetrics
from canter.server.preparing import Preparer

_MERGED_CHUNKS = 64  # so that a stream which has fallen behind still has events of a modest size


class Backlog:
    """Chunks that have not been written yet."""

    def __init__(self) -> None:
        self.chunks = 0
        self.tokens = 0
        self._samples: dict[int, list[Chunk]] = {}

    def add(self, chunk: Chunk) -> None:
        self._samples.setdefault(chunk.index, []).append(chunk)
        self.chunks += 1
        self.tokens += len(chunk.tokens) + len(chunk.prompt_tokens)

    def whole(self) -> list[Chunk]:
        """One chunk a sample."""
        return [merge(self._samples[index]) for index in sorted(self._samples)]

    def in_parts(self) -> Iterator[Chunk]:
        for _, chunks in sorted(self._samples.items()):
            for start in range(0, len(chunks), _MERGED_CHUNKS):
                yield merge(chunks[start : start + _MERGED_CHUNKS])


class Generation:
    """One body's requests. Their chunks gather here however slowly the client reads, so it holds up nobody."""

    def __init__(
        self,
        requests: Sequence[Request],
        preparer: Preparer,
        queue: Queue,
        metrics: ModelMetrics,
        make_room: Callable[[], Awaitable[bool]] | None,
    ) -> None:
        self.prompts: list[Sequence[int]] = []  # known once every request is prepared
        self.usages: list[Usage] = []
        self.backlog = Backlog()
        self.news = asyncio.Event()  # set when the prompts or the backlog change
        self.scored = False  # whether its tokens have logprobs
        self._requests = requests
        self._preparer = preparer
        self._queue = queue
        self._metrics = metrics
        self._make_room = make_room

    async def run(self, claim: Claim, key: str | None, stream: bool) -> None:
        samples = sum(request.n for request in self._requests)
        self._queue.admit(samples)
        try:
            start = time.perf_counter()
            requests = self._preparer.settled(self._requests, key)
            batch = await self._preparer.prepare(requests, claim)
            seconds = time.perf_counter() - start
            self.prompts = [prepared.prompt for prepared in batch]
            self.scored = requests[0].options.get("logprobs") is not None
            claim.begun = True
            async with asyncio.TaskGroup() as group:
                for position, (request, prepared) in enumerate(zip(requests, batch, strict=True)):
                    group.create_task(self._gather(request, prepared, position * request.n, claim, stream, seconds))
                self.news.set()
        finally:
            self._queue.finish(samples - len(self.usages))

    def take(self) -> Backlog:
        backlog, self.backlog = self.backlog, Backlog()
        return backlog

    async def _gather(
        self,
        request: Request,
        prepared: PreparedRequest,
        first_index: int,
        claim: Claim,
        stream: bool,
        prepare_seconds: float,
    ) -> None:
        run = partial(self._preparer.backend.chunks, prepared, stream=stream, paced=True)
        async with aclosing(_despite_other_models(run, self._make_room) if self._make_room else run()) as chunks:
            async for chunk in chunks:
                self.backlog.add(replace(chunk, index=first_index + chunk.index) if first_index else chunk)
                claim.hold(sizes.of_chunk(request, chunk))
                if chunk.usage:
                    self.usages.append(chunk.usage)
                    self._queue.finish(1)
                    self._metrics.count(chunk.usage, prepare_seconds)
                self.news.set()


async def _despite_other_models(
    run: Callable[[], AsyncGenerator[Chunk, None]], make_room: Callable[[], Awaitable[bool]]
) -> AsyncGenerator[Chunk, None]:
    """A request that outgrows the memory which they leave it is run again as each of them is unloaded."""
    transcripts: dict[int, Transcript] = defaultdict(Transcript)
    while True:
        try:
            async with aclosing(run()) as chunks:
                async for chunk in chunks:
                    if news := transcripts[chunk.index].news(chunk):
                        yield news
            return
        except ResourceError:
            if not await make_room():
                raise
        for transcript in transcripts.values():
            transcript.rewind()
