"""Threads for slow work, kept apart by its cost so that cheap work never queues behind dear work."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from pydantic_core import to_json

from canter.errors import ResourceError

_WAIT_SECONDS = 300.0
_SMALL_GRAMMAR_CHARACTERS = 2_000
_REFERENCE_CHARACTERS = 250  # what a `$ref` counts for, since each can double the work

T = TypeVar("T")


class ThreadPool:
    """A few threads for callers on an event loop. A caller that is cancelled withdraws work that has not begun.

    Turns go to the oldest work and the newest by turns. So nothing starves, and what comes just after a burst does not
    wait for all of it.
    """

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "canter-pool")
        self._lock = threading.Lock()
        self._waiting: dict[Future[Any], Callable[[], Any]] = {}  # oldest first
        self._newest_next = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        outcome: Future[T] = Future()
        with self._lock:
            self._waiting[outcome] = partial(function, *arguments)
        self._threads.submit(self._take_turn)
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                return await asyncio.wrap_future(outcome)
        except TimeoutError:
            raise ResourceError(f"this request has waited {_WAIT_SECONDS:g} seconds behind others like it") from None
        finally:
            with self._lock:
                self._waiting.pop(outcome, None)

    def _take_turn(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            outcome = next(reversed(self._waiting) if self._newest_next else iter(self._waiting))
            work = self._waiting.pop(outcome)
            self._newest_next = not self._newest_next
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)


class GrammarPools:
    """Compiling takes milliseconds for a small grammar, and up to seconds for a large one."""

    def __init__(self) -> None:
        self._small, self._large = ThreadPool(2), ThreadPool(2)

    def pool_for(self, *sources: object) -> ThreadPool:
        """`sources` are the schemas, patterns or tools that the grammar is made from."""
        text = to_json(sources, serialize_unknown=True)
        size = len(text) + _REFERENCE_CHARACTERS * text.count(b"$ref")
        return self._small if size <= _SMALL_GRAMMAR_CHARACTERS else self._large
