"""The server's models: loaded on first use, and unloaded when they have been idle or their memory is needed.

A request *uses* its model from before the load until its reply is sent, and a model that is in use is never unloaded.
The device's ledger says when a newcomer is crowded. The least recently used idle model then leaves. If none is idle,
the least recently used one takes no new requests until one is, so that a busy model cannot shut the others out.
"""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

from canter.api.catalog import Catalog, ModelOffer
from canter.api.protocol import Backend, ModelInfo
from canter.api.threads import ThreadPool
from canter.errors import CanterError
from canter.server.failures import Failure, logger
from canter.server.naming import choose, not_offered
from canter.server.writers import model_name

if TYPE_CHECKING:
    from canter.api.llm import LLM

_MOST_THREADS = 256  # made as they are needed. A load that waits for room must not keep an unload from its thread.

T = TypeVar("T")


@dataclass(eq=False)
class ServedModel:
    offer: ModelOffer
    backend: Backend | None = None  # while it is loaded
    close: Callable[[], None] | None = None  # one without this stays loaded
    keep_alive: float = math.inf  # seconds
    users: int = 0
    used_at: float = field(default_factory=time.time)
    loading: asyncio.Task[None] | None = None
    unloading: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    awaited: int = 0  # by so many that want its memory
    awaiting: int = 0  # so many of its own requests want another's
    descriptions: dict[bool, ModelInfo] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.offer.name

    @property
    def status(self) -> str:
        return "loaded" if self.backend else "loading" if self.loading else "unloaded"

    @property
    def expires_at(self) -> float:
        return (time.time() if self.users else self.used_at) + (self.keep_alive if self.close else math.inf)


class Library:
    """Only the event loop touches it, once the server runs."""

    def __init__(self, catalog: Catalog, keep_alive: float = math.inf, *, several: bool = True) -> None:
        self.catalog = catalog
        self.several = several  # or else there is one for good, and nothing need say which
        self.models = {offer.name: ServedModel(offer) for offer in catalog.named}
        # A server that was given one model answers any other name with that.
        self.default = self.models[catalog.named[0].name] if len(catalog.named) == 1 else None
        self.adapters = catalog.adapters  # of the first model, each of which is offered under its own name
        self._keep_alive = keep_alive
        self._changed = asyncio.Event()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "canter-library")
        self._loader = threading.local()
        self._reading = ThreadPool(1)

    @staticmethod
    def of(backend: Backend) -> "Library":
        """One model, which is its caller's to close."""
        name = model_name(backend.info)
        library = Library(Catalog([ModelOffer(name, name)], {}), several=False)
        library.models[name].backend = backend
        library.adapters = [adapter for adapter in backend.info.adapters if adapter != name]
        return library

    @contextmanager
    def open(self) -> Iterator["Library"]:
        """For as long as the server runs."""
        with ExitStack() as resources:
            if self.several:
                resources.enter_context(self.catalog.taking_turns(self._make_room_for_load))
            try:
                yield self
            finally:
                self._threads.shutdown()
                for model in self.models.values():
                    if model.close:
                        model.close()

    def adopt(self, model: ServedModel, llm: "LLM") -> None:
        model.backend, model.close = llm, llm.close

    def start(self) -> None:
        """Start the clock of any model that was loaded before the server ran."""
        for model, _ in self.loaded():
            model.keep_alive = self._keep_alive
            self._rest(model)

    def loaded(self) -> list[tuple[ServedModel, Backend]]:
        """Any thread may ask."""
        return [(model, backend) for model in list(self.models.values()) if (backend := model.backend)]

    async def offered(self) -> list[ServedModel]:
        """It looks again, since models are pulled and removed while the server runs."""
        if self.several:
            offers = {offer.name: offer for offer in await self._reading.run(self.catalog.offers)}
            for name, model in list(self.models.items()):
                if model.offer != offers.get(name) and not (model.backend or model.users or self._is_busy(model)):
                    del self.models[name]
            self.models |= {name: ServedModel(offer) for name, offer in offers.items() if name not in self.models}
        return list(self.models.values())

    async def find(self, name: str, *, or_default: bool = True) -> ServedModel:
        if not self.several and self.default and or_default:
            return self.default
        if or_default and self.adapter(name):
            return self.models[self.catalog.named[0].name]
        model = self.models.get(name)
        if not model or (model.offer.stored and not model.backend):
            offered = await self.offered()
            offer = choose(name, [each.offer for each in offered])
            model = self.models[offer.name] if offer else self.default if or_default else None
        if model is None:
            raise not_offered(name, [*self.models, *self.adapters])
        return model

    def adapter(self, name: str) -> str | None:
        """The one that a client's name for a model means, if any."""
        if not (name and self.adapters) or name in self.models:
            return None
        offer = choose(name, [ModelOffer(adapter, adapter) for adapter in self.adapters])
        return offer.name if offer else None

    async def describe(self, model: ServedModel, *, dialogue: bool = False) -> ModelInfo:
        if model.backend:
            return model.backend.info
        if dialogue not in model.descriptions:
            described = await self._reading.run(lambda: self.catalog.describe(model.offer, dialogue=dialogue))
            model.descriptions[dialogue] = described
        return model.descriptions[dialogue]

    async def listing(self) -> list[tuple[ServedModel, ModelInfo]]:
        """With each adapter, and without any model that Canter cannot read. A request for that is told why."""
        described = []
        for model in await self.offered():
            with suppress(CanterError):
                info = await self.describe(model)
                names = [model.name, *(self.adapters if model.offer in self.catalog.named[:1] else ())]
                described += [(model, replace(info, name=name)) for name in names]
        return described

    @asynccontextmanager
    async def use(self, model: ServedModel, keep_alive: float | None = None) -> AsyncIterator[Backend]:
        """`keep_alive` holds until another request gives one, or the model is unloaded."""
        # The list may be renewed during any wait.
        while (model := self.models.setdefault(model.name, model)).unloading or model.awaited:
            await self._changed.wait()
        if not (model.backend or model.loading):
            model.keep_alive = self._keep_alive
            model.loading = asyncio.create_task(self._load(model))
        if keep_alive is not None:
            model.keep_alive = keep_alive
        model.users += 1
        try:
            if model.loading:
                await asyncio.shield(model.loading)  # others may be waiting for it too
            assert model.backend
            yield model.backend
        finally:
            model.users -= 1
            self._rest(model)

    async def unload(self, model: ServedModel) -> None:
        """Now if it is idle, or else as soon as it is."""
        model.keep_alive = 0
        self._rest(model)
        if model.unloading:
            await asyncio.shield(model.unloading)

    async def remove(self, model: ServedModel, delete: Callable[[], None]) -> None:
        """Unload it, and keep requests from it while its files are deleted."""
        if model.users or model.loading or (model.backend and not model.close):
            raise Failure(409, f"{model.name} is in use")
        model.awaited += 1
        try:
            await self.unload(model)
            await self.in_thread(delete)
        finally:
            model.awaited -= 1
            self._announce()

    async def make_room(self, asker: ServedModel) -> bool:
        """Unload one other model, waiting if need be. False if there is none that will ever leave."""
        asker.awaiting += 1
        self._announce()
        try:
            while others := [each for each in self.models.values() if self._may_leave(each)]:
                model = min(others, key=lambda each: (not each.unloading, bool(each.users), each.used_at))
                if not (model.users or model.loading):
                    await self.unload(model)
                    return True
                model.awaited += 1
                try:
                    await self._changed.wait()
                finally:
                    model.awaited -= 1
                if not (model.backend or model.loading or model.unloading):  # it has left by itself
                    return True
            return False
        finally:
            asker.awaiting -= 1
            self._announce()

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    def _may_leave(self, model: ServedModel) -> bool:
        """One that is itself waiting for room is not waited for, or two could wait for each other."""
        return bool(model.close or model.loading or model.unloading) and not model.awaiting

    def _is_busy(self, model: ServedModel) -> bool:
        return bool(model.loading or model.unloading or model.awaited)

    def _make_room_for_load(self) -> bool:
        """On the thread that is loading."""
        return asyncio.run_coroutine_threadsafe(self.make_room(self._loader.model), self._loader.loop).result()

    async def _load(self, model: ServedModel) -> None:
        loop, start = asyncio.get_running_loop(), time.perf_counter()

        def load() -> "LLM":
            self._loader.model, self._loader.loop = model, loop
            return self.catalog.load(model.offer)

        try:
            self.adopt(model, await self.in_thread(load))
            logger.info("Loaded %s in %.2fs", model.name, time.perf_counter() - start)
        except CanterError as error:
            logger.error("Cannot load %s: %s", model.name, error)
            raise
        finally:
            model.loading = None
            self._rest(model)

    def _rest(self, model: ServedModel) -> None:
        """Something has ended: if the model is now idle, its time runs from here."""
        model.used_at = time.time()
        if model.timer:
            model.timer.cancel()
        if model.keep_alive == 0:
            self._expire(model)
        elif model.close and model.keep_alive < math.inf:
            model.timer = asyncio.get_running_loop().call_later(model.keep_alive, self._expire, model)
        self._announce()

    def _expire(self, model: ServedModel) -> None:
        if model.close and not model.users:
            model.unloading = asyncio.create_task(self._unload(model, model.close))
            model.backend = model.close = None

    async def _unload(self, model: ServedModel, close: Callable[[], None]) -> None:
        try:
            await self.in_thread(close)
            logger.info("Unloaded %s", model.name)
        finally:
            model.unloading = None
            self._announce()

    def _announce(self) -> None:
        """Wake all that wait, to look again."""
        self._changed.set()
        self._changed.clear()
