"""One model in a process of its own. All its answers share one stream, since Ray's cost is by the message."""

import asyncio
import pickle
import traceback
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from canter.api.llm import LLM
from canter.api.protocol import Chunk, ModelInfo, PreparedRequest
from canter.api.threads import GrammarPools, ThreadPool
from canter.decoding.job import Load
from canter.decoding.limits import Limits
from canter.errors import CanterError

HEARTBEAT_SECONDS = 1.0
_PAUSE_SECONDS = 0.02  # after a report, so that a fast model's tokens travel together

Command: TypeAlias = tuple[bytes, bool] | None  # a prepared request, pickled, and `stream`; or None to cancel
Item: TypeAlias = Chunk | NDArray[np.float32] | Exception  # an array is all that an embedder or reranker answers
Commands: TypeAlias = Mapping[int, Command]  # by each request's key


@dataclass(frozen=True)
class Description:
    info: ModelInfo
    limits: Limits
    load: Load


@dataclass(frozen=True)
class Report:
    load: Load
    items: list[tuple[int, Item]]  # each with its request's key


class Replica:
    def __init__(self, load: Callable[[], LLM]) -> None:
        self._load = load
        self._llm: LLM | None = None
        self._loading = asyncio.Lock()
        self._session: _Session | None = None

    async def open(self) -> Description | CanterError:
        """Load the model, once. An error is returned, since Ray would bury a raised one in its own."""
        async with self._loading:
            try:
                llm = self._llm = self._llm or await asyncio.to_thread(self._load)
            except CanterError as error:
                return error
        return Description(llm.info, llm.limits, llm.load())

    async def reports(self, session: str) -> AsyncGenerator[Report, None]:
        """The first comes at once. When the stream ends, or another begins, its work is cancelled."""
        assert self._llm, "the replica was restarted since it was opened"
        if self._session:
            self._session.close()
        current = self._session = _Session(session, self._llm)
        try:
            yield Report(self._llm.load(), [])
            while current is self._session:
                yield await current.report()
                await asyncio.sleep(_PAUSE_SECONDS)
        finally:
            current.close()

    async def obey(self, session: str, commands: Commands) -> None:
        """Commands for a stream that has ended are dropped: the frontend has sent that work elsewhere."""
        if self._session and self._session.name == session:
            self._session.obey(commands)


class _Session:
    def __init__(self, name: str, llm: LLM) -> None:
        self.name: str | None = name
        self._llm = llm
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._items: list[tuple[int, Item]] = []
        self._news, self._wanted = asyncio.Event(), asyncio.Event()
        self._plain, self._grammars = ThreadPool(2), GrammarPools()

    def obey(self, commands: Commands) -> None:
        for key, command in commands.items():
            if command:
                self._tasks[key] = asyncio.create_task(self._run(key, *command))
            elif task := self._tasks.pop(key, None):
                task.cancel()

    def close(self) -> None:
        self.name = None
        self.obey(dict.fromkeys(self._tasks))

    async def report(self) -> Report:
        self._wanted.set()
        await asyncio.sleep(0)  # every backlog is gathered
        with suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._news.wait()
        self._wanted.clear()
        self._news.clear()
        items, self._items = self._items, []
        return Report(self._llm.load(), items)

    async def _run(self, key: int, pickled: bytes, stream: bool) -> None:
        try:
            prepared = pickle.loads(pickled)
            if not isinstance(prepared, PreparedRequest):
                self._post(key, await self._llm.encode(prepared))
                return
            prepared = await self._pool(prepared).run(self._llm.preprocessor.with_constraint, prepared)
            async with aclosing(self._llm.chunks(prepared, stream=stream)) as chunks:
                async for chunk in chunks:
                    self._post(key, chunk)
                    await self._wanted.wait()  # a thread that wakes at each step would take a core from the engine
        except Exception as error:
            self._post(key, error if isinstance(error, CanterError) else RuntimeError(traceback.format_exc()))
        finally:
            self._tasks.pop(key, None)

    def _pool(self, prepared: PreparedRequest) -> ThreadPool:
        if not prepared.answer_format.needs_grammar:
            return self._plain
        tools = prepared.answer_format.tools
        return self._grammars.pool_for(prepared.rule, tools and tools.functions)

    def _post(self, key: int, item: Item) -> None:
        self._items.append((key, item))
        self._news.set()
