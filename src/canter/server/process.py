"""Running the app on uvicorn: the socket, signals and draining."""

import asyncio
import socket
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

import uvicorn

from canter.api.protocol import Backend
from canter.errors import CanterError, RequestError
from canter.server.app import create_app
from canter.server.budget import FAREWELL_SECONDS
from canter.server.connections import Connection
from canter.server.failures import Failure, logger
from canter.server.library import Library
from canter.server.service import Commons
from canter.server.settings import Settings

_SEND_BUFFER_BYTES = 1 << 17
_POLL_SECONDS = 0.05


def listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except (OSError, OverflowError) as error:
        raise RequestError(f"cannot listen on {settings.host} port {settings.port}: {error}") from error
    # Connections inherit these. asyncio sets the first only on sockets that it opened itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Left alone it grows to megabytes, and a slow client would have to read a third of that to be seen reading.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


class Server(uvicorn.Server):
    """On a signal, stops listening and lets answers finish. At the deadline, or a second signal, ends them."""

    def __init__(
        self, backend: Backend | Library, settings: Settings, warm_up: Callable[[], None] | None = None
    ) -> None:
        app = create_app(backend, settings)
        self.commons: Commons = app.state.commons
        self._warm_up = warm_up
        self._hurried = False  # by a second signal
        config = uvicorn.Config(
            app,
            http=partial(Connection, settings.client_seconds),  # type: ignore[arg-type]
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep an idle connection, so that they close it first
        )
        super().__init__(config)

    async def main_loop(self) -> None:
        self.commons.library.start()
        warming = asyncio.create_task(self._warm_up_when_idle())
        await super().main_loop()
        warming.cancel()

    async def _warm_up_when_idle(self) -> None:
        """Warming holds the interpreter's lock for long stretches, which would stall any answer in progress."""
        if self._warm_up:
            await self.commons.queue.idle()
            try:
                await asyncio.to_thread(self._warm_up)
            except CanterError as error:
                logger.error("%s", error)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own would raise the signal again afterwards, and a clean stop would look like a kill.
        self._hurried = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(self._drain())
        await super().shutdown(sockets)
        draining.cancel()

    async def _drain(self) -> None:
        seconds, budget = self.commons.settings.drain_seconds, self.commons.budget
        if count := len(budget.claims):
            logger.info("Waiting up to %g s for requests in progress (%d); Ctrl-C ends them now", seconds, count)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._hurried:
            await asyncio.sleep(_POLL_SECONDS)
        budget.end_all(Failure(503, "the server is shutting down"))
        await asyncio.sleep(FAREWELL_SECONDS / 2)
        for connection in list(self.server_state.connections):  # those whose clients are not reading
            connection.transport.abort()


def serve(backend: Backend | Library, settings: Settings, warm_up: Callable[[], None] | None = None) -> None:
    """Answer requests until SIGINT or SIGTERM. `warm_up` is called once, when the server is first idle."""
    server = Server(backend, settings, warm_up)
    with listen(settings) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        names = ", ".join(server.commons.library.models) or "the models on this machine"
        logger.info("Serving %s at http://%s:%d", names, host, listener.getsockname()[1])
        server.run([listener])
