"""The frontend's end of one replica's stream."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from itertools import count
from typing import Protocol, TypeAlias

from canter.api.logs import plain_text
from canter.cluster.replica import HEARTBEAT_SECONDS, Command, Commands, Description, Item, Report
from canter.decoding.job import Load
from canter.errors import CanterError, ResourceError

logger = logging.getLogger("canter.cluster")
logger.addFilter(plain_text)

_SILENCE_SECONDS = 15 * HEARTBEAT_SECONDS  # a host that has vanished closes no connection
_RETRY_SECONDS = 1.0

Inbox: TypeAlias = asyncio.Queue[Item | None]  # None says that the replica was lost


class Remote(Protocol):
    """A `Replica`, wherever it is. Any exception means that it was lost."""

    async def open(self) -> Description | CanterError: ...

    def reports(self, session: str) -> AsyncGenerator[Report, None]: ...

    async def obey(self, session: str, commands: Commands) -> None: ...


class Link:
    def __init__(self, index: int, remote: Remote, load: Load, changed: Callable[["Link"], None]) -> None:
        self.index = index
        self.up = False
        self.load = load
        self.samples = 0  # of the requests in progress
        self._remote = remote
        self._changed = changed
        self._keys = count()
        self._inboxes: dict[int, Inbox] = {}
        self._commands: dict[int, Command] = {}  # not yet sent
        self._commanded = asyncio.Event()

    @contextmanager
    def running(self, pickled: bytes, stream: bool, samples: int) -> Iterator[Inbox]:
        """Start a request. Leaving by an exception cancels it."""
        key = next(self._keys)
        inbox = self._inboxes[key] = asyncio.Queue()
        self._command(key, (pickled, stream))
        self.samples += samples
        try:
            yield inbox
        except BaseException:
            self._command(key, None)
            raise
        finally:
            self.samples -= samples
            self._inboxes.pop(key, None)

    async def maintain(self, context: int) -> None:
        """Stay connected, through the replica's restarts, until cancelled."""
        complaint = None
        while True:
            try:
                await self._connect(context)
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                before, complaint = complaint, str(cause).partition("\n")[0] or type(cause).__name__
                if self.up or complaint != before:
                    logger.warning("Replica %d is down: %s", self.index, complaint)
            self._drop()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self, context: int) -> None:
        description = await self._remote.open()
        if isinstance(description, CanterError):
            raise description
        if description.limits.context < context:
            raise ResourceError(f"it has the memory for {description.limits.context} tokens, not {context}")
        session = secrets.token_hex(8)
        async with asyncio.TaskGroup() as group, aclosing(self._remote.reports(session)) as reports:
            while True:
                async with asyncio.timeout(_SILENCE_SECONDS):
                    report = await anext(reports)
                self.load = report.load
                for key, item in report.items:
                    if inbox := self._inboxes.get(key):
                        inbox.put_nowait(item)
                if not self.up:
                    logger.info("Replica %d is up", self.index)
                    group.create_task(self._send(session))
                    self.up = True
                    self._changed(self)

    async def _send(self, session: str) -> None:
        """One call at a time, so that a cancellation never overtakes its request."""
        while await self._commanded.wait():
            self._commanded.clear()
            commands, self._commands = self._commands, {}
            await self._remote.obey(session, commands)

    def _command(self, key: int, command: Command) -> None:
        self._commands[key] = command
        self._commanded.set()

    def _drop(self) -> None:
        self.up = False
        self.load = replace(self.load, running=0, waiting=0, bytes_held=0, bytes_cached=0, bytes_budget=0)
        self._commands.clear()
        while self._inboxes:
            self._inboxes.popitem()[1].put_nowait(None)
        self._changed(self)
